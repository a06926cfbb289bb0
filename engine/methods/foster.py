"""FOSTER (Wang et al., 2022), as its official code runs it: boost with a second extractor, then compress."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from cpns.engine.batch import Batch
from cpns.engine.methods.base import Expanding, Group, Losses, Recipe, Stage, TaskData
from cpns.engine.methods.losses import precise, soft_cross_entropy
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier, inherit
from cpns.pipelines.scenario import Task


def class_weights(counts: Tensor, beta: float) -> Tensor:
    """The inverses of the classes' effective numbers of images, scaled to a mean of 1."""
    inverse = (1 - beta) / (1 - beta ** counts.double())
    return inverse / inverse.mean()


class Foster(Expanding):
    alignment: Tensor
    balance: Tensor

    def __init__(
        self,
        recipe: Recipe,
        *,
        alignment_betas: Sequence[float],
        compression_beta: float,
        compression_epochs: int,
        temperature: float,
    ) -> None:
        """`alignment_betas` has β₁ of the second task, the third, and so on. The last one repeats."""
        super().__init__()
        self.recipe, self.temperature = recipe, temperature
        self.alignment_betas, self.compression_beta = alignment_betas, compression_beta
        self.compression = replace(recipe.later.resized(compression_epochs), weight_decay=0)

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
        if self.recipe.own_rebalancing:
            self.alignment.copy_(class_weights(data.counts, self.alignment_betas[: task.index][-1]))
        self.balance.copy_(class_weights(data.counts, self.compression_beta))

    def _first_losses(self, batch: Batch) -> Losses:
        features = batch.features(self.newest)
        return Losses({"classification": batch.classification(self.head(features))}, features=features)

    def _boosting_losses(self, task: Task, batch: Batch) -> Losses:
        features, (old_features,) = batch.features(self.newest), batch.frozen
        logits = self.head(torch.cat([old_features, features], dim=1))
        remembered = soft_cross_entropy(
            logits[:, : task.num_old] / self.temperature, self.old_head(old_features) / self.temperature
        )
        terms = {
            "classification": batch.classification(logits / self.alignment),
            "enhancement": batch.cross_entropy(self.enhancement_head(features), batch.labels),
            "distillation": batch.mean(remembered),
        }
        return Losses(terms, features=features, logits=logits)

    def _compression_losses(self, batch: Batch) -> Losses:
        logits = self.student.read(batch.features(self.student.extractors[0]))
        # Weighting probabilities and normalising them again is adding the weights' logarithms to the logits.
        target = precise(self.head(torch.cat(batch.teachers, dim=1))) / self.temperature + self.balance.log()
        return Losses({"compression": batch.mean(soft_cross_entropy(logits / self.temperature, target))})

    def classifier(self) -> Classifier:
        """The teacher, since the official code's accuracy curve, herding and NME are all the teacher's."""
        return Classifier(self.extractors, self.head)

    def other_classifiers(self) -> dict[str, Classifier]:
        return {"student": self.student}
