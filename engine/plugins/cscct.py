"""CSCCT (Ashok, Joseph and Balasubramanian, 2022): cross-space clustering and controlled transfer."""

import torch

from cpns.configs.method_settings import CscctSettings
from cpns.engine.methods.base import Losses
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.losses import distillation
from cpns.engine.methods.lucir import Lucir
from cpns.engine.models.numerics import l2_normalize, without_autocast
from cpns.engine.plugins.base import ExtraTerms
from cpns.pipelines.scenario import Task

_LEFT_OUT = -1e9  # finite, so that a batch without old rows gives two equal distributions and a term of 0


class Cscct(ExtraTerms):
    host_type = Lucir
    Settings = CscctSettings
    settings: CscctSettings

    def amend(self, task: Task, batch: Batch, losses: Losses) -> None:
        if task.index == 0:
            return
        assert losses.features is not None
        student, teacher = l2_normalize(losses.features), l2_normalize(batch.teachers[0])
        all_students, all_teachers = batch.gather(student), batch.gather(teacher)
        with without_autocast(student):
            across, now, before = student @ all_teachers.T, student @ all_students.T, teacher @ all_teachers.T
        pull = torch.where(batch.labels[:, None] == batch.all_labels, 1, -1)
        losses.terms["clustering"] = batch.mean((pull * (1 - across)).mean(1))

        is_old = batch.all_labels < task.num_old
        now, before = (cosines.where(is_old, _LEFT_OUT) for cosines in (now, before))
        divergence = batch.mean_over_new(distillation(now, before, self.settings.temperature))
        losses.terms["transfer"] = self.settings.temperature**2 * divergence / is_old.sum().clamp(min=1)
        losses.weights["clustering"] = self.settings.clustering_weight
        losses.weights["transfer"] = self.settings.transfer_weight
