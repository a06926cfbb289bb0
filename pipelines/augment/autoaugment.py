"""AutoAugment's policies (Cubuk et al., arXiv 1805.09501), as TagFex, FOSTER and PyCIL apply them."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from cpns.kernels.augment.params import Op

Step = tuple[Op, float, int]  # the operation, its probability, and its level from 0 to 9 (0 if it has none)

# The repeats among ImageNet's sub-policies are the paper's.
SUB_POLICIES: dict[str, tuple[tuple[Step, Step], ...]] = {
    "cifar10": (
        ((Op.INVERT, 0.1, 0), (Op.CONTRAST, 0.2, 6)),
        ((Op.ROTATE, 0.7, 2), (Op.TRANSLATE_X, 0.3, 9)),
        ((Op.SHARPNESS, 0.8, 1), (Op.SHARPNESS, 0.9, 3)),
        ((Op.SHEAR_Y, 0.5, 8), (Op.TRANSLATE_Y, 0.7, 9)),
        ((Op.AUTOCONTRAST, 0.5, 0), (Op.EQUALIZE, 0.9, 0)),
        ((Op.SHEAR_Y, 0.2, 7), (Op.POSTERIZE, 0.3, 7)),
        ((Op.COLOR, 0.4, 3), (Op.BRIGHTNESS, 0.6, 7)),
        ((Op.SHARPNESS, 0.3, 9), (Op.BRIGHTNESS, 0.7, 9)),
        ((Op.EQUALIZE, 0.6, 0), (Op.EQUALIZE, 0.5, 0)),
        ((Op.CONTRAST, 0.6, 7), (Op.SHARPNESS, 0.6, 5)),
        ((Op.COLOR, 0.7, 7), (Op.TRANSLATE_X, 0.5, 8)),
        ((Op.EQUALIZE, 0.3, 0), (Op.AUTOCONTRAST, 0.4, 0)),
        ((Op.TRANSLATE_Y, 0.4, 3), (Op.SHARPNESS, 0.2, 6)),
        ((Op.BRIGHTNESS, 0.9, 6), (Op.COLOR, 0.2, 8)),
        ((Op.SOLARIZE, 0.5, 2), (Op.INVERT, 0.0, 0)),
        ((Op.EQUALIZE, 0.2, 0), (Op.AUTOCONTRAST, 0.6, 0)),
        ((Op.EQUALIZE, 0.2, 0), (Op.EQUALIZE, 0.6, 0)),
        ((Op.COLOR, 0.9, 9), (Op.EQUALIZE, 0.6, 0)),
        ((Op.AUTOCONTRAST, 0.8, 0), (Op.SOLARIZE, 0.2, 8)),
        ((Op.BRIGHTNESS, 0.1, 3), (Op.COLOR, 0.7, 0)),
        ((Op.SOLARIZE, 0.4, 5), (Op.AUTOCONTRAST, 0.9, 0)),
        ((Op.TRANSLATE_Y, 0.9, 9), (Op.TRANSLATE_Y, 0.7, 9)),
        ((Op.AUTOCONTRAST, 0.9, 0), (Op.SOLARIZE, 0.8, 3)),
        ((Op.EQUALIZE, 0.8, 0), (Op.INVERT, 0.1, 0)),
        ((Op.TRANSLATE_Y, 0.7, 9), (Op.AUTOCONTRAST, 0.9, 0)),
    ),
    "imagenet": (
        ((Op.POSTERIZE, 0.4, 8), (Op.ROTATE, 0.6, 9)),
        ((Op.SOLARIZE, 0.6, 5), (Op.AUTOCONTRAST, 0.6, 0)),
        ((Op.EQUALIZE, 0.8, 0), (Op.EQUALIZE, 0.6, 0)),
        ((Op.POSTERIZE, 0.6, 7), (Op.POSTERIZE, 0.6, 6)),
        ((Op.EQUALIZE, 0.4, 0), (Op.SOLARIZE, 0.2, 4)),
        ((Op.EQUALIZE, 0.4, 0), (Op.ROTATE, 0.8, 8)),
        ((Op.SOLARIZE, 0.6, 3), (Op.EQUALIZE, 0.6, 0)),
        ((Op.POSTERIZE, 0.8, 5), (Op.EQUALIZE, 1.0, 0)),
        ((Op.ROTATE, 0.2, 3), (Op.SOLARIZE, 0.6, 8)),
        ((Op.EQUALIZE, 0.6, 0), (Op.POSTERIZE, 0.4, 6)),
        ((Op.ROTATE, 0.8, 8), (Op.COLOR, 0.4, 0)),
        ((Op.ROTATE, 0.4, 9), (Op.EQUALIZE, 0.6, 0)),
        ((Op.EQUALIZE, 0.0, 0), (Op.EQUALIZE, 0.8, 0)),
        ((Op.INVERT, 0.6, 0), (Op.EQUALIZE, 1.0, 0)),
        ((Op.COLOR, 0.6, 4), (Op.CONTRAST, 1.0, 8)),
        ((Op.ROTATE, 0.8, 8), (Op.COLOR, 1.0, 2)),
        ((Op.COLOR, 0.8, 8), (Op.SOLARIZE, 0.8, 7)),
        ((Op.SHARPNESS, 0.4, 7), (Op.INVERT, 0.6, 0)),
        ((Op.SHEAR_X, 0.6, 5), (Op.EQUALIZE, 1.0, 0)),
        ((Op.COLOR, 0.4, 0), (Op.EQUALIZE, 0.6, 0)),
        ((Op.EQUALIZE, 0.4, 0), (Op.SOLARIZE, 0.2, 4)),
        ((Op.SOLARIZE, 0.6, 5), (Op.AUTOCONTRAST, 0.6, 0)),
        ((Op.INVERT, 0.6, 0), (Op.EQUALIZE, 1.0, 0)),
        ((Op.COLOR, 0.6, 4), (Op.CONTRAST, 1.0, 8)),
        ((Op.EQUALIZE, 0.8, 0), (Op.EQUALIZE, 0.6, 0)),
    ),
}


def strength(op: Op, level: int, sign: int) -> float:
    """Convert a policy's level to the unit that `Op` gives for the operation."""
    match op:
        case Op.SHEAR_X | Op.SHEAR_Y:
            return sign * 0.3 * level / 9
        case Op.TRANSLATE_X | Op.TRANSLATE_Y:
            return sign * (150 / 331) * level / 9
        case Op.ROTATE:
            return sign * 30 * level / 9
        case Op.COLOR | Op.CONTRAST | Op.SHARPNESS | Op.BRIGHTNESS:
            return 1 + sign * level / 10
        case Op.POSTERIZE:
            return 8 - level // 2
        case Op.SOLARIZE:
            return 256 * (1 - level / 9)
        case _:
            return 0


@cache
def as_arrays(name: str) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
    """Return a policy's operations [25, 2], probabilities [25, 2] and strengths by sign [25, 2, 2]."""
    pairs = SUB_POLICIES[name]
    ops = [[op for op, _, _ in pair] for pair in pairs]
    probabilities = [[probability for _, probability, _ in pair] for pair in pairs]
    strengths = [[[strength(op, level, sign) for sign in (-1, 1)] for op, _, level in pair] for pair in pairs]
    return np.array(ops, np.int64), np.array(probabilities, np.float64), np.array(strengths, np.float64)
