"""Benchmarks in several processes: they compile side by side, and are timed one at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fcntl import LOCK_EX, LOCK_SH, LOCK_UN, flock
from pathlib import Path

FOLDER_VARIABLE = "CPNS_BENCH_TURNS"


class Turns:
    """A process holds `machine` shared whenever it works, and alone while it is timed."""

    def __init__(self, folder: Path) -> None:
        self._machine, self._queue = (os.open(folder / name, os.O_CREAT) for name in (".machine", ".queue"))
        flock(self._machine, LOCK_SH)

    @contextmanager
    def alone(self) -> Iterator[None]:
        flock(self._queue, LOCK_SH)
        flock(self._machine, LOCK_EX)
        try:
            yield
        finally:
            self.leave()
            # Let all who wait be timed first, or each of them would wait out our next set-up.
            flock(self._queue, LOCK_EX)
            flock(self._queue, LOCK_UN)
            flock(self._machine, LOCK_SH)

    def leave(self) -> None:
        flock(self._machine, LOCK_UN)
