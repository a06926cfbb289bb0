"""The `cpns` command, which hands its arguments to a module of `commands/`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from cpns.configs.targets import trusting_code
from cpns.engine import __version__
from cpns.engine.commands.status import exit_status
from cpns.engine.commands.trust import TRUST_OPTION

# Each is a module of `commands/` with a `main(arguments)`, and is imported only when it is asked for.
COMMANDS = {
    "list": "show the presets, methods, plug-ins and datasets",
    "train": "train a preset, or go on with it",
    "resume": "go on with a run, from its folder",
    "add": "learn more classes or photos from a finished run",
    "sync": "make a run match its folder of photos",
    "edit": "remove, rename or merge a run's classes, or forget photos",
    "review": "find wrong labels and confused classes",
    "eval": "score a run's model on labelled images",
    "predict": "classify images",
    "export": "write a run's model as ONNX",
    "check": "test a method of your own",
    "report": "tables and figures from runs",
    "cka": "compare a run's extractors, layer by layer",
    "gradcam": "show where two runs look",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="cpns",
        description="Class-incremental learning.",
        epilog="\n".join(f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `cpns COMMAND --help`")
    parser.add_argument("--version", action="version", version=f"cpns {__version__}")
    name = parser.parse_args(arguments[:1]).command
    rest = [argument for argument in arguments[1:] if argument != TRUST_OPTION]
    with trusting_code(TRUST_OPTION in arguments):
        return exit_status(lambda: import_module(f"cpns.engine.commands.{name}").main(rest))


if __name__ == "__main__":
    sys.exit(main())
