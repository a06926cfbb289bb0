"""`cpns export` writes a run's model as ONNX."""

import argparse
from collections.abc import Sequence

from cpns.engine.commands.status import user_path
from cpns.engine.commands.trust import add_trust_option


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns export", description="Write a run's model as ONNX.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", required=True, type=user_path, metavar="FILE.onnx")
    parser.add_argument("--task", type=int, metavar="N", help="the model after task N, counted from 1")
    parser.add_argument(
        "--self-contained",
        action="store_true",
        help="take uint8 pictures of any size, and give probabilities",
    )
    add_trust_option(parser)
    options = parser.parse_args(arguments)
    from cpns.engine import api

    written = api.export(options.run, options.out, task=options.task, self_contained=options.self_contained)
    classes, outputs = written["classes"], "outputs" if options.self_contained else "logits"
    print(f"Wrote {options.out}: {classes} classes, {outputs} within {written['difference']:.1g} of PyTorch.")
