"""BiC (Wu et al., 2019): after each task, a scale and a shift for its logits, fitted on balanced images."""

import torch
from torch import Tensor, nn

from cpns.configs.schema import Schedule
from cpns.engine.batch import Batch
from cpns.engine.methods.base import Group, Losses, Recipe, Stage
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

    def __init__(
        self,
        recipe: Recipe,
        *,
        temperature: float,
        reserved_share: float,
        shift_weight: float,
        correction: Schedule,
    ) -> None:
        super().__init__(recipe, temperature=temperature, distillation_weight=1)
        self.reserved_share, self.shift_weight, self.correction = reserved_share, shift_weight, correction

    def larger_head(self, task: Task) -> nn.Module:
        linear = self.recipe.new_linear(self.extractor.width, task.num_seen)
        if task.index == 0:
            return CorrectedHead(linear, [Correction(task)])
        return CorrectedHead(inherit(linear, self.head.linear), [*self.head.corrections, Correction(task)])

    def trained_head(self) -> nn.Module:
        return self.head.linear

    def remember(self, task: Task, batch: Batch, losses: Losses) -> None:
        super().remember(task, batch, losses)
        old_share = task.num_old / task.num_seen
        losses.weights = {"classification": 1 - old_share, "distillation": old_share}

    def stages(self, task: Task) -> list[Stage]:
        if task.index == 0:
            return super().stages(task)
        correction = Stage(
            name="correction",
            epochs=self.correction.epochs,
            groups=[Group([self.head.corrections[-1]], self.correction)],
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
        return Losses(terms, {"shift": self.shift_weight})
