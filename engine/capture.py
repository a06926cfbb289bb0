"""A whole training step, optimiser included, as a CUDA graph: one launch in place of a thousand."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor


class CapturedStep:
    """Calls `step` eagerly for the first few batches of each shape, then records it once and replays it.

    The eager calls are real steps. They let the compiler, cuDNN, Triton and the optimisers do whatever they
    do only once, none of which can be recorded.
    """

    def __init__(self, step: Callable[..., None], stream: torch.cuda.Stream, eager_steps: int) -> None:
        self._step, self._stream, self._eager_steps = step, stream, eager_steps
        self._calls: Counter[tuple[torch.Size, ...]] = Counter()
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        # The full batch and the tail can share memory: all that outlives a step was allocated before.
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        self._calls[shapes] += 1
        if self._calls[shapes] <= self._eager_steps:
            self._run_eagerly(inputs)
            return
        if shapes not in self._graphs:
            graph, slots = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
            # "thread_local": the loader's threads go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                self._step(*slots)
            self._graphs[shapes] = graph, slots
        graph, slots = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()

    def _run_eagerly(self, inputs: tuple[Tensor, ...]) -> None:
        """On the stream that will be recorded, since autograd ties each parameter to the stream it saw."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
