"""Ridge regression from features to classes, in float64.

n images, M columns, C classes. With h_i an image's columns, y_i its one-hot label and w_i its weight, W
minimises Σ w_i ‖h_i W − y_i‖² + λ‖W‖². In a balanced regression w_i = 1 / (its class's size), and otherwise
w_i = 1. Let A and B hold the rows √w_i h_i and √w_i y_i. Then

    W = (AᵀA + λI)⁻¹ AᵀB  =  Aᵀ (AAᵀ + λI)⁻¹ B.

The primal form, on the left, solves M equations, and its sums AᵀA and AᵀB gain a term for each new class. The
dual solves n, and serves while n ≤ M.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cpns.engine.closed_form.leave_out import (
    batches,
    is_mixed,
    judges,
    residuals_without_group,
    reweighted_residuals,
)

_ROWS_AT_ONCE, _PANEL = 1024, 256
_ROWS_LEFT_OUT = 2000  # about so many judge a λ, in equal numbers from each class
# Reweighting a class costs the cube of its size, and a photo is under 0.2 % of a larger one.
_LARGEST_REWEIGHTED = 500
_LAMS = [float(f"{digit}e{exponent}") for exponent in range(-8, 8) for digit in (1, 3)]
_RANPAC_LAMS = [float(f"1e{exponent}") for exponent in range(-8, 9)]


class Sums(NamedTuple):
    """The primal form's sums over the first classes, which had `counts` images."""

    counts: Tensor  # [classes]
    gram: Tensor  # AᵀA, as the flat `_panels` of its upper triangle
    means: Tensor  # BᵀA, [classes, M]: each class's mean h, or their sum if not balanced


class Ridge:
    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        project: Callable[[Tensor], Tensor],
        earlier: Sums | None = None,
        balanced: bool = True,
    ) -> None:
        """Build the equations for sorted `labels`, from `project`ed features. `earlier` is overwritten."""
        self._features, self._labels, self._project = features, labels, project
        self._counts, self._balanced = torch.bincount(labels), balanced
        self._factored: tuple[float, Tensor | None] | None = None  # the newest λ, and its factor
        sizes = self._counts if balanced else torch.ones_like(self._counts)
        self._roots = sizes.double().rsqrt()[labels, None]
        self.sums: Sums | None = None
        if len(labels) <= (columns := self._rows(slice(1)).shape[1]):
            self._a = self._rows(slice(None))
            self._gram = _zero_gram(self._a, len(labels))
            _add_products(self._gram, self._a.T)
            self._right = self._targets(slice(None))
        else:
            self.sums = self._sums(earlier, columns)
            self._gram, self._right = self.sums.gram, self.sums.means.T

    def weights(self, lam: float) -> Tensor | None:
        """Return W, [M, C], or None if `lam` is too small to solve with in float64."""
        if (factor := self._factor(lam)) is None:
            return None
        solution = _solve(factor, self._right)
        return solution if self.sums else self._a.T @ solution

    def best_lam(self, groups: Tensor) -> float:
        """Walk from a λ that suits unit-length rows, and return where the left-out error stops falling."""
        error, at = cache(lambda at: self.left_out_error(_LAMS[at], groups)), _LAMS.index(1e-3)
        for step in (1, -1):
            while 0 <= at + step < len(_LAMS) and error(at + step) < error(at):
                at += step
        return _LAMS[at]

    def left_out_error(self, lam: float, groups: Tensor) -> float:
        """Return the squared error of left-out groups at fixed class weights, as a mean over the classes."""
        if self._factor(lam) is None:
            return math.inf
        rows = judges(self._labels, groups).nonzero()[:, 0]
        labels, counts = self._labels[rows], torch.bincount(self._labels[rows], minlength=len(self._counts))
        sampled = counts.clamp(max=-(-_ROWS_LEFT_OUT // len(counts)))
        place = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[labels]
        rows = rows[place < sampled[labels]]
        errors = self._roots.new_zeros(len(groups))
        for batch, residuals in self._left_out(lam, groups, torch.isin(groups, groups[rows])):
            errors[batch] = (residuals / self._roots[batch]).square().sum(1)
        return float(
            (errors[rows] / sampled[self._labels[rows]]).sum() / sampled.count_nonzero().clamp(min=1)
        )

    def left_out_scores(self, lam: float, groups: Tensor) -> Tensor:
        """Return each image's scores [n, C] from the regression that has not seen its group.

        The class weights are those without the group too, unless it has several labels or its class has
        over `_LARGEST_REWEIGHTED` images.
        """
        labels = self._labels
        scores = torch.empty(len(labels), len(self._counts), device=labels.device)
        is_small = (self._counts[labels] <= _LARGEST_REWEIGHTED) & self._balanced
        for batch, residuals in self._left_out(lam, groups, ~is_small | is_mixed(labels, groups), is_small):
            scores[batch] = ((self._targets(batch) - residuals) / self._roots[batch]).float()
        return scores

    def _left_out(
        self, lam: float, groups: Tensor, fixed: Tensor, reweighted: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows and their left-out residuals: of the classes `reweighted`, then the groups `fixed`."""
        factor = self._factor(lam)
        assert factor is not None
        solution = _solve(factor, self._right)
        if self.sums:
            block_of = partial(self._primal_block, factor, solution)
        else:  # R = λK⁻¹ and r = λα, for K = AAᵀ + λI and Kα = B
            block_of = partial(_dual_block, torch.cholesky_inverse(factor).mul_(lam), lam * solution)
        for rows in batches(reweighted.nonzero()[:, 0], self._labels) if reweighted is not None else ():
            yield rows, reweighted_residuals(*block_of(rows), self._labels[rows], groups[rows])
        is_huge = torch.bincount(groups)[groups] > max(len(factor), _LARGEST_REWEIGHTED)
        for rows in batches((fixed & ~is_huge).nonzero()[:, 0], groups):
            yield rows, residuals_without_group(*block_of(rows), groups[rows])
        for group in groups[fixed & is_huge].unique():
            yield from self._refitted_without((groups == group).nonzero()[:, 0], lam)

    def _primal_block(self, factor: Tensor, weights: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return these rows' block of R, and their residuals."""
        a = self._rows(rows)
        whitened = torch.linalg.solve_triangular(factor, a.T, upper=False)
        block = -whitened.T @ whitened
        block.diagonal().add_(1)
        return block, self._targets(rows) - a @ weights

    def _refitted_without(self, group: Tensor, lam: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Take a group out of the primal's sums, which is cheaper than its block once it has over M rows."""
        gram, right = self._gram.clone(), self._right.clone()
        for rows in group.split(_ROWS_AT_ONCE):
            _add_products(gram, a := self._rows(rows), sign=-1)
            right -= a.T @ self._targets(rows)
        weights = _solve(_cholesky(gram, len(right), lam)[0], right)
        for rows in group.split(_ROWS_AT_ONCE):
            yield rows, self._targets(rows) - self._rows(rows) @ weights

    def _rows(self, rows: slice | Tensor) -> Tensor:
        return self._project(self._features[rows].double()) * self._roots[rows]

    def _targets(self, rows: slice | Tensor) -> Tensor:
        return F.one_hot(self._labels[rows], len(self._counts)) * self._roots[rows]

    def _sums(self, earlier: Sums | None, columns: int) -> Sums:
        """Add the new classes to the `earlier` sums. Start anew if an old class has gone or has grown."""
        means = self._roots.new_zeros(len(self._counts), columns)
        if earlier and torch.equal(earlier.counts, self._counts[: len(earlier.counts)]):
            gram, done = earlier.gram, int(earlier.counts.sum())
            means[: len(earlier.counts)] = earlier.means
        else:
            gram, done = _zero_gram(means, columns), 0
        for start in range(done, len(self._labels), _ROWS_AT_ONCE):
            a = self._rows(rows := slice(start, start + _ROWS_AT_ONCE))
            _add_products(gram, a)
            means.index_add_(0, self._labels[rows], a * self._roots[rows])
        return Sums(self._counts, gram, means)

    def _factor(self, lam: float) -> Tensor | None:
        if not self._factored or self._factored[0] != lam:
            self._factored = None  # which frees its memory first
            factor, failed = _cholesky(self._gram, len(self._right), lam)
            self._factored = lam, None if failed else factor
        return self._factored[1]


def _dual_block(whole: Tensor, residuals: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return whole[rows[:, None], rows], residuals[rows]


def _cholesky(gram: Tensor, side: int, lam: float) -> tuple[Tensor, bool]:
    """Return the lower factor of `gram` + λI, and whether that failed."""
    shifted = gram.new_zeros(side, side)
    for start, panel in _panels(gram, side):
        shifted[start : start + _PANEL, start:] = panel
    shifted.diagonal().add_(lam)
    # The transpose is the lower triangle in LAPACK's order, so it is factored where it lies.
    factor, failed = shifted.T, shifted.new_zeros((), dtype=torch.int32)
    torch.linalg.cholesky_ex(factor, out=(factor, failed))
    return factor, bool(failed)


def _solve(factor: Tensor, right: Tensor) -> Tensor:
    """Solve with the factor. `torch.cholesky_solve` would copy it, which takes longer than solving."""
    halfway = torch.linalg.solve_triangular(factor, right, upper=False)
    return torch.linalg.solve_triangular(factor.T, halfway, upper=True)


def rank_lams_on_holdout(
    features: Tensor, labels: Tensor, project: Callable[[Tensor], Tensor], balanced: bool
) -> list[float]:
    """Order RanPAC's 17 values of λ, best first, by the squared error on a fifth of the images.

    The regression sees the other four fifths. The images of a class lie in the order of their digests,
    so every fifth one is a random sample.
    """
    held = torch.arange(len(labels), device=labels.device) % 5 == 1
    ridge = Ridge(features[~held], labels[~held], project, balanced=balanced)
    rows, targets = project(features[held].double()), F.one_hot(labels)[held]

    def error(lam: float) -> float:
        if (weights := ridge.weights(lam)) is None:
            return math.inf
        # A last class whose only image is held out has no column, and the same error at every λ.
        return float((rows @ weights - targets[:, : weights.shape[1]]).square().sum())

    return sorted(_RANPAC_LAMS, key=error)


def _shapes(side: int) -> dict[int, tuple[int, int]]:
    return {start: (min(_PANEL, side - start), side - start) for start in range(0, side, _PANEL)}


def _zero_gram(like: Tensor, side: int) -> Tensor:
    return like.new_zeros(sum(map(math.prod, _shapes(side).values())))


def _panels(gram: Tensor, side: int) -> Iterator[tuple[int, Tensor]]:
    """Yield views of a few rows each, from the diagonal on, which is all that Cholesky reads."""
    shapes = _shapes(side)
    for start, part in zip(shapes, gram.split(list(map(math.prod, shapes.values()))), strict=True):
        yield start, part.view(shapes[start])


def _add_products(gram: Tensor, a: Tensor, sign: int = 1) -> None:
    """Add ±aᵀa to `gram`."""
    for start, panel in _panels(gram, a.shape[1]):
        panel.addmm_(a[:, start : start + _PANEL].T, a[:, start:], alpha=sign)
