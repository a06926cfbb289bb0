"""`cpns predict`."""

import argparse
import json
from collections.abc import Sequence

from cpns.configs.errors import UserError
from cpns.engine.commands.status import user_path
from cpns.engine.inference.predict import classify
from cpns.engine.inference.trained import load_model
from cpns.engine.runtime.ranks import choose_device
from cpns.pipelines.datasets.folders import find_images


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns predict", description="Classify images with a run's model.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("images", nargs="+", type=user_path, metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each image")
    parser.add_argument("--top", type=int, metavar="K", help="classes to list (1, or 5 with --json)")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    options = parser.parse_intermixed_args(arguments)
    listed = (5 if options.json else 1) if options.top is None else options.top
    if min(listed, options.batch_size) < 1:
        raise UserError("--top and --batch-size must be 1 or more.")
    paths, answered = find_images(options.images), 0
    model = load_model(options.run).to(choose_device(options.device))
    for path, probabilities in classify(model, paths, options.batch_size):
        values, labels = probabilities.topk(min(listed, len(model.classes)))
        top = [
            {"label": model.classes[label], "probability": value}
            for label, value in zip(labels.tolist(), values.tolist(), strict=True)
        ]
        if options.json:
            print(json.dumps({"path": path, **top[0], "top": top}))
        else:
            cells = [f"{_printable(each['label'])}\t{each['probability']:.3f}" for each in top]
            print(_printable(path), *cells, sep="\t")
        answered += 1
    if answered < len(paths):
        raise UserError(f"{len(paths) - answered} of {len(paths)} images could not be read.")


def _printable(text: object) -> str:
    """A tab, a new line or an escape code in a name would break the table or drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
