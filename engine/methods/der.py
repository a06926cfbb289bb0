"""DER, Dynamically Expandable Representation (Yan, Xie and He, 2021), as PyCIL and TagFex run it."""

from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor, nn

from cpns.engine.methods.base import Expanding, Group, Losses, Recipe, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier, align_weights, inherit
from cpns.pipelines.scenario import Task


class Der(Expanding):
    accepts_bank = True

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.recipe = recipe
        self.extractors = nn.ModuleList()

    @property
    def newest(self) -> Extractor:
        return cast(Extractor, self.extractors[-1])

    def grow(self, task: Task) -> None:
        self.extractors.append(self.starting_extractor(task))
        if task.index == 0:
            self.head = self.recipe.new_linear(self.newest.width, task.num_seen)
            return
        larger = self.recipe.new_linear(self.head.in_features + self.newest.width, task.num_seen)
        self.head = inherit(larger, self.head)
        # Output 0 stands for all the old classes together.
        self.aux_head = self.recipe.new_linear(self.newest.width, 1 + task.num_new)

    def starting_extractor(self, task: Task) -> Extractor:
        return deepcopy(self.newest) if task.index else self.recipe.new_extractor()

    def new_feature_head(self, task: Task) -> tuple[nn.Linear, int]:
        return self.aux_head, 1

    def first_task_signature(self) -> dict[str, Any] | None:
        return {}

    def stages(self, task: Task) -> list[Stage]:
        schedule = self.recipe.schedule(task)
        return [
            Stage(
                name="train",
                epochs=schedule.epochs,
                groups=[Group(self.supervised_modules(task), schedule)],
                loss=lambda batch: self.supervised_losses(task, batch, batch.features(self.newest)),
                frozen=cast(list[Extractor], list(self.extractors)[:-1]),
            )
        ]

    def supervised_modules(self, task: Task) -> list[nn.Module]:
        return [self.newest, self.head, *([self.aux_head] if task.index else [])]

    def supervised_losses(self, task: Task, batch: Batch, features: Tensor) -> Losses:
        logits = self.head(torch.cat([*batch.frozen, features], dim=1))
        terms = {"classification": batch.classification(logits)}
        if task.index:
            aux_labels = (batch.labels - task.num_old + 1).clamp(min=0)
            terms["auxiliary"] = batch.cross_entropy(self.aux_head(features), aux_labels)
        return Losses(terms, features=features, logits=logits)

    def finish(self, task: Task) -> None:
        if task.index and self.recipe.corrects_bias:
            align_weights(self.head, task.num_old)

    def classifier(self) -> Classifier:
        return Classifier(cast(list[Extractor], self.extractors), self.head)
