"""`cpns export`."""

import argparse
from collections.abc import Sequence

from cpns.engine.commands.status import user_path
from cpns.engine.inference.export import export


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns export", description="Write a run's model as ONNX.")
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--out", required=True, type=user_path, metavar="FILE.onnx")
    options = parser.parse_args(arguments)
    classes, difference = export(options.run, options.out)
    print(f"Wrote {options.out}: {classes} classes, logits within {difference:.1g} of PyTorch.")
