"""The `cpns` command."""

import argparse
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from cpns.engine.stopping import Stopped
from cpns.pipelines.errors import UserError

# Each module has a `main(arguments)`, and is imported only when it is asked for.
COMMANDS = {
    "train": ("train", "train a preset, or go on with it"),
    "add": ("add", "learn more classes from a finished run"),
    "predict": ("predict", "classify images"),
    "export": ("export", "write a run's model as ONNX"),
    "report": ("analysis.report", "tables and figures from runs"),
    "cka": ("analysis.cka", "compare a run's extractors, layer by layer"),
    "gradcam": ("analysis.gradcam", "show where two runs look"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="cpns",
        description="Class-incremental learning.",
        epilog="\n".join(f"  {name:<9}{purpose}" for name, (_, purpose) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `cpns COMMAND --help`")
    module, _ = COMMANDS[parser.parse_args(arguments[:1]).command]
    return exit_status(lambda: import_module(f"cpns.engine.{module}").main(arguments[1:]))


def exit_status(command: Callable[[], None]) -> int:
    """Run a command. A user's mistake ends in a few lines, without a traceback."""
    logging.getLogger("cpns").setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    try:
        command()
    except UserError as error:
        print(f"error: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        return 1
    except Stopped as stop:
        # A loader that was stopped while starting leaves workers, which Python would wait for at exit.
        for worker in multiprocessing.active_children():
            worker.kill()
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 128 + stop.number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `cpns predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
