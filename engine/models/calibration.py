"""From a head's scores on held-out images to its temperature, and to its threshold for "none of these"."""

import torch
from torch import Tensor

KEPT_PERCENT = 95


def inverse_temperature(scores: Tensor, labels: Tensor) -> float:
    """The factor t at which softmax(t · scores) has the least cross-entropy, for scores [n, C].

    If every image is right, that would be infinite. So each counts as right (n + 1) times in (n + 2), after
    Platt, and as any other class otherwise. The loss is convex in t, and bisection finds where its slope,
    the mean of E_p[score] − E_target[score], is 0.
    """
    scores, doubt = scores.double(), 1 / (len(labels) + 2)
    own = scores.gather(1, labels[:, None])[:, 0]
    target = ((1 - doubt) * own + doubt * (scores.sum(1) - own) / (scores.shape[1] - 1)).mean()
    unit = 1 / (float((scores.amax(1) - scores.amin(1)).mean()) or 1)
    low, high = -2.0, 4.0  # powers of ten
    for _ in range(24):
        middle = (low + high) / 2
        expected = ((scores * unit * 10**middle).softmax(1) * scores).sum(1).mean()
        low, high = (middle, high) if expected < target else (low, middle)
    return unit * 10**low


def keeping_threshold(familiarity: Tensor) -> Tensor:
    """The highest that keeps `KEPT_PERCENT` of these images, less a margin for another machine's rounding."""
    return familiarity.sort().values[len(familiarity) * (100 - KEPT_PERCENT) // 100] - 1e-4


def class_means(features: Tensor, labels: Tensor) -> Tensor:
    counts = torch.bincount(labels)
    sums = features.new_zeros(len(counts), features.shape[1], dtype=torch.float64)
    return sums.index_add_(0, labels, features.double()) / counts[:, None]
