"""PODNet (Douillard et al., 2020) as PyCIL runs it: distils pooled inner maps, under a head of proxies."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cpns.configs.method_settings import PodNetSettings
from cpns.engine.methods.base import Group, Losses, Method, Recipe, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.lucir import CosineHead, less_forget
from cpns.engine.models.backbones import pool
from cpns.engine.models.blocks import InnerMaps, blocks
from cpns.engine.models.heads import Classifier
from cpns.engine.models.numerics import l2_normalize, upcast
from cpns.pipelines.scenario import Task


class ProxyHead(CosineHead):
    """The local similarity classifier: a class scores the softmax-weighted mean of its proxies' cosines."""

    def __init__(self, old: Tensor, num_new: int, scale: Tensor, proxies: int) -> None:
        super().__init__(old, num_new * proxies, scale)
        self.proxies = proxies

    def forward(self, features: Tensor) -> Tensor:
        cosines = self.cosines(features).unflatten(1, (-1, self.proxies))  # [B, classes, proxies]
        return self.scale * (cosines.softmax(2) * cosines).sum(2)


def nca(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's NCA loss as the authors' code and PyCIL compute it.

    It is cross-entropy in whose denominator the largest logit stands in for the true one. Their code
    subtracts the paper's margin from every logit, where it cancels, and has no hinge.
    """
    rivals = logits.scatter(1, labels[:, None], logits.max(1, keepdim=True).values)
    return rivals.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]


def pooled_outputs(feature_map: Tensor) -> Tensor:
    """Return the squared map's sums along its rows and along its columns, as unit vectors [B, c·(h + w)]."""
    energy = upcast(feature_map).square()
    return l2_normalize(torch.cat([energy.sum(3), energy.sum(2)], dim=2).flatten(1))


class PodNet(Method):
    head: ProxyHead
    Settings = PodNetSettings
    settings: PodNetSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.recipe, self.extractor = recipe, recipe.new_extractor().drop_last_relu()
        blocks(self.extractor)  # refuses a backbone without inner maps, before the run begins

    def grow(self, task: Task) -> None:
        old, scale = torch.empty(0, self.extractor.width), torch.ones(())
        if task.index:
            self.teacher, old, scale = deepcopy(self.extractor), self.head.rows(), self.head.scale
        self.head = ProxyHead(old, task.num_new, scale, self.settings.proxies)

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"head": "proxies"}

    def stages(self, task: Task) -> list[Stage]:
        schedule, modules = self.recipe.schedule(task), [self.extractor, self.head]
        teacher = InnerMaps(self.teacher) if task.index else None
        loss = partial(self._losses, task, InnerMaps(self.extractor), teacher)
        stages = [Stage("train", schedule.epochs, [Group(modules, schedule)], loss)]
        if task.index and self.recipe.corrects_bias:
            epochs, lr = self.settings.balanced_epochs, self.settings.balanced_lr
            slowly = replace(schedule, epochs=epochs, lr=lr, decay="cosine", milestones=[])
            stages.append(Stage("balanced", epochs, [Group(modules, slowly)], loss, data="balanced"))
        return stages

    def _losses(self, task: Task, student: InnerMaps, teacher: InnerMaps | None, batch: Batch) -> Losses:
        maps = batch.run(student, batch.images)
        features = pool(maps[-1])
        logits = self.head(features)
        terms = {"classification": batch.mean(nca(batch.with_prior(logits), batch.labels))}
        if teacher is None:
            return Losses(terms, features=features, logits=logits)
        with torch.no_grad():
            old_maps = batch.run(teacher, batch.images)
        pairs = zip(maps, old_maps, strict=True)
        distances = [(pooled_outputs(new) - pooled_outputs(old)).norm(dim=1) for new, old in pairs]
        terms["spatial"] = batch.mean(torch.stack(distances).mean(0))
        terms["flat"] = less_forget(batch, features, pool(old_maps[-1]))
        factor = math.sqrt(task.num_seen / task.num_new)
        weights = {
            "spatial": factor * self.settings.spatial_weight,
            "flat": factor * self.settings.flat_weight,
        }
        return Losses(terms, weights, features=features, logits=logits)

    def classifier(self) -> Classifier:
        return Classifier([self.extractor], self.head)
