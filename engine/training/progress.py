"""Time in the log: a line a minute where there is no progress bar, and at the end where it all went."""

import logging
from collections.abc import Callable
from functools import cache
from time import monotonic
from typing import Any

from cpns.engine.runtime.clock import Clock
from cpns.engine.training.forecast import StageWork

log = logging.getLogger("cpns")
SECONDS_BETWEEN_LINES = 60


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def log_time(results: dict[str, Any]) -> None:
    parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in results["time"].items() if seconds)
    log.info("Time, %s in all: %s", duration(results["seconds"]), parts)


class ProgressLog:
    def __init__(self, plan: Callable[[], list[list[StageWork]]], clock: Clock) -> None:
        """`plan` takes seconds, so a run that ends before its first line never calls it."""
        self._plan, self._clock = cache(plan), clock
        self._started = self._printed = monotonic()
        self._images = 0
        self._first: tuple[int, int, float] | None = None

    def after_step(self, images: int, task: int, stage: int, share_done: float) -> None:
        self._images += images
        self._position = task, stage, share_done
        self._first = self._first or self._position

    @property
    def is_due(self) -> bool:
        return monotonic() - self._printed >= SECONDS_BETWEEN_LINES

    def print(self, where: str, losses: str) -> None:
        assert self._first is not None
        now, left = monotonic(), self._work_after(*self._position)
        done = self._work_after(*self._first) - left
        # Compiling is paid once. Herding, evaluation and saving recur, and so stay in the rate.
        seconds = now - self._started - self._clock.read()["compile"]
        outlook = f"; about {duration(left * seconds / done)} left" if done > 0 else ""
        rate = self._images / (now - self._printed)
        log.info("%s: %s; %s images/s%s", where, losses, f"{rate:,.0f}", outlook)
        self._images, self._printed = 0, now

    def _work_after(self, task: int, stage: int, share_done: float) -> float:
        now, *later = ([each.steps * each.passes for each in stages] for stages in self._plan()[task:])
        return sum(now[stage:]) - share_done * sum(now[stage : stage + 1]) + sum(map(sum, later))
