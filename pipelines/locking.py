"""A lock between processes that also works on a file system without `flock`."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

log = logging.getLogger("cpns")
LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # NFS without its lock daemon, Lustre, FUSE


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[Callable[[], bool]]:
    """Hold the lock at `path`. Without `wait`, raise `filelock.Timeout` if another process has it.

    Without `flock` the lock is a lease: a file that its holder keeps touching. Others take it over once the
    holder has died, or has been silent for `LEASE_SECONDS`. So this yields a function that tells whether
    the lock is still this process's.
    """
    # filelock's own fallback would stay locked for ever after a process was killed on another node.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        held = lock.acquire(timeout=-1 if wait else 0)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    else:
        with held:
            yield lambda: True
        return
    lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS, thread_local=False)
    if lease.owner:
        log.info("Waiting to see whether the process that holds %s is alive.", lease.lock_file)
    with lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS):
        yield lambda: (owner := lease.owner) is not None and owner.token == lease.token
