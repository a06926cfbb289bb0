"""Plug-ins that each break one rule of docs/extending.md."""

from dataclasses import replace

import torch
from torch import nn

from cpns.engine.methods.base import Group
from cpns.engine.plugins.base import ExtraTerms


class OwnMean(ExtraTerms):
    def amend(self, task, batch, losses):
        losses.terms["size"] = losses.features.square().mean()


class OwnRows(ExtraTerms):
    def amend(self, task, batch, losses):
        losses.terms["likeness"] = batch.mean((losses.features @ losses.features.T).mean(1))


class Selects(ExtraTerms):
    def amend(self, task, batch, losses):
        losses.terms["new"] = batch.mean(losses.features[batch.is_new].sum() * (batch.labels * 0))


class Reads(ExtraTerms):
    def amend(self, task, batch, losses):
        batch.labels.tolist()


class Declares(Reads):
    capturable = False


class Counts(ExtraTerms):
    steps = 0

    def amend(self, task, batch, losses):
        self.steps += self.host.head.training
        losses.weights["classification"] = 1 / (1 + self.steps)


class Idle(ExtraTerms):
    def grow(self, task):
        super().grow(task)
        self.spare = nn.Linear(2, 2)

    def stages(self, task):
        (stage,) = super().stages(task)
        return [replace(stage, groups=[*stage.groups, Group([self.spare], stage.groups[0].schedule)])]

    def amend(self, task, batch, losses):
        pass


class KeepsBatches(ExtraTerms):
    def __init__(self, host):
        super().__init__(host)
        self.register_buffer("brightness", torch.zeros(()))

    def amend(self, task, batch, losses):
        pass

    def stages(self, task):
        def conclude(data):
            data.batch_means(lambda images, labels: [self.brightness.add_(images.mean())])

        return [replace(stage, conclude=conclude) for stage in super().stages(task)]


class ChoosesAndWrites(KeepsBatches):
    stages = ExtraTerms.stages

    def choose_exemplars(self, label, features, count):
        self.brightness += 1


class ReplaysNothing(ExtraTerms):
    def amend(self, task, batch, losses):
        pass

    def stages(self, task):
        (stage,) = super().stages(task)
        return [stage, replace(stage, name="again", data="exemplars")]


class BanksATrainedTrunk(ReplaysNothing):
    def __init__(self, host):
        super().__init__(host)
        self.accepts_bank = True
