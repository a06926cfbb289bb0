"""Measuring where a run's time goes."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

PARTS = (
    "steps",
    "data",
    "compile",
    "setup",
    "herding",
    "evaluation",
    "saving",
    "bank",
    "features",
    "solving",
)


class Clock:
    """Adds up seconds by part. Time counts for the innermost open part, and for none outside all parts."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._open: list[str] = []
        self._since = perf_counter()
        self._gaps: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Time a block. It waits for the GPU at both ends, so that queued work counts where it was queued."""
        self._charge()
        self._open.append(name)
        try:
            yield
            self._charge()
        finally:
            self._open.pop()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Time a wait for data inside `steps`, counting only as long as the GPU stands idle.

        A CPU that waits costs nothing while steps are queued. Two events measure the gap without a sync.
        """
        if not self._on_gpu:
            with self.part("data"):
                yield
            return
        before = torch.cuda.Event(enable_timing=True)
        before.record()
        yield
        after = torch.cuda.Event(enable_timing=True)
        after.record()
        self._gaps.append((before, after))
        self._count_gaps()

    def read(self) -> dict[str, float]:
        """Return the seconds of each part since the clock was made."""
        self._charge()
        self._count_gaps()
        return dict(self._seconds)

    def _charge(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
        now = perf_counter()
        if self._open:
            self._seconds[self._open[-1]] += now - self._since
        self._since = now

    def _count_gaps(self) -> None:
        while self._gaps and self._gaps[0][1].query():
            before, after = self._gaps.popleft()
            gap = before.elapsed_time(after) / 1000
            self._seconds["data"] += gap
            self._seconds["steps"] -= gap
