"""Drawing augmentation parameters from view seeds, for whole batches at once.

Each draw is a hash of the view's seed and the draw's counter. So a view does not depend on its batch,
its rank or its loader, and turning one augmentation off leaves the draws of the others as they were.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cpns.kernels.augment.params import AugmentParams
from cpns.pipelines.augment.autoaugment import as_arrays
from cpns.pipelines.augment.policy import Policy

# The counters of each draw.
_SHIFT, _FLIP, _BRIGHTNESS, _CUTOUT = slice(0, 2), 2, 3, slice(4, 6)
_SUB_POLICY, _APPLY, _SIGN = 6, slice(7, 9), slice(9, 11)
_EDIT_COUNTERS = range(11)
_CROP_COUNTERS = range(11, 33)  # ten areas, ten aspects, top and left

_WIDEST_ASPECT = 4 / 3


def _scramble(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def _uniforms(seeds: NDArray[np.uint64], counters: range) -> NDArray[np.float64]:
    """Draw [n, counters] numbers on [0, 1). Scrambling the seeds keeps related ones independent."""
    steps = (np.array(counters, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = _scramble(_scramble(seeds.astype(np.uint64))[:, None] + steps)
    return (bits >> np.uint64(11)).astype(np.float64) * 2.0**-53


def _below(uniforms: NDArray[np.float64], bound: int | NDArray[np.int64]) -> NDArray[np.int64]:
    return (uniforms * bound).astype(np.int64)


def draw_params(policy: Policy, seeds: NDArray[np.uint64]) -> AugmentParams:
    """Draw all the parameters but the resized crop, for the views with `seeds` [n]."""
    uniforms = _uniforms(seeds, _EDIT_COUNTERS)
    ops, strengths = _draw_autoaugment(policy.autoaugment, uniforms)
    padding = policy.padding if policy.crop == "pad" else 0
    corner = _below(uniforms[:, _CUTOUT], policy.size) - policy.cutout // 2
    return AugmentParams(
        shift=_below(uniforms[:, _SHIFT], 2 * padding + 1) - padding,
        flip=(uniforms[:, _FLIP] < 0.5) & policy.flip,
        brightness=1 + policy.brightness * (2 * uniforms[:, _BRIGHTNESS] - 1),
        ops=ops,
        strengths=strengths,
        cutout=np.concatenate([corner, corner + policy.cutout], axis=1).clip(0, policy.size),
        fill=policy.fill,
    )


def _draw_autoaugment(
    name: str, uniforms: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    if name == "none":
        return np.zeros((len(uniforms), 2), np.int64), np.zeros((len(uniforms), 2))
    ops, probabilities, strengths = as_arrays(name)
    chosen = _below(uniforms[:, _SUB_POLICY], len(ops))
    applied = uniforms[:, _APPLY] < probabilities[chosen]
    signed = strengths[chosen[:, None], np.arange(2), _below(uniforms[:, _SIGN], 2)]
    return ops[chosen] * applied, np.where(applied, signed, 0.0)


def draw_boxes(policy: Policy, shapes: NDArray[np.int64], seeds: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Draw the box of each training view, (top, left, height, width) [n, 4], in images of `shapes` [n, 2]."""
    return (draw_trimmed_boxes if policy.whole_picture else draw_crop_boxes)(shapes, seeds, policy.min_area)


def draw_trimmed_boxes(
    shapes: NDArray[np.int64], seeds: NDArray[np.uint64], min_area: float
) -> NDArray[np.int64]:
    """Draw boxes that keep at least √`min_area` of each side, however tall or wide the image is."""
    side_draws, corner_draws = np.split(_uniforms(seeds, _CROP_COUNTERS[:4]), 2, axis=1)
    shortest = math.sqrt(min_area)
    extents = np.ceil(shapes * (shortest + (1 - shortest) * side_draws)).astype(np.int64)
    return np.concatenate([_below(corner_draws, shapes - extents + 1), extents], axis=1)


def draw_crop_boxes(
    shapes: NDArray[np.int64], seeds: NDArray[np.uint64], min_area: float
) -> NDArray[np.int64]:
    """Draw a box (top, left, height, width) [n, 4] in each image of `shapes` [n, 2] (height, width).

    The distribution is that of torchvision's RandomResizedCrop: the first of ten proposals that fits,
    else the largest central box of an allowed aspect.
    """
    area_draws, aspect_draws, corner_draws = np.split(_uniforms(seeds, _CROP_COUNTERS), [10, 20], axis=1)
    areas = shapes.prod(axis=1, keepdims=True) * (min_area + (1 - min_area) * area_draws)
    aspects = np.exp(math.log(_WIDEST_ASPECT) * (2 * aspect_draws - 1))
    proposals = np.rint(np.sqrt(np.stack([areas / aspects, areas * aspects], axis=2)))  # [n, 10, 2]
    fits = ((proposals >= 1) & (proposals <= shapes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    first = proposals[np.arange(len(seeds)), fits.argmax(axis=1)]
    central = np.minimum(shapes, np.rint(shapes[:, ::-1] * _WIDEST_ASPECT))
    extents = np.where(found, first, central).astype(np.int64)
    corners = np.where(found, _below(corner_draws, shapes - extents + 1), (shapes - extents) // 2)
    return np.concatenate([corners, extents], axis=1)
