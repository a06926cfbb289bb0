"""Methods that distil the old classes' logits: iCaRL, both forms of LwF, and the network of BiC."""

from torch import Tensor

from cpns.configs.method_settings import DistillingSettings, LwfReplaySettings, LwfSettings
from cpns.engine.methods.base import Losses
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.losses import distillation
from cpns.engine.methods.single import SingleBackbone
from cpns.pipelines.scenario import Task


class Distilling(SingleBackbone):
    Settings = DistillingSettings
    settings: DistillingSettings

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        assert losses.logits is not None
        old_logits: Tensor = losses.logits[:, : task.num_old]
        per_row = distillation(old_logits, self.teacher.read(batch.teachers[0]), self.settings.temperature)
        losses.terms["distillation"] = batch.mean(per_row)


class LwfReplay(Distilling):
    """Trains as iCaRL does, and predicts with the head."""

    Settings = LwfReplaySettings
    settings: LwfReplaySettings

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        super().add_forgetting_losses(task, batch, losses)
        losses.weights["distillation"] = self.settings.distillation_weight


class Icarl(LwfReplay):
    """iCaRL (Rebuffi et al., 2017) with a softmax in place of its sigmoids."""

    rule = "nme"


class Lwf(LwfReplay):
    """LwF (Li and Hoiem, 2016) without exemplars: the new classes compete only with each other."""

    keeps_exemplars, needs_rival_classes = False, True
    Settings = LwfSettings

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        super().add_forgetting_losses(task, batch, losses)
        assert losses.logits is not None
        new_logits = losses.logits[:, task.num_old :]
        losses.terms["classification"] = batch.cross_entropy(new_logits, batch.labels - task.num_old)
