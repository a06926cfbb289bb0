"""Computes a stage's loss on a synthetic batch, to compare two methods, or one with itself."""

import torch
from torch import Tensor, nn

from cpns.engine.methods.base import Losses, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.models.backbones import pool
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.sampler import rank_slice
from cpns.pipelines.scenario import Task

ALONE = Ranks(torch.device("cpu"))
_IMAGES = 7  # two ranks get parts of unequal size


def trained_modules(stage: Stage) -> nn.ModuleList:
    return nn.ModuleList(module for group in stage.groups for module in group.modules)


def synthetic_batch(stage: Stage, task: Task, size: int, keeps_old: bool) -> tuple[Tensor, Tensor]:
    """Return images [views, images, 3, size, size] in float64, and labels with the old classes first."""
    random = torch.Generator().manual_seed(task.index)
    old = 3 if task.num_old and (stage.data == "seen" or (keeps_old and stage.data != "new")) else 0
    labels = [*(row % task.num_old for row in range(old))]
    labels += [task.num_old + row // 2 % task.num_new for row in range(_IMAGES - old)]
    return torch.randn(stage.views, _IMAGES, 3, size, size, generator=random).double(), torch.tensor(labels)


def stage_losses(stage: Stage, task: Task, images: Tensor, labels: Tensor, ranks: Ranks = ALONE) -> Losses:
    local = images[:, rank_slice(len(labels), ranks.rank, ranks.world_size)].flatten(0, 1)
    with torch.no_grad():
        frozen, teachers = ([pool(each(local)) for each in fixed] for fixed in (stage.frozen, stage.teachers))
    batch = Batch(
        local,
        labels,
        num_old=task.num_old,
        log_prior=None,
        ranks=ranks,
        kernels="torch",
        run_trained=lambda extractors, pixels: [extractor(pixels) for extractor in extractors],
        await_fixed=lambda: (frozen, teachers),
    )
    return stage.loss(batch)


def agree(first: Tensor | None, second: Tensor | None) -> bool:
    """Return whether two tensors are equal up to float64's rounding. None is a gradient never taken."""
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), 1e-8, 1e-11, True)
