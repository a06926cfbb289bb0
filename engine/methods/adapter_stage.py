"""The stage in which APER, RanPAC and EASE train a ViT's adapters."""

import torch

from cpns.configs.schema import Schedule
from cpns.engine.methods.base import Group, Losses, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.lucir import CosineHead
from cpns.engine.models.backbones import Extractor
from cpns.pipelines.scenario import Task


def proxy_head(width: int, task: Task) -> CosineHead:
    """Return a cosine head for the task's own classes. It serves only to train the adapters."""
    return CosineHead(torch.empty(0, width), task.num_new, torch.ones(()))


def adapter_stage(extractor: Extractor, proxy: CosineHead, task: Task, schedule: Schedule) -> Stage:
    """Return the stage that trains an extractor and its `proxy_head` on the task's own classes."""

    def loss(batch: Batch) -> Losses:
        features = batch.features(extractor)
        classification = batch.cross_entropy(proxy(features), batch.labels - task.num_old)
        return Losses({"classification": classification}, features=features)

    return Stage("train", schedule.epochs, [Group([extractor, proxy], schedule)], loss, data="new")
