"""EASE, Expandable Subspace Ensemble (Zhou et al., 2024), as the authors' code runs it.

Each task trains adapters of its own, whose features are that task's subspace. No image of an old class is
kept, so its mean in a later subspace is estimated from the classes that have been measured there.
Shapes: C classes, T tasks, d the features' width.
"""

from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.configs.method_settings import EaseSettings
from cpns.engine.methods.adapter_stage import adapter_stage, proxy_head
from cpns.engine.methods.base import Method, Recipe, Stage, TaskData
from cpns.engine.models.adapters import AdapterTrunk
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier
from cpns.engine.models.numerics import l2_normalize
from cpns.engine.models.vit import FrozenViT
from cpns.pipelines.scenario import Task

_INVERSE_TEMPERATURE = 16  # changes no prediction; the bare softmax of cosines would be all but flat


class SubspaceHead(nn.Module):
    """Adds up the cosines with a class's mean in each subspace. Its own task's subspace counts most."""

    is_solved = True
    means: Tensor  # [C, T, d]
    shares: Tensor  # [C, T]

    def __init__(self, tasks: list[Task], width: int, alpha: float) -> None:
        super().__init__()
        task_of_class = torch.tensor([task.index for task in tasks for _ in range(task.num_new)])
        is_own = F.one_hot(task_of_class, len(tasks)).bool()
        self.register_buffer("means", torch.zeros(*is_own.shape, width))
        self.register_buffer("shares", torch.where(is_own, 1, alpha / max(1, len(tasks) - 1)))

    def forward(self, features: Tensor) -> Tensor:
        unit = l2_normalize(features.unflatten(1, self.means.shape[1:])).flatten(1)
        weight = (l2_normalize(self.means) * self.shares[:, :, None]).flatten(1)
        return _INVERSE_TEMPERATURE * F.linear(unit, weight)


class Ease(Method):
    keeps_exemplars = False
    head: SubspaceHead
    Settings = EaseSettings
    settings: EaseSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.recipe, self.tasks = recipe, list[Task]()
        self.trunk = AdapterTrunk(FrozenViT(recipe.new_extractor(native_pooling=True)))
        self.extractors = cast(list[Extractor], nn.ModuleList())

    def grow(self, task: Task) -> None:
        self.tasks.append(task)
        width = self.trunk.vit.width
        self.extractors.append(self.trunk.with_adapters(self.settings.bottleneck, self.settings.dropout))
        self.proxy = proxy_head(width, task)
        head = SubspaceHead(self.tasks, width, self.settings.alpha)
        if task.index:
            head.means[: task.num_old, : task.index] = self.head.means
        self.head = head

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"ease": self.settings.dropout}

    def stages(self, task: Task) -> list[Stage]:
        stage = adapter_stage(self.extractors[-1], self.proxy, task, self.recipe.schedule(task))
        return [replace(stage, conclude=partial(self._measure_means, task))]

    def _measure_means(self, task: Task, data: TaskData) -> None:
        """Measure the new classes' means in every subspace, and estimate those of the old ones anew."""
        means = self.head.means
        features = data.new_features(*self.extractors).unflatten(1, means.shape[1:])
        for label in range(task.num_old, task.num_seen):
            means[label] = features[data.new_labels == label].mean(0)
        for own, later in combinations(self.tasks, 2):
            # The classes from the later task on have a measured mean in both subspaces.
            old, known = means[own.num_old : own.num_seen], means[later.num_old :]
            similarity = l2_normalize(old[:, own.index]) @ l2_normalize(known[:, own.index]).T
            old[:, later.index] = similarity.softmax(1) @ known[:, later.index]

    def classifier(self) -> Classifier:
        return Classifier(self.extractors, self.head)
