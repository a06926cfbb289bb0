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
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_ROWS_AT_ONCE, _PANEL = 1024, 256
_ROWS_LEFT_OUT = 2000  # about so many judge a λ, in equal numbers from each class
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
        self._counts = torch.bincount(labels)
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
        solution = self._solve(factor)
        return solution if self.sums else self._a.T @ solution

    def best_lam(self) -> float:
        """Walk from a λ that suits unit-length rows, and return where the left-out error stops falling."""
        error, at = cache(lambda at: self.left_out_error(_LAMS[at])), _LAMS.index(1e-3)
        for step in (1, -1):
            while 0 <= at + step < len(_LAMS) and error(at + step) < error(at):
                at += step
        return _LAMS[at]

    def left_out_error(self, lam: float) -> float:
        """Return the leave-one-out squared error, as a mean over the classes.

        It takes no second solution. The residual without image i is its residual with it, over 1 − its
        leverage a_i (AᵀA + λI)⁻¹ a_iᵀ. In the dual that quotient is α_i / K⁻¹_ii, for K = AAᵀ + λI, Kα = B.
        A class's only image says nothing of λ, since no solution without it knows its class.
        """
        if (factor := self._factor(lam)) is None:
            return float("inf")
        counts, labels = self._counts, self._labels
        judges = counts.clamp(max=-(-_ROWS_LEFT_OUT // len(counts))) * (counts > 1)
        place = torch.arange(len(labels), device=labels.device) - (counts.cumsum(0) - counts)[labels]
        rows = (place < judges[labels]).nonzero()[:, 0]
        solution = self._solve(factor)
        probes = self._rows(rows) if self.sums else F.one_hot(rows, len(labels)).double()
        forms = torch.linalg.solve_triangular(factor, probes.T, upper=False).square_().sum(0)[:, None]
        residuals = (
            (self._targets(rows) - probes @ solution) / (1 - forms) if self.sums else solution[rows] / forms
        )
        errors = (residuals / self._roots[rows]).square().sum(1)
        return float((errors / judges[labels[rows]]).sum() / judges.count_nonzero().clamp(min=1))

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
        shifted = self._gram.new_zeros(side := len(self._right), side)
        for start, panel in _panels(self._gram, side):
            shifted[start : start + _PANEL, start:] = panel
        shifted.diagonal().add_(lam)
        # The transpose is the lower triangle in LAPACK's order, so it is factored where it lies.
        factor, failed = shifted.T, shifted.new_zeros((), dtype=torch.int32)
        torch.linalg.cholesky_ex(factor, out=(factor, failed))
        return None if failed else factor

    def _solve(self, factor: Tensor) -> Tensor:
        """Solve with the factor. `torch.cholesky_solve` would copy it, which takes longer than solving."""
        halfway = torch.linalg.solve_triangular(factor, self._right, upper=False)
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


def _add_products(gram: Tensor, a: Tensor) -> None:
    """Add aᵀa to `gram`."""
    for start, panel in _panels(gram, a.shape[1]):
        panel.addmm_(a[:, start : start + _PANEL].T, a[:, start:])
