"""Counts the floating-point operations of a model's parts on the CPU, with PyTorch's FLOP counter.

The counter sees matrix products and convolutions, and takes a multiply-add for two operations.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cpns.configs.schema import Schedule
from cpns.engine.methods.base import Method, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.probe import ALONE, trained_modules
from cpns.engine.models.backbones import Extractor
from cpns.engine.training.optimizers import Optimizers
from cpns.pipelines.scenario import Task

# Operations of the closed-form heads that PyTorch has no formula for. The arguments are shapes.
_FORMULAS: dict[Any, Callable[..., int]] = {
    torch.ops.aten.addmm_: lambda _sum, a, b, **_: 2 * a[0] * a[1] * b[1],
    torch.ops.aten.linalg_cholesky_ex: lambda a, **_: a[-1] ** 3 // 3,
    torch.ops.aten.linalg_solve_triangular: lambda a, b, **_: a[-1] * b.numel(),
}
_SMALL_BATCH = 4


def flop_counter() -> FlopCounterMode:
    return FlopCounterMode(display=False, custom_mapping=_FORMULAS)


def count_flops(work: Callable[[], object]) -> int:
    # The counter has no formula for the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), flop_counter() as counter:
        work()
    return counter.get_total_flops()


def extrapolate(flops: Callable[[int], int]) -> Callable[[int], int]:
    """Extend a count to any number of rows, by the parabola through three small batches.

    That is exact for work on the weights alone, on each row, and on each pair of rows, as in InfoNCE.
    """
    first, second, third = (flops(multiple * _SMALL_BATCH) for multiple in (1, 2, 3))
    slope, curvature = second - first, max(0, third - 2 * second + first)

    def at(rows: int) -> int:
        x = rows / _SMALL_BATCH - 1
        return max(0, round(first + slope * x + curvature * x * (x - 1) / 2))

    return at


class _Trained(NamedTuple):
    """An extractor in training, for one image."""

    forward: int
    backward: int
    map_shape: torch.Size


class PartCounter:
    """Counts extractors, losses and updates. Each architecture runs once, however many copies it has."""

    def __init__(self, image_size: int) -> None:
        self._image_shape = (3, image_size, image_size)
        self._inference: dict[str, int] = {}
        self._training: dict[str, _Trained] = {}
        self._updates: dict[tuple[Any, ...], int] = {}

    def image(self, *extractors: Extractor) -> int:
        """Count one image's pass through each of these fixed extractors."""
        return sum(map(self._fixed, extractors))

    def step(self, method: Method, stage: Stage, task: Task, banked: bool) -> Callable[[int], int]:
        """Return a step's count as a function of the images in its batch."""
        modules = trained_modules(stage)
        fixed = stage.views * self.image(*([] if banked else stage.frozen), *stage.teachers)
        trained = {each: self._trained(each) for each in modules.modules() if isinstance(each, Extractor)}
        update = sum(self._update(each, group.schedule) for group in stage.groups for each in group.modules)
        method.eval().requires_grad_(False)
        modules.train().requires_grad_(True)
        loss = extrapolate(lambda images: self._loss(method, stage, task, images, trained))
        return lambda images: images * fixed + loss(images) + update

    def _loss(
        self, method: Method, stage: Stage, task: Task, images: int, trained: dict[Extractor, _Trained]
    ) -> int:
        """Count the loss and its gradient. Random maps stand in for the extractors' outputs."""
        rows, stand_ins = stage.views * images, []

        def run(extractor: Any, pixels: Tensor) -> Tensor:
            if extractor not in trained:
                return extractor(pixels)
            feature_map = torch.rand(len(pixels), *trained[extractor].map_shape, requires_grad=True)
            stand_ins.append((trained[extractor], feature_map))
            return feature_map.clone()

        labels = task.num_old + torch.arange(images) % task.num_new
        if task.num_old and (stage.data == "seen" or (method.keeps_exemplars and stage.data != "new")):
            labels[::2] %= task.num_old
        frozen, teachers = (
            [torch.rand(rows, each.width) for each in fixed] for fixed in (stage.frozen, stage.teachers)
        )
        batch = Batch(
            torch.zeros(rows, *self._image_shape),
            labels,
            num_old=task.num_old,
            log_prior=None,
            ranks=ALONE,
            kernels="torch",
            run_trained=lambda extractors, pixels: [run(each, pixels) for each in extractors],
            await_fixed=lambda: (frozen, teachers),
        )
        total = count_flops(lambda: stage.loss(batch).total().backward())
        for cost, feature_map in stand_ins:
            total += len(feature_map) * (cost.forward + (0 if feature_map.grad is None else cost.backward))
        return total

    def _fixed(self, extractor: Extractor) -> int:
        if (key := _architecture(extractor)) not in self._inference:
            # With gradients on, nn.MultiheadAttention avoids a fused kernel that the counter cannot see.
            copy = deepcopy(extractor).eval().requires_grad_(True)
            self._inference[key] = count_flops(lambda: copy(torch.zeros(1, *self._image_shape)))
        return self._inference[key]

    def _trained(self, extractor: Extractor) -> _Trained:
        if (key := _architecture(extractor)) not in self._training:
            copy, maps = deepcopy(extractor).train().requires_grad_(True), []
            forward = count_flops(lambda: maps.append(copy(torch.rand(2, *self._image_shape))))
            backward = count_flops(maps[0].sum().backward)
            self._training[key] = _Trained(forward // 2, backward // 2, maps[0].shape[1:])
        return self._training[key]

    def _update(self, module: nn.Module, schedule: Schedule) -> int:
        """Count the optimiser's matrix products for one module, on tensors without data."""
        shapes = [parameter.shape for parameter in module.parameters()]
        if schedule.optimizer in ("sgd", "adam") or not shapes:
            return 0
        if (key := (schedule.optimizer, *shapes)) not in self._updates:
            parameters = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
            optimizers = Optimizers(
                [(parameters, schedule)],
                kind="plain",
                device=ALONE.device,
                clip_norm=None,
                scale_loss=False,
                capturable=False,
            )
            loss = torch.stack([parameter.sum() for parameter in parameters]).sum()
            self._updates[key] = count_flops(lambda: optimizers.backward_and_step(loss))
        return self._updates[key]


def _architecture(extractor: Extractor) -> str:
    return f"{extractor!r} {[parameter.shape for parameter in extractor.parameters()]}"
