"""FOSTER (Wang et al., 2022), as its official code runs it: boost with a second extractor, then compress."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from cpns.configs.method_settings import FosterSettings
from cpns.engine.methods.base import Expanding, Group, Losses, Recipe, Stage, TaskData
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.losses import soft_cross_entropy
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier, inherit
from cpns.engine.models.numerics import upcast
from cpns.pipelines.scenario import Task


def class_weights(counts: Tensor, beta: float) -> Tensor:
    """Return the inverses of the classes' effective numbers of images, scaled to a mean of 1."""
    inverse = (1 - beta) / (1 - beta ** counts.double())
    return inverse / inverse.mean()


class Foster(Expanding):
    alignment: Tensor
    balance: Tensor
    Settings = FosterSettings
    settings: FosterSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.recipe = recipe
        self.compression = replace(recipe.later.resized(self.settings.compression_epochs), weight_decay=0)

    @property
    def newest(self) -> Extractor:
        return self.extractors[-1]

    def grow(self, task: Task) -> None:
        new_linear = self.recipe.new_linear
        if task.index == 0:
            self.extractors = cast(Sequence[Extractor], nn.ModuleList([self.recipe.new_extractor()]))
            self.head = new_linear(self.newest.width, task.num_seen)
            self.student = self.classifier()
            return
        old, self.old_head = self.student.extractors[0], cast(nn.Linear, self.student.head)
        self.extractors = cast(Sequence[Extractor], nn.ModuleList([old, deepcopy(old)]))
        self.head = inherit(new_linear(2 * old.width, task.num_seen), self.old_head)
        self.enhancement_head = new_linear(old.width, task.num_seen)
        self.student = Classifier(
            [deepcopy(old)], inherit(new_linear(old.width, task.num_seen), self.old_head)
        )
        self.register_buffer("alignment", torch.ones(task.num_seen))
        self.register_buffer("balance", torch.ones(task.num_seen))

    def new_feature_head(self, task: Task) -> tuple[nn.Linear, int]:
        return self.enhancement_head, task.num_old

    def first_task_signature(self) -> dict[str, Any] | None:
        return {}

    def stages(self, task: Task) -> list[Stage]:
        schedule = self.recipe.schedule(task)
        if task.index == 0:
            return [Stage("train", schedule.epochs, [Group([self.student], schedule)], self._first_losses)]
        return [
            Stage(
                name="boosting",
                epochs=schedule.epochs,
                groups=[Group([self.newest, self.head, self.enhancement_head], schedule)],
                loss=partial(self._boosting_losses, task),
                frozen=[self.extractors[0]],
                prepare=partial(self._weigh_classes, task),
            ),
            Stage(
                name="compression",
                epochs=self.compression.epochs,
                groups=[Group([self.student], self.compression)],
                loss=self._compression_losses,
                teachers=list(self.extractors),
            ),
        ]

    def _weigh_classes(self, task: Task, data: TaskData) -> None:
        if self.recipe.corrects_bias:
            self.alignment.copy_(class_weights(data.counts, self.settings.alignment_betas[: task.index][-1]))
        self.balance.copy_(class_weights(data.counts, self.settings.compression_beta))

    def _first_losses(self, batch: Batch) -> Losses:
        features = batch.features(self.newest)
        return Losses({"classification": batch.classification(self.head(features))}, features=features)

    def _boosting_losses(self, task: Task, batch: Batch) -> Losses:
        temperature = self.settings.temperature
        features, (old_features,) = batch.features(self.newest), batch.frozen
        logits = self.head(torch.cat([old_features, features], dim=1))
        remembered = soft_cross_entropy(
            logits[:, : task.num_old] / temperature, self.old_head(old_features) / temperature
        )
        terms = {
            "classification": batch.classification(logits / self.alignment),
            "enhancement": batch.cross_entropy(self.enhancement_head(features), batch.labels),
            "distillation": batch.mean(remembered),
        }
        return Losses(terms, features=features, logits=logits)

    def _compression_losses(self, batch: Batch) -> Losses:
        temperature = self.settings.temperature
        logits = self.student.read(batch.features(self.student.extractors[0]))
        # Weighting probabilities and normalising them again is adding the weights' logarithms to the logits.
        target = upcast(self.head(torch.cat(batch.teachers, dim=1))) / temperature + self.balance.log()
        return Losses({"compression": batch.mean(soft_cross_entropy(logits / temperature, target))})

    def classifier(self) -> Classifier:
        """Return the teacher, since the official code's accuracy curve, herding and NME all use it."""
        return Classifier(self.extractors, self.head)

    def other_classifiers(self) -> dict[str, Classifier]:
        return {"student": self.student}
