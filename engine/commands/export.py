"""`cpns export`."""

import argparse
from collections.abc import Sequence

from cpns.engine import api
from cpns.engine.commands.status import user_path


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns export", description="Write a run's model as ONNX.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", required=True, type=user_path, metavar="FILE.onnx")
    parser.add_argument("--task", type=int, metavar="N", help="the model after task N, counted from 1")
    options = parser.parse_args(arguments)
    classes, difference = api.export(options.run, options.out, task=options.task).values()
    print(f"Wrote {options.out}: {classes} classes, logits within {difference:.1g} of PyTorch.")
