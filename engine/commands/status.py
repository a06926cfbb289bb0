"""Helpers that every command shares, for its arguments, its log and its exit status."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from io import TextIOWrapper
from pathlib import Path
from typing import cast

from cpns.configs.errors import UserError
from cpns.engine.runtime.launcher import read_placement
from cpns.engine.runtime.stopping import Stopped


def is_main() -> bool:
    return read_placement().rank == 0


def user_path(text: str) -> Path:
    """Return an argument as a path, expanding the ~ that a shell leaves alone in `--out=~/x`."""
    return Path(os.path.expanduser(text))


def escaped(text: object) -> str:
    """Escape the unprintable characters of a name, which would break a table or drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def require_analysis_extra(*modules: str) -> None:
    """Refuse to go on without these modules. Call it before importing the code that draws with them."""
    if missing := " and ".join(module for module in modules if find_spec(module) is None):
        raise UserError(f"This command needs {missing}. Install cpns with its `analysis` extra.")


def start_log() -> None:
    logging.getLogger("cpns").setLevel(logging.INFO if is_main() else logging.ERROR)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")


def exit_status(command: Callable[[], None]) -> int:
    """Run a command and return its exit status. A user's mistake ends in a few lines, without a traceback."""
    hook = threading.excepthook
    # TensorBoard's thread also hands its error to the main one, which then reports it.
    threading.excepthook = lambda failure: None if isinstance(failure.exc_value, OSError) else hook(failure)
    # A class name that the output's encoding lacks is escaped, as Python does on stderr.
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        start_log()
        command()
        sys.stdout.flush()
    except UserError as error:
        print(f"error: {error}", *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        _record_for_torchrun(error, with_traceback=False)
        return 1
    except Stopped as stop:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 128 + stop.number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `cpns predict ... | head`
        _drop_unwritten_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        print(f"error: {error.strerror or error}{where}", file=sys.stderr)
        _drop_unwritten_output()
        _record_for_torchrun(error, with_traceback=False)
        return 1
    except Exception as error:
        _record_for_torchrun(error, with_traceback=True)
        raise
    finally:
        threading.excepthook = hook
    return 0


def _record_for_torchrun(error: Exception, with_traceback: bool) -> None:
    """Hand torchrun the error that is being handled, so that its own report ends with it."""
    if not os.environ.get("TORCHELASTIC_ERROR_FILE"):
        return
    from torch.distributed.elastic.multiprocessing.errors import get_error_handler

    if not with_traceback:
        error.__traceback__ = error.__cause__ = None  # setting the cause also hides the context
    with suppress(OSError):  # a full disk must not hide the error itself
        get_error_handler().record_exception(error)
    # torchrun blames the earliest failure, in whole seconds, and the other ranks fail once this one has gone.
    time.sleep(1 - time.time() % 1)


def _drop_unwritten_output() -> None:
    """Discard output that cannot be written, or Python would try again at exit and print that error too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
