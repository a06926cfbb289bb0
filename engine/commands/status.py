"""What every command shares: its log, and how it ends."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable

from cpns.configs.errors import UserError
from cpns.engine.runtime.stopping import Stopped


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def start_log() -> None:
    logging.getLogger("cpns").setLevel(logging.INFO if is_main() else logging.ERROR)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")


def exit_status(command: Callable[[], None]) -> int:
    """Run a command. A user's mistake ends in a few lines, without a traceback."""
    start_log()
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
