"""A whole training step, optimiser included, as a CUDA graph: one launch in place of a thousand."""

from collections.abc import Callable

import torch
from torch import Tensor

from cpns.pipelines.errors import UserError

Shapes = tuple[torch.Size, ...]


class CapturedStep:
    """Calls `step` eagerly at first and for the first batch of each shape, then records it and replays it.

    The eager calls are real steps. They let the compiler, cuDNN, Triton and the optimisers do whatever they
    do only once, none of which can be recorded.
    """

    def __init__(self, step: Callable[..., None], stream: torch.cuda.Stream, eager_steps: int) -> None:
        self._step, self._stream, self._eager_steps_left = step, stream, eager_steps
        self._seen: set[Shapes] = set()
        self._graphs: dict[Shapes, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        if self._eager_steps_left > 0 or shapes not in self._seen:
            self._eager_steps_left -= 1
            self._seen.add(shapes)
            self._run_eagerly(inputs)
            return
        if shapes not in self._graphs:
            self._graphs[shapes] = self._record(inputs)
        graph, slots = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()

    def _run_eagerly(self, inputs: tuple[Tensor, ...]) -> None:
        """On the stream that will be recorded, since autograd ties each parameter to the stream it saw."""
        if self._graphs:
            # An eager step cannot use a graph's memory, and both together would double the peak.
            torch.cuda.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()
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
