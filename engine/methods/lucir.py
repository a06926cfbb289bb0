"""LUCIR (Hou et al., 2019): a cosine head, features held to the teacher's, and a margin for old classes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from cpns.configs.method_settings import LucirSettings
from cpns.engine.methods.base import Losses, Recipe, TaskData
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.single import SingleBackbone
from cpns.engine.models.numerics import l2_normalize, without_autocast
from cpns.pipelines.scenario import Task


class CosineHead(nn.Module):
    """Scores by scaled cosine. The old classes' rows are a buffer, out of reach of the optimiser."""

    old: Tensor

    def __init__(self, old: Tensor, num_new: int, scale: Tensor) -> None:
        super().__init__()
        bound = old.shape[1] ** -0.5
        self.register_buffer("old", old.detach().clone())
        self.new = nn.Parameter(torch.empty(num_new, old.shape[1]).uniform_(-bound, bound).to(old))
        self.scale = nn.Parameter(scale.detach().clone())

    def rows(self) -> Tensor:
        return torch.cat([self.old, self.new])

    def cosines(self, features: Tensor) -> Tensor:
        with without_autocast(features):
            return l2_normalize(features) @ l2_normalize(self.rows()).T

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.cosines(features)


def less_forget(batch: Batch, features: Tensor, teacher_features: Tensor) -> Tensor:
    return batch.mean(1 - (l2_normalize(features) * l2_normalize(teacher_features)).sum(1))


class Lucir(SingleBackbone):
    head: CosineHead
    Settings = LucirSettings
    settings: LucirSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.extractor.drop_last_relu()

    def larger_head(self, task: Task) -> nn.Module:
        if task.index == 0:
            return CosineHead(torch.empty(0, self.extractor.width), task.num_new, torch.ones(()))
        return CosineHead(self.head.rows(), task.num_new, self.head.scale)

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"head": "cosine"}

    def prepare(self, task: Task, data: TaskData) -> None:
        """Imprint each new row: it points along its class's mean, and is as long as the old rows."""
        if task.index:
            unit = l2_normalize(self.neck(data.new_features(self.extractor)))
            means = [unit[data.new_labels == label].mean(0) for label in range(task.num_old, task.num_seen)]
            self.head.new.copy_(l2_normalize(torch.stack(means)) * self.head.old.norm(dim=1).mean())

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        features = self.neck(losses.features)
        cosines = self.head.cosines(features)
        rivals = cosines[:, task.num_old :].topk(min(self.settings.hard_negatives, task.num_new)).values
        shortfall = (self.settings.margin - cosines.gather(1, batch.labels[:, None]) + rivals).relu()
        losses.terms["less_forget"] = less_forget(batch, features, self.teacher.neck(batch.teachers[0]))
        losses.terms["ranking"] = batch.mean_over_old(shortfall.mean(1))
        losses.weights["less_forget"] = self.settings.less_forget_weight * math.sqrt(
            task.num_old / task.num_new
        )
        losses.weights["ranking"] = self.settings.ranking_weight
