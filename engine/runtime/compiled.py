"""One compilation for all the extractors of a run, checked against the plain forward pass."""

import logging
from collections.abc import Callable
from copy import deepcopy
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from cpns.engine.runtime.rounding import (
    TF32_ERROR,
    describe_failure,
    reference_convolutions,
    require_only_rounding,
)

log = logging.getLogger("cpns")
# Any rounding flips a few ReLUs, and each flip changes a gradient by a whole term. TF32 flips 1 in 1,000.
_GRADIENT_FLOOR = 0.15


def _call(extractor: nn.Module, images: Tensor) -> Any:
    return extractor(images)


class CompiledForward:
    """Runs any extractor through `torch.compile`.

    The extractor is an argument, so its weights are inputs of the graph, and every module of the same shape
    reuses it. A run builds two graphs, one for training and one for the folded copies, however many tasks it
    has, and as many for a shared trunk. No module is wrapped, so checkpoint keys stay plain.

    The first call of each graph is checked on a copy of the extractor, so the check compiles nothing more.
    If that fails, `failure` says why, and every call from then on is plain.
    """

    def __init__(self) -> None:
        # Cutting the graph at DDP's buckets would tie it to one stage's set of parameters.
        torch._dynamo.config.optimize_ddp = False
        # Dynamo counts recompilations by code object: a copy keeps other runs in this process off our count.
        # With `fullgraph`, reaching the limit is an error, never a silent return to eager.
        private_copy = FunctionType(_call.__code__.replace(), globals())
        self._compiled = torch.compile(private_copy, fullgraph=True, dynamic=False)
        self._layouts: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._checked: set[object] = set()
        self.failure: str | None = None

    def __call__(self, extractor: nn.Module, images: Tensor) -> Any:
        if extractor not in self._layouts:
            self._layouts[extractor] = repr(extractor)
        # A module that a stage has put around an extractor's layers does not follow their mode.
        training = all(each.training for each in extractor.modules())
        gradients = torch.is_grad_enabled(), images.requires_grad
        case = self._layouts[extractor], training, gradients, images.shape
        if not self.failure and case not in self._checked:
            self._checked.add(case)
            try:
                self._check(extractor, images)
            except Exception as error:  # a wrong result, or any of the ways in which a toolchain fails
                self.failure = describe_failure(error)
        return extractor(images) if self.failure else self._compiled(extractor, images)

    def _check(self, extractor: nn.Module, images: Tensor) -> None:
        gpus = [images.device] if images.is_cuda else []
        with torch.random.fork_rng(gpus):
            # First, since cuDNN keeps the algorithm that it first picks for a shape, timed or not.
            fast = _trial(self._compiled, deepcopy(extractor), images.clone())
            random_state = _random_state(gpus)
            try:
                with reference_convolutions(exact=False):
                    plain = _trial(_call, deepcopy(extractor), images.clone())
                with reference_convolutions(exact=True), torch.autocast(images.device.type, enabled=False):
                    exact = _trial(_call, deepcopy(extractor).float(), images.to(torch.float32, copy=True))
            except torch.OutOfMemoryError:
                log.info(
                    "The compiled extractor is not compared with the plain one, which needs more memory."
                )
                return
            if not torch.equal(random_state, _random_state(gpus)):  # the compiler draws other dropout masks
                log.info("The compiled extractor is not compared with the plain one, since both are random.")
                return
        for name, found in fast.items():
            floor = _GRADIENT_FLOOR if name == "gradients" else TF32_ERROR
            require_only_rounding(name, found, plain[name], exact[name], floor)


def _random_state(gpus: list[torch.device]) -> Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])


def _trial(
    forward: Callable[[nn.Module, Tensor], Any], extractor: nn.Module, images: Tensor
) -> dict[str, list[Tensor]]:
    """Run one pass, and return its features. In training, also the statistics and gradients that it gives."""
    images = images.detach().requires_grad_(images.requires_grad)  # a trunk's output has a gradient
    features = forward(extractor, images)
    if not isinstance(features, Tensor):
        features = torch.cat([each.flatten() for each in features])
    results = {"features": [features.detach()]}
    statistics = [buffer for buffer in extractor.buffers() if buffer.is_floating_point()]
    if extractor.training and statistics:
        results["running statistics"] = statistics
    if features.requires_grad:
        # Any fixed direction will do. Its scale keeps fp16 gradients in range.
        direction = torch.arange(features.numel(), device=features.device).float().square().sin()
        direction = direction.view(features.shape) / features.numel() ** 0.25
        trained = [each for each in (*extractor.parameters(), images) if each.requires_grad]
        with torch.autocast(images.device.type, enabled=False):
            gradients = torch.autograd.grad((features * direction).sum(), trained, materialize_grads=True)
        results["gradients"] = list(gradients)
    return results
