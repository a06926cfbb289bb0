"""A whole training step, collectives and optimiser included, as a CUDA graph: one launch for a thousand."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.engine.runtime.clock import Clock

Shapes = tuple[torch.Size, ...]
# Takes one step both ways, eagerly and by replay, and says whether the graph may be used.
Check = Callable[[Callable[[], None], Callable[[], None]], bool]

CAPTURE_SECONDS = 180  # it takes one or two: all is compiled by then


class CapturedStep:
    """Calls `step` eagerly at first and for the first batch of each shape, then records it and replays it.

    The eager calls are real steps. They let the compiler, cuDNN, Triton and the optimisers do whatever they
    do only once, none of which can be recorded. If the first graph fails `check`, every call stays eager.
    """

    def __init__(
        self,
        step: Callable[..., None],
        stream: torch.cuda.Stream,
        eager_steps: float,
        clock: Clock,
        check: Check | None = None,
    ) -> None:
        self._step, self._stream, self._eager_steps_left = step, stream, eager_steps
        self._clock, self._check = clock, check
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
            check, self._check = self._check, None
            with _deadline(), self._clock.part("compile"):  # which ends by waiting for the replay
                if check is None:
                    replay()
                elif not check(eager, replay):
                    self._eager_steps_left = math.inf
                    self.release()

    def release(self) -> None:
        """Free the graphs. NCCL cannot shut down while one of them holds its calls."""
        if self._graphs:
            torch.cuda.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _replay(self, shapes: Shapes, inputs: tuple[Tensor, ...]) -> None:
        if shapes not in self._graphs:
            self._graphs[shapes] = self._record(inputs)
        graph, slots = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()

    def _run_eagerly(self, inputs: tuple[Tensor, ...]) -> None:
        """On the stream that will be recorded, since autograd ties each parameter to the stream it saw."""
        self.release()  # an eager step cannot use a graph's memory, and both together would double the peak
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _record(self, inputs: tuple[Tensor, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        # The full batch and the tail can share memory: all that outlives a step was allocated before.
        pool = next((graph.pool() for graph, _ in self._graphs.values()), None)
        graph, slots = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        try:
            # "thread_local": the loader's threads go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                self._step(*slots)
        except RuntimeError as error:
            cause = error.__context__ or error  # ending a broken recording raises an error of its own
            raise UserError(f"Cannot capture the step. Set runtime.cuda_graph=false.\n{cause}") from error
        return graph, slots


@contextmanager
def _deadline() -> Iterator[None]:
    """NCCL's watchdog does not see a graph's calls, and no exception can reach a thread that is in one."""

    def give_up() -> None:
        print(
            f"error: Capturing the step has hung for {CAPTURE_SECONDS} s. The last checkpoint is intact. "
            "Go on with runtime.cuda_graph=false, and with run.dir set to this run's folder.",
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
