"""Herding, and the prototypes of the nearest-mean rule."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cpns.engine.models.numerics import l2_normalize

# Bounds the float64 features of the classes that are herded together, to about 250 MB.
_NUMBERS_AT_ONCE = 2**25


def herd(features: Tensor, members: list[NDArray[np.int64]], count: int) -> list[NDArray[np.int64]]:
    """Pick up to `count` exemplars of each class, best first, from its `members`: rows of `features`."""
    # Classes of like size go together, since each is padded to the largest of its group.
    waiting, chosen = sorted(range(len(members)), key=lambda label: -len(members[label])), list(members)
    while waiting:
        largest = len(members[waiting[0]])
        at_once = max(1, _NUMBERS_AT_ONCE // (largest * features.shape[1]))
        group = [label for label in waiting[:at_once] if 2 * len(members[label]) >= largest]
        classes = [features[torch.from_numpy(members[label])] for label in group]
        for label, order in zip(group, _herd_together(classes, min(count, largest)), strict=True):
            chosen[label] = members[label][order[: len(members[label])]]
        del waiting[: len(group)]
    return chosen


def _herd_together(classes: list[Tensor], count: int) -> NDArray[np.int64]:
    """Pick k minimises ‖μ − (u + s)/k‖, with s the sum of the earlier picks.

    Multiplied by k and squared, and without what does not depend on u, that is ‖u‖² − 2·u·(kμ − s). So a pick
    costs n·d operations, and nothing is larger than the features.
    """
    u = l2_normalize(pad_sequence(classes, batch_first=True).double())  # [classes, n, d]; padding stays 0
    sizes = torch.tensor([len(rows) for rows in classes], device=u.device)[:, None]
    mean, wanted = u.sum(1) / sizes, torch.zeros_like(u[:, 0])
    is_padding = torch.arange(u.shape[1], device=u.device) >= sizes
    lengths = torch.linalg.vector_norm(u, dim=2).square().masked_fill(is_padding, torch.inf)
    every_class = torch.arange(len(classes), device=u.device)
    picks = torch.empty(len(classes), count, dtype=torch.int64, device=u.device)
    for k in range(count):
        wanted += mean
        picks[:, k] = pick = (lengths - 2 * (u @ wanted[..., None])[..., 0]).argmin(1)  # the first of equals
        wanted -= u[every_class, pick]
        lengths.scatter_(1, pick[:, None], torch.inf)
    return picks.cpu().numpy()


def prototypes(features: Tensor, counts: list[int]) -> Tensor:
    """Return the unit class means [K, d] of features sorted by class. A class with none gets zeros."""
    means = [rows.mean(0) if len(rows) else rows.sum(0) for rows in l2_normalize(features).split(counts)]
    return l2_normalize(torch.stack(means))
