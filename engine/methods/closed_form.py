"""Heads in closed form on a frozen backbone: class means, ridge regression, and RanPAC's head."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.methods import ClosedFormSettings, RanPacSettings, RidgeSettings, SimpleCilSettings
from cpns.engine.closed_form.calibration import class_means
from cpns.engine.closed_form.head import Resizable, SolvedHead
from cpns.engine.closed_form.ridge import Ridge, Sums, rank_lams_on_holdout
from cpns.engine.methods.base import Labelled, Method, Recipe, Stage
from cpns.engine.models.heads import Classifier
from cpns.engine.models.numerics import l2_normalize
from cpns.pipelines.scenario import Task

_GROWTH_FOR_A_NEW_LAM = 1.25  # the best moves slowly, and a search takes several solutions


class ClosedForm(Method, Resizable):
    keeps_exemplars, keeps_features = False, True
    Settings = ClosedFormSettings
    settings: ClosedFormSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.extractor = recipe.new_extractor(native_pooling=True)
        self.head = self.new_head(self.extractor.width)

    def new_head(self, width: int) -> SolvedHead:
        return SolvedHead(width)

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
    """Predicts the class whose mean feature has the largest cosine with an image's."""

    def solve(self, learnt: Labelled) -> tuple[Tensor, dict[str, float]]:
        means = self.head.means if self.settings.normalize else class_means(*learnt)
        return l2_normalize(means), {}


class SimpleCil(ClassMeans):
    """SimpleCIL (Zhou et al., 2023): the cosine with the class means of the features as they are."""

    Settings = SimpleCilSettings


class RidgeRegression(ClosedForm):
    lam: Tensor
    lam_chosen_on: Tensor  # so many images
    Settings = RidgeSettings
    settings: RidgeSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.register_buffer("lam", torch.zeros((), dtype=torch.float64))
        self.register_buffer("lam_chosen_on", torch.zeros((), dtype=torch.int64))
        for name in Sums._fields:
            self.register_buffer(name, torch.empty(0))

    def new_head(self, width: int) -> SolvedHead:
        return SolvedHead(width, getattr(self.settings, "columns", 0), self.settings.normalize)

    def solve(self, learnt: Labelled) -> tuple[Tensor, dict[str, float]]:
        earlier, balanced = Sums(*map(self.get_buffer, Sums._fields)), self.settings.balanced
        ridge = Ridge(*learnt, self.head.project, earlier if len(earlier.counts) else None, balanced)
        for name in Sums._fields:
            setattr(self, name, getattr(ridge.sums, name, self.lam.new_empty(0)))
        for lam in self._candidate_lams(ridge, learnt):
            if (weights := ridge.weights(lam)) is not None:
                break
        else:
            raise UserError(f"λ = {lam:g} is too small for these images in float64. Raise method.lam.")
        self.lam.fill_(lam)
        if balanced:  # the fewer a class's images, the lower a new one scores
            counts = torch.bincount(learnt.labels).double()
            weights = weights * (counts + 1) / counts
        return weights.T, {"lam": lam}

    def _candidate_lams(self, ridge: Ridge, learnt: Labelled) -> list[float]:
        """Return the values of λ to try, best first."""
        features, labels = learnt
        if self.settings.lam:
            self.lam_chosen_on.zero_()
            return [self.settings.lam]
        if self.settings.lam_search == "holdout":
            self.lam_chosen_on.zero_()
            # RanPAC chooses on the new classes alone. `cpns add` and `cpns edit` may bring none.
            if (new := labels >= len(self.head.weight)).sum() >= 5:
                features, labels = features[new], labels[new]
            return rank_lams_on_holdout(features, labels, self.head.project, self.settings.balanced)
        if len(labels) < _GROWTH_FOR_A_NEW_LAM * self.lam_chosen_on:
            return [float(self.lam)]
        self.lam_chosen_on.fill_(len(labels))
        return [ridge.best_lam()]


class RanPac(RidgeRegression):
    """The head of RanPAC (McDonnell et al., 2023), without its adapters: ridge on ReLU(fR), R random."""

    Settings = RanPacSettings
