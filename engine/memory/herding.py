"""Herding, and the prototypes of the nearest-mean rule."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cpns.engine.models.numerics import l2_normalize

# Bounds the float64 features and Gram matrices of the classes that are herded together, to about 1 GB.
_NUMBERS_AT_ONCE = 2**27


def herd(features: Tensor, members: list[NDArray[np.int64]], count: int) -> list[NDArray[np.int64]]:
    """For each class, given by its rows of `features`: the first `count` picks in order, or all its rows."""
    largest = max(map(len, members))
    classes_at_once = max(1, _NUMBERS_AT_ONCE // (largest * (largest + features.shape[1])))
    chosen = []
    for start in range(0, len(members), classes_at_once):
        group = members[start : start + classes_at_once]
        picks = _herd_together([features[torch.from_numpy(rows)] for rows in group], min(count, largest))
        chosen += [rows[order[: len(rows)]] for rows, order in zip(group, picks, strict=True)]
    return chosen


def _herd_together(classes: list[Tensor], count: int) -> NDArray[np.int64]:
    """Pick k minimises ‖μ − (u + s)/k‖, with s the sum of the earlier picks.

    Multiplied by k and squared, and without what does not depend on u, that is ‖u‖² − 2k·u·μ + 2·u·s. All
    three are read off the Gram matrix, so a pick costs n operations a class and not n·d. In float64 the
    cancellation between the last two is harmless.
    """
    u = l2_normalize(pad_sequence(classes, batch_first=True).double())  # [classes, n, d]; padding stays 0
    sizes = torch.tensor([len(rows) for rows in classes], device=u.device)[:, None]
    gram = u @ u.transpose(1, 2)
    towards_mean = gram.sum(2) / sizes
    is_padding = torch.arange(u.shape[1], device=u.device) >= sizes
    score = gram.diagonal(dim1=1, dim2=2).masked_fill(is_padding, torch.inf)
    every_class = torch.arange(len(classes), device=u.device)
    picks = torch.empty(len(classes), count, dtype=torch.int64, device=u.device)
    for k in range(count):
        score -= 2 * towards_mean
        picks[:, k] = pick = score.argmin(1)  # the first of equals
        score += 2 * gram[every_class, pick]
        score.scatter_(1, pick[:, None], torch.inf)
    return picks.cpu().numpy()


def prototypes(features: Tensor, counts: list[int]) -> Tensor:
    """Unit class means [K, d] of features that stand class after class."""
    return l2_normalize(torch.stack([rows.mean(0) for rows in l2_normalize(features).split(counts)]))
