"""What to do to each image of a batch: the input of `augment`."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Op(IntEnum):
    """AutoAugment's operations, as Pillow defines them. Uncovered pixels are grey 128."""

    NONE = 0
    SHEAR_X = 1  # strength: the slope; bicubic, anchored at the top-left corner
    SHEAR_Y = 2
    TRANSLATE_X = 3  # strength: the affine offset as a fraction of the side; nearest neighbour
    TRANSLATE_Y = 4
    ROTATE = 5  # strength: degrees anticlockwise about the centre; nearest neighbour
    COLOR = 6  # strength of these four: the enhancement factor
    CONTRAST = 7
    SHARPNESS = 8
    BRIGHTNESS = 9
    POSTERIZE = 10  # strength: the bits kept
    SOLARIZE = 11  # strength: the threshold
    AUTOCONTRAST = 12
    EQUALIZE = 13
    INVERT = 14


@dataclass(frozen=True)
class AugmentParams:
    """One row for each of n views, on the CPU. The fields apply in this order, each on 8-bit pixels."""

    shift: NDArray[np.int64]  # [n, 2]: output (r, c) reads input (r, c) + shift, `fill` outside the image
    flip: NDArray[np.bool_]  # [n]: mirror left to right
    brightness: NDArray[np.float64]  # [n]: enhancement factor
    ops: NDArray[np.int64]  # [n, 2]: two `Op` values
    strengths: NDArray[np.float64]  # [n, 2]
    cutout: NDArray[np.int64]  # [n, 4]: top, left, bottom, right of a half-open black box, perhaps empty
    fill: int = 0  # a grey level, the same for all views
