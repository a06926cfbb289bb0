"""TagFex (Zheng et al., 2025), as its official code runs it: DER plus a task-agnostic extractor."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.configs.errors import UserError
from cpns.configs.method_settings import TagFexSettings
from cpns.engine.methods.base import Group, Losses, Recipe, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.der import Der
from cpns.engine.methods.losses import distillation, info_nce
from cpns.engine.models.attention import MergeAttention
from cpns.engine.models.backbones import pool
from cpns.pipelines.scenario import Task


class TagFex(Der):
    Settings = TagFexSettings
    settings: TagFexSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.agnostic = recipe.new_extractor()
        width = self.agnostic.width
        if width % self.settings.attention_heads:
            raise UserError(f"method.attention_heads must divide the feature width, {width}.")
        hidden, output = (ratio * width for ratio in self.settings.projector_ratios)
        self.projector = nn.Sequential(
            self.recipe.new_linear(width, hidden), nn.ReLU(), self.recipe.new_linear(hidden, output)
        )
        self.predictor = self.recipe.new_linear(width, width)  # first trained in the second task

    @torch.no_grad()
    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.index == 0:
            return
        for new, agnostic in zip(self.newest.parameters(), self.agnostic.parameters(), strict=True):
            new.lerp_(agnostic, 1 - self.settings.interpolation)
        for module in self.newest.modules():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.reset_running_stats()
        self.head.weight[: task.num_old, -self.newest.width :] = 0
        self.old_agnostic, self.old_projector = deepcopy(self.agnostic), deepcopy(self.projector)
        self.attention = MergeAttention(self.newest.width, self.settings.attention_heads)
        self.merge_head = self.recipe.new_linear(self.newest.width, task.num_new)

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"contrastive": self.settings.contrastive_temperature}

    def stages(self, task: Task) -> list[Stage]:
        (stage,) = super().stages(task)
        modules = [*self.supervised_modules(task), self.agnostic, self.projector]
        if task.index:
            modules += [self.predictor, self.attention, self.merge_head]
        return [
            replace(
                stage,
                groups=[Group(modules, self.recipe.schedule(task))],
                loss=lambda batch: self._losses(task, batch),
                views=2,
                teachers=[self.old_agnostic] if task.index else [],
            )
        ]

    def _losses(self, task: Task, batch: Batch) -> Losses:
        specific_map, agnostic_map = batch.maps(self.newest, self.agnostic)
        agnostic = pool(agnostic_map)
        embedding = self.projector(agnostic)
        losses = self.supervised_losses(task, batch, pool(specific_map))
        losses.terms["contrastive"] = info_nce(
            batch, embedding, embedding, self.settings.contrastive_temperature
        )
        if task.index == 0:
            return losses

        # The old projector serves both sides, and passes gradients on to the predictor.
        predicted = self.old_projector(self.predictor(agnostic))
        remembered = self.old_projector(batch.teachers[0])
        losses.terms["predictive"] = info_nce(
            batch, predicted, remembered, self.settings.contrastive_temperature
        )
        merge_logits = self.merge_head(self.attention(specific_map, agnostic_map.detach()))
        self._add_transfer(losses, task, batch, merge_logits)
        old_share = task.num_old / task.num_seen
        losses.weights = {
            "auxiliary": self.settings.aux_weight,
            "contrastive": 1 - old_share,
            "predictive": self.settings.predictive_weight * old_share,
        }
        return losses

    def _add_transfer(self, losses: Losses, task: Task, batch: Batch, merge_logits: Tensor) -> None:
        """Add the terms by which the merged features teach the main head, whenever they classify better."""
        assert losses.logits is not None
        new_labels = (batch.labels - task.num_old).clamp(min=0)  # old rows are masked out of the means
        merge = batch.mean_over_new(F.cross_entropy(merge_logits, new_labels, reduction="none"))
        gate = batch.all_reduce_mean(merge - losses.terms["classification"]) < 0
        transfer = distillation(
            losses.logits[:, task.num_old :], merge_logits, self.settings.transfer_temperature
        )
        losses.terms |= {"merge": merge, "transfer": gate * batch.mean_over_new(transfer)}
