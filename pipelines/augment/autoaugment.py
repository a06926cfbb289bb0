"""AutoAugment's policies (Cubuk et al., arXiv 1805.09501), as TagFex, FOSTER and PyCIL apply them."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from cpns.kernels.augment.params import Op

Step = tuple[Op, float, int]  # the operation, its probability, and its level from 0 to 9 (0 if it has none)


def sub_policies(name: str) -> list[list[Step]]:
    """Return one of the paper's tables, 25 pairs of steps, from torchvision. Its strengths are not used."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy  # here, since importing it is slow

    ops = {op.name.replace("_", ""): op for op in Op}
    return [
        [(ops[op.upper()], probability, level or 0) for op, probability, level in pair]
        for pair in AutoAugment(AutoAugmentPolicy(name)).policies
    ]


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
    pairs = sub_policies(name)
    ops = [[op for op, _, _ in pair] for pair in pairs]
    probabilities = [[probability for _, probability, _ in pair] for pair in pairs]
    strengths = [[[strength(op, level, sign) for sign in (-1, 1)] for op, _, level in pair] for pair in pairs]
    return np.array(ops, np.int64), np.array(probabilities, np.float64), np.array(strengths, np.float64)
