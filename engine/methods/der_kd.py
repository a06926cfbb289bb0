"""DER whose head distils the previous head, so that a few exemplars do not undo what it has learnt."""

import torch
from torch import Tensor

from cpns.configs.method_settings import DerKdSettings
from cpns.engine.methods.base import Losses
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.der import Der
from cpns.engine.methods.losses import distillation
from cpns.pipelines.scenario import Task


class DerKd(Der):
    """The teacher reads the frozen features, which the step already has, so it costs one small product."""

    Settings = DerKdSettings
    settings: DerKdSettings

    def grow(self, task: Task) -> None:
        if task.index:
            self.teacher_head = self.head
        super().grow(task)

    def supervised_losses(self, task: Task, batch: Batch, features: Tensor) -> Losses:
        losses = super().supervised_losses(task, batch, features)
        if task.index:
            assert losses.logits is not None
            targets = self.teacher_head(torch.cat(batch.frozen, dim=1))
            per_row = distillation(losses.logits[:, : task.num_old], targets, self.settings.temperature)
            losses.terms["distillation"] = batch.mean(per_row)
            losses.weights["distillation"] = self.settings.distillation_weight
        return losses
