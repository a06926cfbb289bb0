"""When checkpoints are taken, and the thread that writes them while training goes on."""

import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from cpns.engine.checkpoint import LearntState
from cpns.engine.ranks import Ranks
from cpns.engine.stopping import StopSignals

_TIME_TO_SAVE = 1  # below the numbers of the signals that stop a run
assert min(signal.SIGINT, signal.SIGTERM) > _TIME_TO_SAVE


class Saver:
    def __init__(
        self, write: Callable[[LearntState], None], every: float, ranks: Ranks, signals: StopSignals
    ) -> None:
        """`every` is in seconds. Only the first rank calls `write`."""
        self._write, self._every, self._ranks, self._signals = write, every, ranks, signals
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        """All ranks call it after each step, and get the same answer.

        From here on there are unsaved steps, so a signal waits for the next call.
        """
        self._signals.deferred = True
        if self._writing and self._writing.done():
            self.wait()
        elapsed = time.monotonic() - self._saved_at >= self._every
        agreed = self._ranks.largest(self._signals.received or int(elapsed and self._ranks.is_main))
        if agreed > _TIME_TO_SAVE:
            self._signals.received = agreed
        return agreed > 0

    def save(self, state: LearntState) -> None:
        """Returns once `state` is copied. Raises `Stopped` then, if a signal has come."""
        self._signals.deferred = True
        if self._ranks.is_main:
            self.wait()
            copies: dict[Any, Tensor] = {}  # a module that two others share is stored once

            def copy(tensor: Tensor) -> Tensor:
                key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
                if key not in copies:
                    copies[key] = tensor.detach().to("cpu", copy=True)
                return copies[key]

            self._writing = self._thread.submit(self._write, tree_map_only(Tensor, copy, state))
        self._saved_at = time.monotonic()
        self._signals.stop_if_asked()

    def wait(self) -> None:
        """Until the last checkpoint is on disk. Raises what writing it raised."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
