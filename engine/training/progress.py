"""The log's lines about time: the rate and the time left while training, and at the end where it went."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from cpns.engine.runtime.clock import Clock
from cpns.engine.training.forecast import StageWork
from cpns.pipelines.progress import ProgressReporter

log = logging.getLogger("cpns")


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours, whichever suits it."""
    minutes = round(seconds / 60)
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def log_time(results: dict[str, Any]) -> None:
    parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in results["time"].items() if seconds)
    log.info("Time, %s in all: %s", duration(results["seconds"]), parts)


class ProgressLog(ProgressReporter):
    """Progress lines for training, with an estimate of the time that the whole run has left."""

    def __init__(self, forecast: Callable[[], list[list[StageWork]]], clock: Clock) -> None:
        super().__init__()
        # `forecast` takes seconds, so a run that ends before its first line never calls it.
        self._forecast, self._clock = cache(forecast), clock
        self._images, self._seconds = 0, 0.0  # since the last line, and from the first step up to it
        self._first: tuple[int, int, float] | None = None

    def after_step(self, images: int, task: int, stage: int, share_done: float) -> None:
        self._images += images
        self._position = task, stage, share_done
        if self._first is None:
            self._first = self._position
            # Work counts from this step, so time must too. A resumed run may have spent minutes on its bank.
            self._seconds = self._clock.read()["compile"] - self.seconds_since_line

    def print(self, where: str, losses: str) -> None:
        assert self._first is not None
        interval, left = self.seconds_since_line, self._work_after(*self._position)
        done = self._work_after(*self._first) - left
        self._seconds += interval
        # Compiling is paid once. Herding, evaluation and saving recur, and so stay in the rate.
        seconds = self._seconds - self._clock.read()["compile"]
        outlook = f"; about {duration(left * seconds / done)} left" if done > 0 else ""
        self.log(f"{where}: {losses}; {self._images / interval:,.0f} images/s{outlook}")
        self._images = 0

    def _work_after(self, task: int, stage: int, share_done: float) -> float:
        """Return the extractor passes that the run has left at this position."""
        now, *later = ([each.steps * each.passes for each in stages] for stages in self._forecast()[task:])
        return sum(now[stage:]) - share_done * sum(now[stage : stage + 1]) + sum(map(sum, later))
