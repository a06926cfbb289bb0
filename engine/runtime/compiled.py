"""One compilation for all the extractors of a run."""

from types import FunctionType

import torch
from torch import Tensor, nn


def _call(extractor: nn.Module, images: Tensor) -> Tensor:
    return extractor(images)


class CompiledForward:
    """Runs any extractor through `torch.compile`.

    The extractor is an argument, so its weights are inputs of the graph, and every module of the same shape
    reuses it. A run builds two graphs, one for training and one for the folded copies, however many tasks it
    has. No module is wrapped, so checkpoint keys stay plain.
    """

    def __init__(self) -> None:
        # Cutting the graph at DDP's buckets would tie it to one stage's set of parameters.
        torch._dynamo.config.optimize_ddp = False
        # Dynamo counts recompilations by code object: a copy keeps other runs in this process off our count.
        # With `fullgraph`, reaching the limit is an error, never a silent return to eager.
        own_copy = FunctionType(_call.__code__.replace(), globals())
        self._compiled = torch.compile(own_copy, fullgraph=True, dynamic=False)

    def __call__(self, extractor: nn.Module, images: Tensor) -> Tensor:
        return self._compiled(extractor, images)
