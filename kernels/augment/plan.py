"""Checks a batch's edits and packs them into the one table that both backends of `augment` read."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.kernels.augment.params import AugmentParams, Op

# The plan has a row a view. It is float64, which holds the integers exactly and the shear's slope as Pillow
# does. These are the first columns of its fields.
ROW = 0
SHIFT = 1  # rows, columns
FLIP = 3
BRIGHTNESS = 4
CUTOUT = 5  # top, left, bottom, right
MEAN = 9
STD = 12
FILL = 15
STAGES = 16  # a stage is an op and its six arguments; if only one stage has work, it is the first
STAGE_COUNT = 2
STAGE_COLUMNS = 7
COLUMNS = STAGES + STAGE_COUNT * STAGE_COLUMNS

GREY = 128
FRACTION_BITS = 16  # Pillow's fixed point, for nearest-neighbour coordinates and for luma
LUMA_WEIGHTS = (19595, 38470, 7471)  # 0.299, 0.587 and 0.114 in that fixed point

Plan = NDArray[np.float64]


def make_plan(
    rows: NDArray[np.int64],
    params: AugmentParams | None,
    mean: Sequence[float],
    std: Sequence[float],
    height: int,
    width: int,
) -> Plan:
    plan = np.zeros((len(rows), COLUMNS))
    plan[:, ROW] = rows
    plan[:, BRIGHTNESS] = 1
    plan[:, MEAN : MEAN + 3] = mean
    plan[:, STD : STD + 3] = std
    if params is None:
        return plan

    _check_params(params, len(rows))
    # Clipping changes no pixel, and keeps the coordinates within int32.
    sides = np.array([height, width])
    plan[:, SHIFT : SHIFT + 2] = params.shift.clip(-sides, sides)
    plan[:, CUTOUT : CUTOUT + 4] = params.cutout.clip(0, np.tile(sides, 2))
    plan[:, FILL] = params.fill
    plan[:, FLIP] = params.flip
    plan[:, BRIGHTNESS] = params.brightness
    if params.ops.any():
        stages = _stages(params.ops, params.strengths, height, width)
        idle_first = params.ops[:, 0] == Op.NONE
        stages[idle_first] = stages[idle_first, ::-1]
        plan[:, STAGES:] = stages.reshape(len(rows), -1)
    return plan


def upload(table: Plan, device: torch.device) -> Tensor:
    """Copies without waiting for the device. PyTorch keeps the pinned block until the copy has run."""
    on_cpu = torch.from_numpy(table)
    return on_cpu.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_cpu.to(device)


def _check_params(params: AugmentParams, views: int) -> None:
    shapes = {"shift": (2,), "flip": (), "brightness": (), "ops": (2,), "strengths": (2,), "cutout": (4,)}
    for name, shape in shapes.items():
        field = getattr(params, name)
        if field.shape != (views, *shape):
            raise ValueError(f"params.{name} must have shape {(views, *shape)}, not {field.shape}")
        if not np.isfinite(field).all():
            raise ValueError(f"params.{name} must be finite")
    if ((params.ops < 0) | (params.ops >= len(Op))).any():
        raise ValueError(f"params.ops must hold Op values, from 0 to {len(Op) - 1}")
    bits = params.strengths[params.ops == Op.POSTERIZE]
    if ((bits < 1) | (bits > 8) | (bits % 1 != 0)).any():
        raise ValueError("the strength of POSTERIZE must be a whole number of bits from 1 to 8")


def _stages(ops: NDArray[np.int64], strengths: NDArray[np.float64], height: int, width: int) -> Plan:
    """[n, 2, STAGE_COLUMNS]. The first argument is the strength, except as follows.

    The translations become ROTATE, whose arguments are any affine map. INVERT becomes SOLARIZE, whose
    threshold becomes whole. POSTERIZE takes the mask of the bits kept.
    """
    stages = np.zeros((*ops.shape, STAGE_COLUMNS))
    stages[..., 0] = ops
    stages[..., 1] = strengths

    chosen = ops == Op.ROTATE
    stages[chosen, 1:] = _rotation_maps(strengths[chosen], height, width)
    for op, side, offset_column in ((Op.TRANSLATE_X, width, 3), (Op.TRANSLATE_Y, height, 6)):
        chosen = ops == op
        one = 1 << FRACTION_BITS
        stages[chosen] = (Op.ROTATE, one, 0, 0, 0, one, 0)
        stages[chosen, offset_column] = one * np.floor(strengths[chosen].clip(-1, 1) * side + 0.5)

    chosen = ops == Op.POSTERIZE
    stages[chosen, 1] = 256 - 2 ** (8 - strengths[chosen])
    chosen = ops == Op.SOLARIZE
    stages[chosen, 1] = np.ceil(strengths[chosen]).clip(0, 256)
    stages[ops == Op.INVERT, :2] = (Op.SOLARIZE, 0)
    return stages


def _rotation_maps(degrees: NDArray[np.float64], height: int, width: int) -> Plan:
    """[k, 6] in fixed point: output (x, y) reads column ax + by + c and row dx + ey + f, rounded down."""
    angle = np.radians(degrees % 360)
    cos, sin = np.cos(angle), np.sin(angle)
    # The centre of pixel (0, 0), relative to the centre of the image.
    x, y = 0.5 - width / 2, 0.5 - height / 2
    maps = np.stack([cos, -sin, cos * x - sin * y + width / 2, sin, cos, sin * x + cos * y + height / 2], 1)
    return np.floor(maps * (1 << FRACTION_BITS) + 0.5)
