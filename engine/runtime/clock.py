"""Where a run's time goes."""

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
    """Each moment counts for the innermost open part. A moment outside all parts counts for none."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._open: list[str] = []
        self._since = perf_counter()
        self._gaps: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """It waits for the GPU at both ends, so that queued work counts for the part that queued it."""
        self._charge()
        self._open.append(name)
        try:
            yield
            self._charge()
        finally:
            self._open.pop()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Inside `steps`. A CPU that waits costs nothing while the GPU still has steps queued.

        So two events measure how long the GPU stood between them, and the CPU waits for neither.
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
        """Seconds by part, since the clock was made."""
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
