"""Cross-validation without refitting: what a head would answer for a group of images that it had not learnt.

For a ridge regression, let R = I − A (AᵀA + λI)⁻¹ Aᵀ, so that its residuals are r = R B. Without the rows G,
the residuals of those rows would be (R_GG)⁻¹ r_G.

In a balanced regression, the other images of their class c would also weigh 1 / (1 − ε) times as much, where
ε is G's share of the class. In the dual that lowers λ to (1 − ε) λ on the rows of c. By Woodbury's identity,
it multiplies both R_cc and r_c by (I − ε R_cc)⁻¹.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from cpns.engine.closed_form.calibration import class_means
from cpns.engine.models.numerics import l2_normalize
from cpns.pipelines.scenario import MOST_CLASSES

_ROWS_IN_A_BATCH = 384


def representatives(labels: Tensor, groups: Tensor) -> Tensor:
    """Mark the first image of each group in each class, so that near copies count once."""
    cells, cell = (groups * MOST_CLASSES + labels).unique(return_inverse=True)
    rows = torch.arange(len(labels), device=labels.device)
    return torch.zeros_like(cells).scatter_reduce_(0, cell, rows, "amin", include_self=False)[cell] == rows


def judges(labels: Tensor, groups: Tensor) -> Tensor:
    """Mark the images that a cross-validation counts. A class of one group is unknown without it."""
    first = representatives(labels, groups)
    return first & (torch.bincount(labels[first])[labels] > 1)


def is_mixed(labels: Tensor, groups: Tensor) -> Tensor:
    """Mark the images whose group has more than one label."""
    return torch.bincount(groups[representatives(labels, groups)])[groups] > 1


def batches(rows: Tensor, keys: Tensor) -> Iterator[Tensor]:
    """Yield the rows a few hundred at a time, and keep those with the same key together."""
    rows, batch = rows[keys[rows].argsort(stable=True)], 0
    for size in keys[rows].unique_consecutive(return_counts=True)[1].tolist():
        if batch and batch + size > _ROWS_IN_A_BATCH:
            yield rows[:batch]
            rows, batch = rows[batch:], 0
        batch += size
    if batch:
        yield rows


def residuals_without_group(block: Tensor, residuals: Tensor, groups: Tensor) -> Tensor:
    """Return (R_GG)⁻¹ r_G for each group G, from the `block` of R and the `residuals` of whole groups."""
    return torch.linalg.solve_ex(block * (groups[:, None] == groups), residuals).result


def reweighted_residuals(block: Tensor, residuals: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """Return the same for whole classes, each with the weight that it has without the group."""
    found, counts = torch.empty_like(residuals), torch.bincount(labels).double()[labels]
    sizes, block = torch.bincount(groups)[groups], block * (labels[:, None] == labels)
    for size in sizes.unique().tolist():
        # A class that goes whole has no weight left to change.
        classes = torch.isin(labels, labels[sizes == size])
        share = torch.where(size < counts[classes], size / counts[classes], 0)
        own, rows = block[classes][:, classes], sizes[classes] == size
        factor = torch.diag(torch.ones_like(share)) - share[:, None] * own
        changed = torch.linalg.solve_ex(factor, torch.cat([own[:, rows], residuals[classes]], 1)).result[rows]
        parts = changed.split([len(changed), residuals.shape[1]], dim=1)
        found[sizes == size] = residuals_without_group(parts[0], parts[1], groups[sizes == size])
    return found


def counts_without_group(labels: Tensor, groups: Tensor) -> Tensor:
    """Return how many images each class has outside each image's group, [n, classes]."""
    counts = torch.bincount(labels).float()
    of_group = counts.new_zeros(int(groups.max()) + 1, len(counts))
    return counts - of_group.index_put_((groups, labels), counts.new_ones(()), accumulate=True)[groups]


def cosines_without_group(features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """Return each image's cosines [n, classes] with the means of the other groups, or −1 without any."""
    features = features.double()
    unit, sums = l2_normalize(features), class_means(features, labels) * torch.bincount(labels)[:, None]
    cosines = unit.float() @ l2_normalize(sums).float().T
    cells, cell = (groups * MOST_CLASSES + labels).unique(return_inverse=True)
    rests = l2_normalize(sums[cells % MOST_CLASSES].index_add_(0, cell, features, alpha=-1))
    cosines.scatter_(1, labels[:, None], (unit * rests[cell]).sum(1, keepdim=True).float())
    for rows in batches(is_mixed(labels, groups).nonzero()[:, 0], groups):
        their_cells = cell[rows].unique()
        row, at = (groups[rows, None] == cells[their_cells] // MOST_CLASSES).nonzero().T
        row, at = rows[row], their_cells[at]
        cosines[row, cells[at] % MOST_CLASSES] = (unit[row] * rests[at]).sum(1).float()
    return cosines.masked_fill_(counts_without_group(labels, groups) == 0, -1)
