"""CSCCT (Ashok, Joseph and Balasubramanian, 2022): cross-space clustering and controlled transfer."""

import torch

from cpns.engine.batch import Batch
from cpns.engine.methods.base import Losses, Method
from cpns.engine.methods.losses import directions, distillation, without_autocast
from cpns.engine.methods.lucir import Lucir
from cpns.engine.plugins.base import ExtraTerms
from cpns.pipelines.scenario import Task

_LEFT_OUT = -1e9  # finite, so that a batch without old rows gives two equal distributions and a term of 0


class Cscct(ExtraTerms):
    host_type = Lucir

    def __init__(
        self, host: Method, *, clustering_weight: float, transfer_weight: float, temperature: float
    ) -> None:
        super().__init__(host)
        self.weights = {"clustering": clustering_weight, "transfer": transfer_weight}
        self.temperature = temperature

    def amend(self, task: Task, batch: Batch, losses: Losses) -> None:
        if task.index == 0:
            return
        assert losses.features is not None
        student, teacher = directions(losses.features), directions(batch.teachers[0])
        all_students, all_teachers = batch.gather(student), batch.gather(teacher)
        with without_autocast(student):
            across, now, before = student @ all_teachers.T, student @ all_students.T, teacher @ all_teachers.T
        pull = torch.where(batch.labels[:, None] == batch.all_labels, 1, -1)
        losses.terms["clustering"] = batch.mean((pull * (1 - across)).mean(1))

        is_old = batch.all_labels < task.num_old
        now, before = (cosines.where(is_old, _LEFT_OUT) for cosines in (now, before))
        divergence = batch.mean_over_new(distillation(now, before, self.temperature))
        losses.terms["transfer"] = self.temperature**2 * divergence / is_old.sum().clamp(min=1)
        losses.weights |= self.weights
