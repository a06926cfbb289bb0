"""Computes a stage's loss on a synthetic batch, to compare two methods, or one with itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import torch
from torch import Tensor, nn

from cpns.configs.errors import UserError
from cpns.engine.methods.base import Losses, Method, PerBatch, Stage, StageData, TaskData
from cpns.engine.methods.batch import Batch
from cpns.engine.models.backbones import pool
from cpns.engine.models.blocks import Branch, feature_maps
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.sampler import rank_slice
from cpns.pipelines.scenario import Task

ALONE = Ranks(torch.device("cpu"))
_IMAGES = 7  # two ranks get parts of unequal size


def trained_modules(stage: Stage) -> nn.ModuleList:
    return nn.ModuleList(module for group in stage.groups for module in group.modules)


def runs_frozen_in_step(method: Method, stage: Stage) -> bool:
    """Return whether `stage.frozen` shares a trunk with a branch in training, and so runs along with it."""
    trained = set(trained_modules(stage).parameters())
    branches = (each for each in method.modules() if isinstance(each, Branch))
    trunks = {branch.trunk for branch in branches if not trained.isdisjoint(branch.parameters())}
    return any(isinstance(each, Branch) and each.trunk in trunks for each in stage.frozen)


@contextmanager
def pass_mode(method: Method, data: str, gradients: bool) -> Iterator[None]:
    """Set the method up as `TaskData.batch_means` promises. The next stage sets its own modes."""
    if data not in (known := [kind for kind in get_args(StageData) if kind != "balanced"]):
        raise UserError(f"batch_means takes the data {', '.join(known)}, and not {data!r}.")
    method.eval().requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        yield


def old_rows(stage: Stage, task: Task, keeps_old: bool, usual: int, rows: int) -> int:
    """Return how many of a synthetic batch's `rows` are of old classes: none, the `usual` number, or all."""
    if not task.num_old or stage.data == "new" or not (keeps_old or stage.data == "seen"):
        return 0
    return rows if stage.data == "exemplars" else usual


def synthetic_data(method: Method, task: Task, images: Tensor, labels: Tensor) -> TaskData:
    """Return the `TaskData` of a task whose only images are these, [n, 3, size, size], in one batch."""

    def new_features(*extractors: nn.Module) -> Tensor:
        return torch.cat([pool(each) for each in feature_maps(extractors, images)], dim=1)

    def batch_means(
        function: PerBatch, data: StageData = "new", *, augmented: bool = False, gradients: bool = False
    ) -> list[Tensor]:
        with pass_mode(method, data, gradients):
            if data == "exemplars" and not task.num_old:
                return []
            rows = labels % task.num_old if data == "exemplars" else labels
            return [value.detach().double() for value in function(images, rows)]

    return TaskData(1 + torch.arange(task.num_seen), labels, new_features, batch_means)


def synthetic_batch(stage: Stage, task: Task, size: int, keeps_old: bool) -> tuple[Tensor, Tensor]:
    """Return images [views, images, 3, size, size] in float64, and labels with the old classes first."""
    random = torch.Generator().manual_seed(task.index)
    old = old_rows(stage, task, keeps_old, 3, _IMAGES)
    labels = [*(row % task.num_old for row in range(old))]
    labels += [task.num_old + row // 2 % task.num_new for row in range(_IMAGES - old)]
    return torch.randn(stage.views, _IMAGES, 3, size, size, generator=random).double(), torch.tensor(labels)


def stage_losses(stage: Stage, task: Task, images: Tensor, labels: Tensor, ranks: Ranks = ALONE) -> Losses:
    local = images[:, rank_slice(len(labels), ranks.rank, ranks.world_size)].flatten(0, 1)
    in_step = any(isinstance(each, Branch) for each in stage.frozen)
    with torch.no_grad():
        frozen = [] if in_step else [pool(each(local)) for each in stage.frozen]
        teachers = [pool(each(local)) for each in stage.teachers]
    batch = Batch(
        local,
        labels,
        num_old=task.num_old,
        log_prior=None,
        ranks=ranks,
        kernels="torch",
        run_trained=lambda extractors, pixels: [extractor(pixels) for extractor in extractors],
        await_fixed=lambda: (frozen, teachers),
        frozen_in_step=stage.frozen if in_step else (),
    )
    return stage.loss(batch)


def agree(first: Tensor | None, second: Tensor | None) -> bool:
    """Return whether two tensors are equal up to float64's rounding. None is a gradient never taken."""
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), 1e-8, 1e-11, True)
