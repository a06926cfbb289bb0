"""Capturing a whole training step, with its collectives and optimiser, as one CUDA graph."""

import logging
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from cpns.engine.runtime.clock import Clock
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.rounding import describe_failure

log = logging.getLogger("cpns")
Shapes = tuple[torch.Size, ...]

CAPTURE_SECONDS = 180  # it takes one or two: all is compiled by then
_MAX_FAILURES = 2  # the first may be another thread's doing
_broken_graphs: list[torch.cuda.CUDAGraph] = []  # PyTorch 2.11's pinned allocator keeps a pointer to each


class Supervisor(Protocol):
    """Decides, together with the other ranks, whether a step's graphs may be used."""

    ranks: Ranks

    def replay_mismatch(self, eager: Callable[[], None], replay: Callable[[], None]) -> str | None:
        """Take one step both ways, and say what differs."""

    def forget_partial_step(self) -> None:
        """Reset what Python remembers of a step whose recording broke off. The GPU has run none of it."""

    def give_up_capturing(self, why: str) -> None: ...


class _CaptureFailed(RuntimeError):
    """Raised on all ranks, if the recording fails on any."""


class CapturedStep:
    """Calls `step` eagerly at first and for the first batch of each shape, then records it and replays it.

    The eager calls are real steps. They let the compiler, cuDNN, Triton and the optimisers do whatever they
    do only once, none of which can be recorded. After a failed recording they begin anew. After a second one,
    or a first replay that is wrong, every call stays eager. Without a `supervisor`, a failure is an error.
    """

    def __init__(
        self,
        step: Callable[..., None],
        stream: torch.cuda.Stream,
        eager_steps: float,
        clock: Clock,
        supervisor: Supervisor | None = None,
    ) -> None:
        self._step, self._stream, self._clock, self._supervisor = step, stream, clock, supervisor
        self._eager_steps = self._eager_steps_left = eager_steps
        self._is_checked, self._failures = False, 0
        self._seen: set[Shapes] = set()
        self._graphs: dict[Shapes, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        eager, replay = partial(self._run_eagerly, inputs), partial(self._replay, shapes, inputs)
        if shapes in self._graphs:
            replay()
        elif self._eager_steps_left > 0 or shapes not in self._seen:
            self._eager_steps_left -= 1
            self._seen.add(shapes)
            eager()
        else:
            with _deadline(), self._clock.part("compile"):  # which ends by waiting for the replay
                if self._supervisor:
                    self._first_replay(self._supervisor, eager, replay)
                else:
                    replay()

    def release(self) -> None:
        """Free the graphs. NCCL cannot shut down while one of them holds its calls."""
        if self._graphs:
            torch.cuda.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _first_replay(
        self, supervisor: Supervisor, eager: Callable[[], None], replay: Callable[[], None]
    ) -> None:
        """Take the step, whether or not its recording succeeds."""
        try:
            if self._is_checked:
                replay()
            elif mismatch := supervisor.replay_mismatch(eager, replay):
                self._give_up(supervisor, mismatch)
            self._is_checked = True
            return
        except _CaptureFailed as error:
            failure = str(error)
        supervisor.forget_partial_step()
        self._failures += 1
        if self._failures < _MAX_FAILURES:
            log.warning("Capturing the step failed, and will be tried once more: %s", failure)
            self._eager_steps_left = self._eager_steps
        else:
            self._give_up(supervisor, f"capturing the step failed twice: {failure}")
        eager()

    def _give_up(self, supervisor: Supervisor, why: str) -> None:
        self._eager_steps_left = math.inf
        self.release()
        supervisor.give_up_capturing(why)

    def _replay(self, shapes: Shapes, inputs: tuple[Tensor, ...]) -> None:
        if shapes not in self._graphs:
            failure = self._record(shapes, inputs)
            # Before any rank replays, or it would wait in a collective for one that has no graph.
            if failure := self._supervisor.ranks.first_failure(failure) if self._supervisor else failure:
                self.release()
                raise _CaptureFailed(failure)
        graph, slots = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()

    def _run_eagerly(self, inputs: tuple[Tensor, ...]) -> None:
        """Take the step on the capture stream, since autograd ties each parameter to the stream it saw."""
        self.release()  # an eager step cannot use a graph's memory, and both together would double the peak
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, shapes: Shapes, inputs: tuple[Tensor, ...]) -> str | None:
        """Add a graph for these shapes, or return why that failed."""
        # The full batch and the tail can share memory: all that outlives a step was allocated before.
        pool = next((graph.pool() for graph, _ in self._graphs.values()), torch.cuda.graph_pool_handle())
        graph, slots = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        try:
            # A recording that cannot end leaves its stream current, so an outer context puts ours back.
            # "thread_local": the loader's threads go on calling CUDA meanwhile.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                self._step(*slots)
        except Exception as error:  # one that is not the recording's will come again in the eager step
            _unwind(graph, pool, self._stream)
            return describe_failure(error.__context__ or error)  # ending a broken recording raises too
        self._graphs[shapes] = graph, slots
        return None


def _unwind(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> None:
    """Do what PyTorch 2.11's `capture_end` skips when CUDA refuses to end a recording.

    The allocator would go on as if it were recording, and never free a tensor that two streams have used.
    The random generator would refuse to draw, until some recording has ended well.
    """
    try:
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    except RuntimeError:  # PyTorch has done it
        graph.reset()
    else:
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        _broken_graphs.append(graph)
    with (
        warnings.catch_warnings(action="ignore"),  # that the graph is empty
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"),
    ):
        pass


@contextmanager
def _deadline() -> Iterator[None]:
    """End the process if the block hangs. NCCL's watchdog misses a graph's calls, and raising cannot help."""

    def give_up() -> None:
        print(
            f"error: Capturing the step has hung for {CAPTURE_SECONDS} s. The last checkpoint is intact. "
            "Repeat the command with runtime.cuda_graph=false.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    timer = threading.Timer(CAPTURE_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
