"""Methods that distil the old classes' logits: iCaRL, both forms of LwF, and the network of BiC."""

from dataclasses import dataclass

from torch import Tensor

from cpns.configs.fields import NOT_NEGATIVE, POSITIVE, setting
from cpns.engine.methods.base import Losses
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.losses import distillation
from cpns.engine.methods.single import SingleBackbone
from cpns.pipelines.scenario import Task


class Distilling(SingleBackbone):
    @dataclass
    class Settings(SingleBackbone.Settings):
        temperature: float = setting(2.0, POSITIVE)

    settings: Settings

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        assert losses.logits is not None
        old_logits: Tensor = losses.logits[:, : task.num_old]
        per_row = distillation(old_logits, self.teacher.read(batch.teachers[0]), self.settings.temperature)
        losses.terms["distillation"] = batch.mean(per_row)


class LwfReplay(Distilling):
    """iCaRL's training, read out by the head."""

    name = "lwf_replay"

    @dataclass
    class Settings(Distilling.Settings):
        distillation_weight: float = setting(1.0, NOT_NEGATIVE)  # β·T² with β = 0.25

    settings: Settings

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        super().add_forgetting_losses(task, batch, losses)
        losses.weights["distillation"] = self.settings.distillation_weight


class Icarl(LwfReplay):
    """iCaRL (Rebuffi et al., 2017) with a softmax in place of its sigmoids."""

    name = "icarl"
    rule = "nme"


class Lwf(LwfReplay):
    """LwF (Li and Hoiem, 2016) without exemplars: the new classes compete only with each other."""

    name = "lwf"
    keeps_exemplars = False

    @dataclass
    class Settings(LwfReplay.Settings):
        distillation_weight: float = setting(3.0, NOT_NEGATIVE)

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        super().add_forgetting_losses(task, batch, losses)
        assert losses.logits is not None
        new_logits = losses.logits[:, task.num_old :]
        losses.terms["classification"] = batch.cross_entropy(new_logits, batch.labels - task.num_old)
