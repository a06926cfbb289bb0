"""Methods that distil the old classes' logits: iCaRL, both forms of LwF, and the network of BiC."""

from torch import Tensor

from cpns.engine.batch import Batch
from cpns.engine.methods.base import Losses, Recipe
from cpns.engine.methods.losses import distillation
from cpns.engine.methods.single import SingleBackbone
from cpns.pipelines.scenario import Task


class Distilling(SingleBackbone):
    def __init__(self, recipe: Recipe, *, temperature: float, distillation_weight: float) -> None:
        super().__init__(recipe)
        self.temperature, self.distillation_weight = temperature, distillation_weight

    def remember(self, task: Task, batch: Batch, losses: Losses) -> None:
        assert losses.logits is not None
        old_logits: Tensor = losses.logits[:, : task.num_old]
        per_row = distillation(old_logits, self.teacher.read(batch.teachers[0]), self.temperature)
        losses.terms["distillation"] = batch.mean(per_row)
        losses.weights["distillation"] = self.distillation_weight


class LwfReplay(Distilling):
    """iCaRL's training, read out by the head."""


class Icarl(Distilling):
    """iCaRL (Rebuffi et al., 2017) with a softmax in place of its sigmoids."""

    rule = "nme"


class Lwf(Distilling):
    """LwF (Li and Hoiem, 2016) without exemplars: the new classes compete only with each other."""

    keeps_exemplars = False

    def remember(self, task: Task, batch: Batch, losses: Losses) -> None:
        super().remember(task, batch, losses)
        assert losses.logits is not None
        new_logits = losses.logits[:, task.num_old :]
        losses.terms["classification"] = batch.cross_entropy(new_logits, batch.labels - task.num_old)
