"""EWC (Kirkpatrick et al., 2017) as PyCIL runs it: each weight is held by its importance to the old tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.configs.method_settings import EwcSettings
from cpns.engine.methods.base import Losses, Stage, TaskData
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.single import SingleBackbone
from cpns.pipelines.scenario import Task


class Ewc(SingleBackbone):
    keeps_exemplars = needs_teacher = False
    needs_rival_classes = True
    head: nn.Linear
    # Both are laid out by `_flat`. The anchor is the previous task's weights, so it lacks the new classes.
    importance: Tensor
    anchor: Tensor
    Settings = EwcSettings
    settings: EwcSettings

    def grow(self, task: Task) -> None:
        if task.index:
            self.register_buffer("anchor", _flat(self._weights()).detach())
        super().grow(task)
        old = self.importance if task.index else torch.empty(0)
        size = sum(weight.numel() for weight in self._weights())
        self.register_buffer("importance", F.pad(old, (0, size - len(old))))

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"max_importance": self.settings.max_importance}

    def stages(self, task: Task) -> list[Stage]:
        (stage,) = super().stages(task)
        return [replace(stage, conclude=partial(self._update_importance, task))]

    def add_forgetting_losses(self, task: Task, batch: Batch, losses: Losses) -> None:
        assert losses.logits is not None
        new_logits, old = losses.logits[:, task.num_old :], len(self.anchor)
        losses.terms["classification"] = batch.cross_entropy(new_logits, batch.labels - task.num_old)
        drift = _flat(self._weights())[:old] - self.anchor
        losses.terms["consolidation"] = (self.importance[:old] * drift.square()).sum() / 2
        losses.weights["consolidation"] = self.settings.weight

    def _update_importance(self, task: Task, data: TaskData) -> None:
        """Estimate the Fisher information's diagonal, and average it with the old by numbers of classes."""
        (fisher,) = data.batch_means(self._squared_gradient, augmented=True, gradients=True)
        fisher = fisher.clamp(max=self.settings.max_importance)
        if task.index:
            old = len(self.anchor)
            fisher[:old] = fisher[:old].lerp(self.importance[:old].double(), task.num_old / task.num_seen)
        self.importance.copy_(fisher)

    def _squared_gradient(self, images: Tensor, labels: Tensor) -> list[Tensor]:
        # Of a batch's mean loss, where the paper takes each image's. PyCIL's weight and cap assume that.
        with _batch_statistics(self.extractor):
            loss = F.cross_entropy(self.classifier()(images), labels)
        return [_flat(torch.autograd.grad(loss, self._weights(), materialize_grads=True)).square()]

    def _weights(self) -> list[Tensor]:
        return [*self.extractor.parameters(), self.head.weight, self.head.bias]


def _flat(weights: Sequence[Tensor]) -> Tensor:
    """Join weights into a vector that ends with the head, class by class, so new classes only lengthen it."""
    *extractor, rows, biases = weights
    head = torch.cat([rows, biases[:, None]], dim=1)
    return torch.cat([each.flatten() for each in (*extractor, head)])


@contextmanager
def _batch_statistics(model: nn.Module) -> Iterator[None]:
    """Let BatchNorm in eval mode use each batch's own statistics, which it does when it has no running ones.

    Training mode would also move those, and with `runtime.sync_batchnorm` wait for the other ranks.
    """
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d | nn.SyncBatchNorm)]
    running = [(norm.running_mean, norm.running_var) for norm in norms]
    for norm in norms:
        norm.running_mean = norm.running_var = None
    try:
        yield
    finally:
        for norm, statistics in zip(norms, running, strict=True):
            norm.running_mean, norm.running_var = statistics
