"""Heads in closed form on a frozen backbone: class means, ridge regression, and RanPAC's head."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.method_settings import ClosedFormSettings, RanPacSettings, RidgeSettings, SimpleCilSettings
from cpns.engine.closed_form.calibration import class_means
from cpns.engine.closed_form.head import Resizable, SolvedHead
from cpns.engine.closed_form.leave_out import cosines_without_group, counts_without_group, judges
from cpns.engine.closed_form.ridge import Ridge, Sums, rank_lams_on_holdout
from cpns.engine.methods.base import Fitted, Labelled, Method, Recipe, Stage
from cpns.engine.models.heads import Classifier
from cpns.engine.models.numerics import l2_normalize
from cpns.pipelines.scenario import Task

_GROWTH_FOR_A_NEW_LAM = 1.25  # the best moves slowly, and a search takes several solutions


class Solution(NamedTuple):
    weight: Tensor  # [classes, columns]
    chosen: dict[str, float]  # on the way, such as λ
    left_out: Tensor | None  # [n, classes]: each image's scores from the head solved without its group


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

    def can_cross_validate(self) -> bool:
        # A subclass with stages of its own trains the features on the very images that would be left out.
        return type(self).stages is ClosedForm.stages

    def fit(self, learnt: Labelled, held_out: Labelled | None) -> Fitted:
        head, (features, labels, groups) = self.head, learnt
        weight, chosen, left_out = self.solve(learnt, cross_validate=held_out is None)
        head.weight = weight.float().contiguous()
        head.remember_means(features, labels)
        if held_out is not None:
            head.calibrate(*head.scores_and_cosines(held_out.features), held_out.labels)
            return Fitted(chosen, None)
        assert left_out is not None
        rows, cosines = judges(labels, groups), cosines_without_group(l2_normalize(features), labels, groups)
        head.calibrate(left_out[rows], cosines[rows], labels[rows])
        return Fitted(chosen, head.inverse_temperature * left_out)

    @abstractmethod
    def solve(self, learnt: Labelled, cross_validate: bool) -> Solution:
        """Solve for the head's weight. `self.head` is still that of the previous solution."""

    def classifier(self) -> Classifier:
        return Classifier([self.extractor], self.head)


class ClassMeans(ClosedForm):
    """Predicts the class whose mean feature has the largest cosine with an image's."""

    def solve(self, learnt: Labelled, cross_validate: bool) -> Solution:
        features, labels, groups = learnt
        features = l2_normalize(features) if self.settings.normalize else features
        left_out = cosines_without_group(features, labels, groups) if cross_validate else None
        return Solution(l2_normalize(class_means(features, labels)), {}, left_out)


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

    def solve(self, learnt: Labelled, cross_validate: bool) -> Solution:
        (features, labels, groups), balanced = learnt, self.settings.balanced
        ridge = Ridge(features, labels, self.head.project, self._sums_that_hold(learnt), balanced)
        for name in Sums._fields:
            setattr(self, name, getattr(ridge.sums, name, self.lam.new_empty(0)))
        for lam in self._candidate_lams(ridge, learnt):
            if (weights := ridge.weights(lam)) is not None:
                break
        else:
            raise UserError(f"λ = {lam:g} is too small for these images in float64. Raise method.lam.")
        self.lam.fill_(lam)
        left_out = ridge.left_out_scores(lam, groups) if cross_validate else None
        if balanced:  # the fewer a class's images, the lower a new one scores
            counts = torch.bincount(labels).double()
            weights = weights * (counts + 1) / counts
            if left_out is not None:
                left_out *= 1 + 1 / counts_without_group(labels, groups).clamp_(min=1)
        return Solution(weights.T, {"lam": lam}, left_out)

    def _sums_that_hold(self, learnt: Labelled) -> Sums | None:
        """Return the stored sums, unless the old classes' means show that their images have changed."""
        means = class_means(l2_normalize(learnt.features), learnt.labels).float()
        if len(self.get_buffer("counts")) and torch.equal(self.head.means, means[: len(self.head.means)]):
            return Sums(*map(self.get_buffer, Sums._fields))
        return None

    def _candidate_lams(self, ridge: Ridge, learnt: Labelled) -> list[float]:
        """Return the values of λ to try, best first."""
        features, labels, groups = learnt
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
        return [ridge.best_lam(groups)]


class RanPac(RidgeRegression):
    """The head of RanPAC (McDonnell et al., 2023), without its adapters: ridge on ReLU(fR), R random."""

    Settings = RanPacSettings
