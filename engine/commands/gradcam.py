"""`cpns gradcam` shows where the models of two runs look."""

import argparse
from collections.abc import Sequence

from cpns.engine.analysis.table import printable
from cpns.engine.commands.status import require_analysis_extra, user_path
from cpns.engine.commands.trust import add_trust_option


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns gradcam", description="Grad-CAM of two runs, side by side.")
    parser.add_argument("runs", nargs=2, type=user_path, metavar="RUN")
    parser.add_argument("sources", nargs="+", type=user_path, metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--out", required=True, type=user_path, metavar="FILE", help="a .png, .pdf or .svg")
    parser.add_argument(
        "--label", metavar="CLASS", help="the class to explain (default: each run's prediction)"
    )
    parser.add_argument("--extractor", type=int, metavar="N", help="show the Nth alone; 1 is the oldest")
    parser.add_argument("--images", type=int, default=8, help="the most to show (default: %(default)s)")
    add_trust_option(parser)
    options = parser.parse_intermixed_args(arguments)
    del options.trust_code  # `cli.main` has acted on it
    require_analysis_extra("matplotlib")
    from cpns.engine.analysis.gradcam import write_gradcam
    from cpns.pipelines.decode import pillow_limits

    with pillow_limits():
        shown, found = write_gradcam(**vars(options))
    print(printable(f"{options.out} shows {shown} of {found} images."))
