"""What every command shares: its log, and how it ends."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.engine.runtime.stopping import Stopped
from cpns.pipelines.decode import our_pillow_limits


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def user_path(text: str) -> Path:
    """A shell leaves the ~ of `--out=~/x` as it is."""
    return Path(os.path.expanduser(text))


def escaped(text: object) -> str:
    """A tab, a new line or an escape code in a name would break a table or drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def start_log() -> None:
    logging.getLogger("cpns").setLevel(logging.INFO if is_main() else logging.ERROR)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")


def exit_status(command: Callable[[], None]) -> int:
    """Run a command. A user's mistake ends in a few lines, without a traceback."""
    start_log()
    hook = threading.excepthook
    # TensorBoard's thread also hands its error to the main one, which then reports it.
    threading.excepthook = lambda failure: None if isinstance(failure.exc_value, OSError) else hook(failure)
    try:
        with our_pillow_limits():
            command()
        sys.stdout.flush()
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
        _drop_unwritten_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(
            f"error: {error.strerror or error}{f': {error.filename}' * bool(error.filename)}", file=sys.stderr
        )
        _drop_unwritten_output()
        return 1
    finally:
        threading.excepthook = hook
    return 0


def _drop_unwritten_output() -> None:
    """Or Python would try it again at exit, and print that error too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
