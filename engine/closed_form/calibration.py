"""From a head's scores on held-out images to its temperature, and to its threshold for "none of these"."""

import torch
from torch import Tensor

ACCEPTED_PERCENT = 95


def inverse_temperature(scores: Tensor, labels: Tensor) -> float:
    """Return the t at which softmax(t · scores) has the least cross-entropy, for scores [n, C].

    If every image is right, that would be infinite. So each counts as right (n + 1) times in (n + 2), after
    Platt, and as any other class otherwise. The loss is convex in t, and bisection finds where its slope,
    the mean of E_p[score] − E_target[score], is 0.
    """
    scores, doubt = scores.double(), 1 / (len(labels) + 2)
    correct = scores.gather(1, labels[:, None])[:, 0]
    target = ((1 - doubt) * correct + doubt * (scores.sum(1) - correct) / (scores.shape[1] - 1)).mean()
    unit = 1 / (float((scores.amax(1) - scores.amin(1)).mean()) or 1)
    low, high = -2.0, 4.0  # powers of ten
    for _ in range(24):
        middle = (low + high) / 2
        expected = ((scores * unit * 10**middle).softmax(1) * scores).sum(1).mean()
        low, high = (middle, high) if expected < target else (low, middle)
    return unit * 10**low


def rejection_threshold(familiarity: Tensor) -> float:
    """Return a threshold that accepts `ACCEPTED_PERCENT` of these images, and on average of new ones.

    A new one lies below the kth lowest of n with probability k / (n + 1). With too few for k = 1, Student's
    prediction interval reaches further down, and a single image gives no ground to reject anything.
    """
    values, count = familiarity.sort().values, len(familiarity)
    rank = (count + 1) * (100 - ACCEPTED_PERCENT) // 100
    threshold = float(values[max(rank, 1) - 1])
    if count == 1:
        return threshold - 1000
    if not rank:
        from scipy.special import stdtrit

        reach = stdtrit(count - 1, ACCEPTED_PERCENT / 100) * (1 + 1 / count) ** 0.5
        threshold = min(threshold, float(values.mean() - reach * values.std()))
    return threshold - 1e-4  # for another machine's rounding


def class_means(features: Tensor, labels: Tensor) -> Tensor:
    counts = torch.bincount(labels)
    sums = features.new_zeros(len(counts), features.shape[1], dtype=torch.float64)
    return sums.index_add_(0, labels, features.double()) / counts[:, None]
