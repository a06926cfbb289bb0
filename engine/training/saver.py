"""Decides when checkpoints are taken, and writes them in a thread while training goes on."""

import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from cpns.configs.schema import MOST_STEPS_AHEAD
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import TrainState

_TIME_TO_SAVE = 1  # below the numbers of the signals that stop a run
assert min(signal.SIGINT, signal.SIGTERM) > _TIME_TO_SAVE
_SECONDS_BETWEEN_SYNCS = 2  # a stop waits about so long on several ranks


class Saver:
    def __init__(
        self, write: Callable[[TrainState], None], every: float, ranks: Ranks, signals: StopSignals
    ) -> None:
        """The first rank passes a state to `write` about `every` so many seconds."""
        self._write, self._every, self._ranks, self._signals = write, every, ranks, signals
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    def begin_stage(self) -> None:
        """Forget the pace so far, since a new stage's steps may be of any length."""
        self._schedule_sync(1)

    def is_due(self, read_losses: Callable[[], None], last: bool) -> bool:
        """Return whether to save after this step, which is always so after a stage's `last` one.

        Every rank must call it, and gets the same answer. From here on there are unsaved steps, so a signal
        waits for a later call. Several ranks synchronise every few seconds, at a step that they have fixed
        beforehand, and read the losses then, so that no CPU waits for another between two readings.
        """
        self._signals.deferred = True
        if self._writing and self._writing.done():
            self.wait()
        self._steps += 1
        if self._ranks.world_size > 1:
            if self._steps < self._next_sync_step and not last:
                return False
            read_losses()  # which also lets the GPU catch up, so that the pace is the true one
        now = time.monotonic()
        elapsed = now - self._saved_at >= self._every
        pace = max(now - self._synced_at, 1e-6) / self._steps
        # A few steps can mislead, since their images may have been prepared ahead. So the gaps grow slowly.
        longest = max(2 * self._steps, MOST_STEPS_AHEAD)
        steps = max(1, int(min(min(self._every, _SECONDS_BETWEEN_SYNCS) / pace, longest)))
        agreed, fewest = self._ranks.all_max(
            self._signals.received or int(elapsed and self._ranks.is_main), -steps
        )
        self._schedule_sync(-fewest)
        if agreed > _TIME_TO_SAVE:
            self._signals.received = agreed
        return agreed > 0 or last

    def _schedule_sync(self, steps: int) -> None:
        self._next_sync_step, self._steps, self._synced_at = steps, 0, time.monotonic()

    def save(self, state: TrainState) -> None:
        """Copy `state` and start writing it. Then raise `Stopped` if a signal has come."""
        self._signals.deferred = True
        if self._ranks.is_main:
            self.wait()
            copies: dict[Any, Tensor] = {}  # a module that two others share is stored once

            def copy(tensor: Tensor) -> Tensor:
                key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
                if key not in copies:
                    copies[key] = tensor.detach().to("cpu", copy=True)
                return copies[key]

            # The history has no tensors, and its records never change.
            copied = tree_map_only(Tensor, copy, state | {"history": []})
            copied["history"] = list(state["history"])
            self._writing = self._thread.submit(self._write, copied)
        self._saved_at = time.monotonic()
        self._signals.stop_if_asked()

    def wait(self) -> None:
        """Wait until the last checkpoint is on disk, and raise what writing it raised."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
