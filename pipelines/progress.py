"""Progress of long work: a bar on a terminal, and otherwise a line in the log every minute."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from tqdm import tqdm

log = logging.getLogger("cpns")
SECONDS_BETWEEN_LINES = 60


class ProgressReporter:
    """Makes progress bars, and times the log lines that replace them. Enable it on the first rank only."""

    def __init__(self, enabled: bool = True) -> None:
        on_terminal = sys.stderr.isatty()
        self._shows_bars, self._logs_lines = enabled and on_terminal, enabled and not on_terminal
        self._logged_at = monotonic()

    @property
    def seconds_since_line(self) -> float:
        return monotonic() - self._logged_at

    @property
    def is_due(self) -> bool:
        """Whether it is time for the next line."""
        return self._logs_lines and self.seconds_since_line >= SECONDS_BETWEEN_LINES

    def log(self, line: str) -> None:
        log.info("%s", line)
        self._logged_at = monotonic()

    def bar(self, title: str, total: int, unit: str) -> tqdm:
        return tqdm(desc=title, total=total, unit=f" {unit}", leave=False, disable=not self._shows_bars)

    @contextmanager
    def track(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Report on `total` pieces of work. Yield a function to call with each number of pieces done."""
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            bar.update(count)
            if self.is_due:
                self.log(f"{title}: {done:,} of {total:,} {unit}")

        with self.bar(title, total, unit) as bar:
            yield advance
