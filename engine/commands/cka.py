"""`cpns cka` compares a run's extractors, layer by layer."""

import argparse
from collections.abc import Sequence

from cpns.engine.analysis.table import printable
from cpns.engine.commands.status import require_analysis_extra, user_path
from cpns.engine.commands.trust import add_trust_option


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns cka", description="Linear CKA between a run's extractors.")
    parser.add_argument("runs", nargs="+", type=user_path, metavar="RUN")
    parser.add_argument("--out", required=True, type=user_path, metavar="DIR")
    parser.add_argument(
        "--data", type=user_path, metavar="FOLDER", help="images to use in place of the test set"
    )
    parser.add_argument("--images", type=int, default=1024, help="how many to draw (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument(
        "--vector",
        choices=["pdf", "svg"],
        default="pdf",
        help="the figures' format besides PNG (default: pdf)",
    )
    add_trust_option(parser)
    options = parser.parse_intermixed_args(arguments)
    del options.trust_code  # `cli.main` has acted on it
    require_analysis_extra("matplotlib")
    from cpns.engine.analysis.cka import write_cka
    from cpns.pipelines.decode import pillow_limits

    with pillow_limits():
        by_run = write_cka(**vars(options))
    for name, means in by_run.items():
        print(f"{name}, by layer:", *(f"{mean:.3f}" for mean in means))
    print(printable(f"The figure is {options.out / 'cka.png'}"))
