"""CafeBoost (Qiu et al., 2023). We had only its appendix, and reconstructed the module and stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cpns.configs.method_settings import CafeBoostSettings
from cpns.engine.methods.base import Group, Losses, Method, Stage, TaskData
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.lucir import less_forget
from cpns.engine.methods.single import SingleBackbone
from cpns.engine.plugins.base import Plugin
from cpns.pipelines.scenario import Task

_TERMS_THAT_READ_LABELS = ("classification", "ranking")


class Debias(nn.Module):
    """Computes h = f + W_f·f + W_d·Σ_j π_j d_j, for π the attention over task vectors d_j times a prior."""

    dictionary: Tensor
    prior: Tensor

    def __init__(self, width: int, attention: bool) -> None:
        super().__init__()
        self.attention = nn.ModuleList(nn.Linear(width, width) for _ in ("query", "key") if attention)
        self.mixing = nn.ModuleList(nn.Linear(width, width) for _ in ("feature", "context"))
        for name, parameter in self.named_parameters():
            if name.startswith("mixing") or name.endswith("bias"):
                nn.init.zeros_(parameter)  # so h = f until the module has trained
        self.register_buffer("dictionary", torch.empty(0, width))
        self.register_buffer("prior", torch.empty(0))  # in proportion only: the softmax normalises it

    def add_task(self, weight: float) -> None:
        self.dictionary = nn.functional.pad(self.dictionary, (0, 0, 0, 1))
        self.prior = nn.functional.pad(self.prior, (0, 1), value=weight)

    @contextmanager
    def given_newest_task(self) -> Iterator[None]:
        """Put the whole prior on the newest task, so that h gives P(y | x, t) in place of P(y | do(x))."""
        prior = self.prior
        self.prior = nn.functional.pad(prior[-1:], (len(prior) - 1, 0))
        try:
            yield
        finally:
            self.prior = prior

    def task_shares(self, features: Tensor) -> Tensor:
        scores = self.prior.log()[None]
        if self.attention:
            query, key = self.attention
            scores = scores + query(features) @ key(self.dictionary).T * features.shape[1] ** -0.5
        return scores.softmax(1)

    def forward(self, features: Tensor) -> Tensor:
        from_features, from_context = self.mixing
        return features + from_features(features) + from_context(self.task_shares(features) @ self.dictionary)


class CafeBoost(Plugin):
    host: SingleBackbone
    host_type = SingleBackbone
    Settings = CafeBoostSettings
    settings: CafeBoostSettings

    def __init__(self, host: Method, **settings: Any) -> None:
        super().__init__(host, **settings)
        if self.settings.module:
            self.host.neck = Debias(self.host.extractor.width, self.settings.attention)

    def grow(self, task: Task) -> None:
        super().grow(task)
        if isinstance(self.host.neck, Debias):
            self.host.neck.add_task(1 if self.settings.uniform_prior else task.num_new)

    def first_task_changes(self) -> dict[str, Any]:
        return (
            {"debias": (self.settings.attention, self.settings.uniform_prior)} if self.settings.module else {}
        )

    def stages(self, task: Task) -> list[Stage]:
        (stage,), host, neck = self.host.stages(task), self.host, self.host.neck
        schedule = host.recipe.schedule(task)
        on_top = Group([neck, host.trained_head()], schedule)
        slower = Group([host.extractor], replace(schedule, lr=schedule.lr * self.settings.backbone_lr_ratio))
        joint = replace(
            stage,
            groups=[on_top, slower],
            loss=lambda batch: self._losses(task, batch, batch.features(host.extractor)),
        )
        if not isinstance(neck, Debias):
            return [joint if task.index else stage]
        debias = replace(
            stage,
            name="debias",
            groups=[on_top],
            loss=lambda batch: self._losses(task, batch, batch.teachers[-1]),
            teachers=[*stage.teachers, host.extractor],
            prepare=partial(self._prepare, task, neck),
        )
        if task.index == 0:
            # With one task the attention has no gradient, and weight decay would shrink it to a saddle at 0.
            return [stage, replace(debias, groups=[Group([neck.mixing, host.trained_head()], schedule)])]
        if self.settings.debias_every_task:
            return [debias, replace(joint, prepare=lambda data: None)]
        return [replace(joint, prepare=debias.prepare)]

    def _prepare(self, task: Task, neck: Debias, data: TaskData) -> None:
        neck.dictionary[-1] = data.new_features(self.host.extractor).mean(0)
        self.host.prepare(task, data)

    def _losses(self, task: Task, batch: Batch, features: Tensor) -> Losses:
        losses, neck = self.host.losses(task, batch, features), self.host.neck
        if task.index and self.settings.condition_on_task and isinstance(neck, Debias):
            # A task's labels are biased towards its own classes. Its vector absorbs that bias, which
            # the average over all tasks then drops. The terms that compare with the teacher use that average.
            with neck.given_newest_task():
                terms = self.host.losses(task, batch, features).terms
            losses.terms |= {name: terms[name] for name in _TERMS_THAT_READ_LABELS if name in terms}
        if self.settings.less_forget_on_backbone and "less_forget" in losses.terms:
            losses.terms["less_forget"] = less_forget(batch, features, batch.teachers[0])
        return losses
