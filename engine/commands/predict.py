"""`cpns predict` classifies images."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from cpns.configs.errors import UserError
from cpns.engine.commands.status import escaped, user_path
from cpns.engine.commands.trust import add_trust_option


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="cpns predict", description="Classify images with a run's model or an export."
    )
    parser.add_argument(
        "run", type=user_path, metavar="RUN", help="a run's folder, or a file of `cpns export`"
    )
    parser.add_argument("images", nargs="+", type=user_path, metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each image")
    parser.add_argument("--top", type=int, metavar="K", help="classes to list (1, or 5 with --json)")
    parser.add_argument("--reject", action="store_true", help="answer null for an image unlike every class")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--task", type=int, metavar="N", help="the model after task N, counted from 1")
    add_trust_option(parser)
    options = parser.parse_intermixed_args(arguments)
    from cpns.engine.inference.predict import predictions
    from cpns.pipelines.decode import pillow_limits

    default_top = 5 if options.json else 1
    top = default_top if options.top is None else options.top
    answers = predictions(
        options.run, options.images, options.task, top, options.batch_size, options.device, options.reject
    )
    with pillow_limits():
        _print_answers(answers, options.json)


def _print_answers(answers: Iterable[dict[str, Any]], as_json: bool) -> None:
    """Print each answer as it comes, and raise a UserError at the end if an image could not be read."""
    answered = skipped = 0
    for answer in answers:
        if "error" in answer:
            print(f"skipped: {answer['error']}", file=sys.stderr)
            skipped += 1
            continue
        cells = [f"{escaped(each['label'])}\t{each['probability']:.3f}" for each in answer["top"]]
        cells = ["null"] if answer["label"] is None else cells
        print(json.dumps(answer) if as_json else "\t".join([escaped(answer["path"]), *cells]))
        answered += 1
    if skipped:
        raise UserError(f"{skipped} of {answered + skipped} images could not be read.")
