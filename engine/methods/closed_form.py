"""Heads in closed form on a frozen backbone: class means, ridge regression, and RanPAC's head."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cpns.configs.fields import POSITIVE, at_most, setting
from cpns.engine.methods.base import Labelled, Method, Recipe, Stage
from cpns.engine.models.heads import Classifier
from cpns.engine.models.numerics import l2_normalize
from cpns.engine.models.ridge import Ridge, Sums
from cpns.engine.models.solved_head import Resizable, SolvedHead
from cpns.pipelines.scenario import Task

_GROWTH_FOR_A_NEW_LAM = 1.25  # the best moves slowly, and a search takes several solutions


class ClosedForm(Method, Resizable):
    keeps_exemplars, keeps_features = False, True

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.extractor = recipe.new_extractor(own_pooling=True)
        self.head = SolvedHead(self.extractor.width, getattr(self.settings, "columns", 0))

    def grow(self, task: Task) -> None:
        pass

    def stages(self, task: Task) -> list[Stage]:
        return []

    def fit(self, learnt: Labelled, held_out: Labelled) -> dict[str, float]:
        self.head.remember_means(*learnt)
        weight, chosen = self.solve(learnt)
        self.head.calibrate(weight, *held_out)
        return chosen

    @abstractmethod
    def solve(self, learnt: Labelled) -> tuple[Tensor, dict[str, float]]:
        """The head's weight [classes, columns], and the values that it chose on the way."""

    def classifier(self) -> Classifier:
        return Classifier([self.extractor], self.head)


class ClassMeans(ClosedForm):
    """The class whose mean direction is nearest."""

    name = "ncm"

    def solve(self, learnt: Labelled) -> tuple[Tensor, dict[str, float]]:
        return l2_normalize(self.head.means), {}


class RidgeRegression(ClosedForm):
    name = "ridge"
    lam: Tensor
    lam_chosen_on: Tensor  # so many images

    @dataclass
    class Settings(ClosedForm.Settings):
        lam: float | None = setting(None, POSITIVE)  # null: chosen on the training images

    settings: Settings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.register_buffer("lam", torch.zeros((), dtype=torch.float64))
        self.register_buffer("lam_chosen_on", torch.zeros((), dtype=torch.int64))
        for name in Sums._fields:
            self.register_buffer(name, torch.empty(0))

    def solve(self, learnt: Labelled) -> tuple[Tensor, dict[str, float]]:
        earlier = Sums(*map(self.get_buffer, Sums._fields))
        ridge = Ridge(*learnt, self.head.lift, earlier if len(earlier.counts) else None)
        for name in Sums._fields:
            setattr(self, name, getattr(ridge.sums, name, self.lam.new_empty(0)))
        if self.settings.lam:
            self.lam.fill_(self.settings.lam)
            self.lam_chosen_on.zero_()
        elif len(learnt.labels) >= _GROWTH_FOR_A_NEW_LAM * self.lam_chosen_on:
            self.lam.fill_(ridge.best_lam())
            self.lam_chosen_on.fill_(len(learnt.labels))
        # The fewer a class's images, the lower a new one scores. Classes of one size are left as they rank.
        counts = torch.bincount(learnt.labels).double()
        return (ridge.weights(float(self.lam)) * (counts + 1) / counts).T, {"lam": float(self.lam)}


class RanPac(RidgeRegression):
    """The head of RanPAC (McDonnell et al., 2023), without its adapters: ridge on ReLU(fR), R random."""

    name = "ranpac"

    @dataclass
    class Settings(RidgeRegression.Settings):
        columns: int = setting(6000, POSITIVE, at_most(30_000))
