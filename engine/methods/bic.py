"""BiC (Wu et al., 2019): after each task, a scale and a shift for its logits, fitted on balanced images."""

from typing import Any

import torch
from torch import Tensor, nn

from cpns.configs.method_settings import BicSettings
from cpns.engine.methods.base import Group, Losses, Recipe, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.distilling import Distilling
from cpns.engine.models.heads import inherit
from cpns.pipelines.scenario import Task


class Correction(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.classes = slice(task.num_old, task.num_seen)
        self.scale, self.shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))

    def forward(self, logits: Tensor) -> Tensor:
        return self.scale * logits[:, self.classes] + self.shift


class CorrectedHead(nn.Module):
    def __init__(self, linear: nn.Linear, corrections: list[nn.Module]) -> None:
        super().__init__()
        self.linear, self.corrections = linear, nn.ModuleList(corrections)

    def forward(self, features: Tensor) -> Tensor:
        logits = self.linear(features).to(self.linear.weight.dtype)
        return torch.cat([correction(logits) for correction in self.corrections], dim=1)


class Bic(Distilling):
    head: CorrectedHead
    Settings = BicSettings
    settings: BicSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.reserved_share = self.settings.reserved_share

    def larger_head(self, task: Task) -> nn.Module:
        linear = self.recipe.new_linear(self.extractor.width, task.num_seen)
        if task.index == 0:
            return CorrectedHead(linear, [Correction(task)])
        return CorrectedHead(inherit(linear, self.head.linear), [*self.head.corrections, Correction(task)])

    def trained_head(self) -> nn.Module:
        return self.head.linear

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        super().add_forgetting_losses(task, batch, losses)
        old_share = task.num_old / task.num_seen
        losses.weights = {"classification": 1 - old_share, "distillation": old_share}

    def stages(self, task: Task) -> list[Stage]:
        if task.index == 0:
            return super().stages(task)
        correction = Stage(
            name="correction",
            epochs=self.settings.correction.epochs,
            groups=[Group([self.head.corrections[-1]], self.settings.correction)],
            loss=self._correction_losses,
            data="reserved",
            teachers=[self.extractor],
        )
        return [*super().stages(task), correction]

    def _correction_losses(self, batch: Batch) -> Losses:
        terms = {
            "classification": batch.cross_entropy(self.head(batch.teachers[0]), batch.labels),
            "shift": self.head.corrections[-1].get_parameter("shift").square(),
        }
        return Losses(terms, {"shift": self.settings.shift_weight})
