"""A lock between processes, for work that a file system without locks must not stop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def lock_if_possible(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, or go on without it if its folder is read-only or has no locks."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # filelock 3 reports ENOSYS as the latter
            stack.enter_context(FileLock(path))
        yield
