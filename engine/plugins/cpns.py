"""CPNS (Zhang, Chu and Li, 2026) on a host that adds an extractor per task. See docs/cpns.md."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from cpns.configs.method_settings import CpnsSettings
from cpns.engine.methods.base import Expanding, Group, Losses, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.models.numerics import upcast
from cpns.engine.plugins.base import Plugin
from cpns.kernels import cpns_loss
from cpns.kernels.cpns import reference
from cpns.pipelines.scenario import Task


class Cpns(Plugin):
    host: Expanding
    host_type = Expanding
    Settings = CpnsSettings
    settings: CpnsSettings

    def grow(self, task: Task) -> None:
        super().grow(task)
        width = self.host.newest.width
        if task.index == 0:
            # Never the main head: that costs some ten points of accuracy in later tasks.
            self.first_head = self.host.recipe.new_linear(width, task.num_new)
        else:
            self.projector = self.host.recipe.new_linear(self.host.head.in_features - width, width)

    def first_task_changes(self) -> dict[str, Any]:
        # The first task has no inter-task term.
        names = set(reference.CpnsSettings._fields) - {"lam", "beta", "objective", *self.settings.unused()}
        return {"cpns": {name: getattr(self.settings, name) for name in names}} if self.settings.intra else {}

    def stages(self, task: Task) -> list[Stage]:
        host, *afterwards = self.host.stages(task)
        with_intra = host
        if self.settings.intra:
            with_intra = replace(host, loss=partial(self._losses, task, host, inter=False))
        if task.index == 0:
            extra_head = [Group([self.first_head], host.groups[0].schedule)] if self.settings.intra else []
            return [replace(with_intra, groups=[*host.groups, *extra_head]), *afterwards]

        stages = []
        if self.settings.staged:
            intra = replace(with_intra, name="intra", epochs=self.settings.intra_epochs, conclude=None)
            stages.append(intra if self.settings.intra_replay else replace(intra, data="new"))
        if self.settings.staged and self.settings.inter:
            stages.append(
                Stage(
                    name="projector",
                    epochs=self.settings.projector.epochs,
                    groups=[Group([self.projector], self.settings.projector)],
                    loss=self._alignment_losses,
                    views=host.views,
                    frozen=host.frozen,
                    teachers=[self.host.newest],
                )
            )
        joint = with_intra
        if self.settings.inter:
            tracking = replace(self.settings.projector, lr=self.settings.projector_joint_lr, decay="constant")
            joint = replace(
                host,
                groups=[*host.groups, Group([self.projector], tracking)],
                loss=partial(self._losses, task, host, inter=True),
            )
        return [
            *stages,
            replace(joint, name="joint", epochs=self.settings.joint_epochs or host.epochs),
            *afterwards,
        ]

    def _alignment_losses(self, batch: Batch) -> Losses:
        error = upcast(batch.teachers[0]) - self.projector(torch.cat(batch.frozen, dim=1))
        return Losses({"projection": batch.mean(error.square().sum(1))})

    def _losses(self, task: Task, host: Stage, batch: Batch, *, inter: bool) -> Losses:
        losses = host.loss(batch)
        assert losses.features is not None
        head: nn.Linear
        head, first_new = self.host.new_feature_head(task) if task.index else (self.first_head, 0)
        inter_inputs: dict[str, Any] = {}
        if inter:
            inter_inputs = {
                "logits": losses.logits,
                "new_weight": self.host.head.weight[:, -self.host.newest.width :],
                # A host that trains a shared trunk must not ease the projection by changing the old features.
                "projected": self.projector(torch.cat(batch.frozen, dim=1).detach()),
                "num_old": task.num_old,
                "labels": batch.labels,
            }
        terms = cpns_loss(
            losses.features,
            head.weight,
            head.bias,
            torch.where(batch.is_new, batch.labels - task.num_old + first_new, -1),
            new_count=batch.new_count,
            row_count=batch.row_count,
            backend=batch.kernels,
            **inter_inputs,
            **{name: getattr(self.settings, name) for name in reference.CpnsSettings._fields},
        )._asdict()
        losses.terms["cpns"] = terms.pop("loss")
        losses.diagnostics |= {
            f"cpns_{name}": value for name, value in terms.items() if inter or name.startswith("intra")
        }
        return losses
