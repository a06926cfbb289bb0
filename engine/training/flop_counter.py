"""Counts the floating-point operations of a model's parts on the CPU, with PyTorch's FLOP counter.

The counter sees matrix products and convolutions, and takes a multiply-add for two operations.
"""

from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from cpns.configs.schema import Schedule
from cpns.engine.methods.base import Method, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.probe import ALONE, old_rows, runs_frozen_in_step, trained_modules
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.blocks import Branch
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


class _Cost(NamedTuple):
    """A module that a loss runs, for one row."""

    forward: int
    backward: int
    output: Any  # of two rows: a tensor or a list of them, each with a gradient if the real one has one


class PartCounter:
    """Counts extractors, losses and updates. Each architecture runs once, however many copies it has."""

    def __init__(self, image_size: int) -> None:
        self._image_shape = (3, image_size, image_size)
        self._inference: dict[str, int] = {}
        self._costs: dict[tuple[Any, ...], _Cost] = {}
        self._updates: dict[tuple[Any, ...], int] = {}

    def image(self, *extractors: Extractor) -> int:
        """Count one image's pass through all of these fixed extractors. A shared trunk runs once."""
        trunks = Counter(each.trunk for each in extractors if isinstance(each, Branch))
        repeated = sum((count - 1) * self._fixed(trunk) for trunk, count in trunks.items())
        return sum(map(self._fixed, extractors)) - repeated

    def step(self, method: Method, stage: Stage, task: Task, banked: bool) -> Callable[[int], int]:
        """Return a step's count as a function of the images in its batch."""
        in_step = not banked and runs_frozen_in_step(method, stage)
        fixed = stage.views * self.image(*([] if banked or in_step else stage.frozen), *stage.teachers)
        update = sum(self._update(each, group.schedule) for group in stage.groups for each in group.modules)
        method.eval().requires_grad_(False)
        trained_modules(stage).train().requires_grad_(True)
        loss = extrapolate(lambda images: self._loss(method, stage, task, images, in_step))
        return lambda images: images * fixed + loss(images) + update

    def _loss(self, method: Method, stage: Stage, task: Task, images: int, in_step: bool) -> int:
        """Count the loss and its gradient. Random maps stand in for the outputs of the modules it runs."""
        rows, calls = stage.views * images, []

        def run(module: nn.Module, inputs: Tensor) -> Any:
            cost, reached = self._cost(module, inputs), torch.zeros((), requires_grad=True)
            calls.append((cost, len(inputs), reached))
            # The gradient that arrives here goes on to `inputs`, as the real one would.
            link = reached + 0 * inputs.sum()
            return tree_map_only(Tensor, partial(_stand_in, len(inputs), link), cost.output)

        labels = task.num_old + torch.arange(images) % task.num_new
        if old := old_rows(stage, task, method.keeps_exemplars, images // 2, images):
            labels[:: images // old] %= task.num_old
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
            run_trained=lambda modules, inputs: [run(each, inputs) for each in modules],
            await_fixed=lambda: (frozen, teachers),
            frozen_in_step=stage.frozen if in_step else (),
        )
        total = count_flops(lambda: stage.loss(batch).total().backward())
        for cost, count, reached in calls:
            total += count * (cost.forward + (0 if reached.grad is None else cost.backward))
        return total

    def _fixed(self, extractor: nn.Module) -> int:
        if (key := _architecture(extractor)) not in self._inference:
            # With gradients on, nn.MultiheadAttention avoids a fused kernel that the counter cannot see.
            copy = deepcopy(extractor).eval().requires_grad_(True)
            self._inference[key] = count_flops(lambda: copy(torch.zeros(1, *self._image_shape)))
        return self._inference[key]

    def _cost(self, module: nn.Module, inputs: Tensor) -> _Cost:
        """Count a module as it is now: in its mode, with the gradients that its weights and inputs need."""
        needed = tuple(each.requires_grad for each in (inputs, *module.parameters()))
        modes = torch.is_grad_enabled(), *(each.training for each in module.modules())
        if (key := (_architecture(module), inputs.shape[1:], needed, modes)) not in self._costs:
            # Out of sight of the counter of the loss that is calling.
            with _disable_current_modes():
                self._costs[key] = _measure(deepcopy(module), inputs)
        return self._costs[key]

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


def _architecture(extractor: nn.Module) -> str:
    return f"{extractor!r} {[parameter.shape for parameter in extractor.parameters()]}"


def _measure(module: nn.Module, inputs: Tensor) -> _Cost:
    two_rows, outputs = inputs.detach()[[0, -1]].requires_grad_(inputs.requires_grad), []
    forward = count_flops(lambda: outputs.append(module(two_rows)))
    sums = [each.sum() for each in tree_leaves(outputs) if each.requires_grad]
    backward = count_flops(torch.stack(sums).sum().backward) if sums else 0
    output = tree_map_only(Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), outputs[0])
    return _Cost(forward // 2, backward // 2, output)


def _stand_in(rows: int, link: Tensor, like: Tensor) -> Tensor:
    values = torch.rand(rows, *like.shape[1:]).to(like.dtype)
    return values + link if like.requires_grad else values
