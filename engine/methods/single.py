"""Methods that keep training one extractor, and the plainest of them: fine-tuning."""

from abc import abstractmethod
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from cpns.engine.methods.base import Group, Losses, Method, Recipe, Stage, TaskData
from cpns.engine.methods.batch import Batch
from cpns.engine.models.heads import Classifier, inherit
from cpns.pipelines.scenario import Task


class SingleBackbone(Method):
    """Trains one extractor throughout. After the first task, `teacher` is the model of the task before."""

    head: nn.Module
    needs_teacher = True

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.recipe, self.extractor = recipe, recipe.new_extractor()
        self.neck: nn.Module = nn.Identity()

    def grow(self, task: Task) -> None:
        if task.index and self.needs_teacher:
            self.teacher = deepcopy(self.classifier())
        self.head = self.larger_head(task)

    def larger_head(self, task: Task) -> nn.Module:
        head = self.recipe.new_linear(self.extractor.width, task.num_seen)
        return inherit(head, self.head) if task.index else head  # type: ignore[arg-type]

    def trained_head(self) -> nn.Module:
        """Return the part of the head that learns along with the extractor."""
        return self.head

    def prepare(self, task: Task, data: TaskData) -> None:
        """Initialise weights from the task's data, before its first step."""

    def first_task_signature(self) -> dict[str, Any] | None:
        return {}

    def stages(self, task: Task) -> list[Stage]:
        schedule = self.recipe.schedule(task)
        return [
            Stage(
                name="train",
                epochs=schedule.epochs,
                groups=[Group([self.extractor, self.trained_head()], schedule)],
                loss=lambda batch: self.losses(task, batch, batch.features(self.extractor)),
                teachers=list(self.teacher.extractors) if task.index and self.needs_teacher else [],
                prepare=partial(self.prepare, task),
            )
        ]

    def losses(self, task: Task, batch: Batch, features: Tensor) -> Losses:
        logits = self.head(self.neck(features))
        losses = Losses({"classification": batch.classification(logits)}, features=features, logits=logits)
        if task.index:
            self.add_forgetting_losses(task, batch, losses)
        return losses

    @abstractmethod
    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        """Add to `losses` the terms that preserve the old classes. The first task does not call it."""

    def classifier(self) -> Classifier:
        return Classifier([self.extractor], self.head, self.neck)


class Finetune(SingleBackbone):
    """Fine-tunes with no exemplars and no teacher, which gives the lower bound."""

    keeps_exemplars = needs_teacher = False

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        pass


class Joint(Finetune):
    """Gives the upper bound: for each task, a new network learns all the images so far."""

    def grow(self, task: Task) -> None:
        if task.index:
            self.extractor = self.recipe.new_extractor()
        self.head = self.recipe.new_linear(self.extractor.width, task.num_seen)

    def stages(self, task: Task) -> list[Stage]:
        (stage,), schedule = super().stages(task), self.recipe.first
        groups = [Group([self.extractor, self.head], schedule)]
        return [replace(stage, epochs=schedule.epochs, groups=groups, data="seen")]
