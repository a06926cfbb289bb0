"""The Triton backend of `augment`: one launch a batch.

An image is H × W × 3 bytes, and `index` counts values in that order. A view without ops goes straight from
the data set to the output. A view with ops belongs to one program, because an op may read any pixel that
the step before it wrote. It passes between two scratch images, with a barrier after each pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cpns.kernels.augment import plan as layout
from cpns.kernels.augment.params import Op
from cpns.kernels.augment.plan import Plan, upload

VALUES_PER_BLOCK = 1024
# Pillow truncates a + b * c after rounding the product. A fused multiply-add would move some pixels by one.
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": False}
# When no view has ops, a large image is shared out so that a program has about this many blocks.
BLOCKS_PER_PROGRAM = 8

# A kernel can read only those globals that are constexpr.
_ROW = tl.constexpr(layout.ROW)
_SHIFT = tl.constexpr(layout.SHIFT)
_FILL = tl.constexpr(layout.FILL)
_FLIP = tl.constexpr(layout.FLIP)
_BRIGHTNESS = tl.constexpr(layout.BRIGHTNESS)
_CUTOUT = tl.constexpr(layout.CUTOUT)
_MEAN = tl.constexpr(layout.MEAN)
_STD = tl.constexpr(layout.STD)
_STAGES = tl.constexpr(layout.STAGES)
_STAGE_COUNT = tl.constexpr(layout.STAGE_COUNT)
_STAGE_COLUMNS = tl.constexpr(layout.STAGE_COLUMNS)
_COLUMNS = tl.constexpr(layout.COLUMNS)
_GREY = tl.constexpr(layout.GREY)
_FRACTION_BITS = tl.constexpr(layout.FRACTION_BITS)
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = map(tl.constexpr, layout.LUMA_WEIGHTS)
_TABLE_BYTES = tl.constexpr(3 * 256)

_OP_NONE = tl.constexpr(Op.NONE.value)
_OP_SHEAR_X = tl.constexpr(Op.SHEAR_X.value)
_OP_SHEAR_Y = tl.constexpr(Op.SHEAR_Y.value)
_OP_ROTATE = tl.constexpr(Op.ROTATE.value)
_OP_COLOR = tl.constexpr(Op.COLOR.value)
_OP_CONTRAST = tl.constexpr(Op.CONTRAST.value)
_OP_SHARPNESS = tl.constexpr(Op.SHARPNESS.value)
_OP_POSTERIZE = tl.constexpr(Op.POSTERIZE.value)
_OP_SOLARIZE = tl.constexpr(Op.SOLARIZE.value)
_OP_AUTOCONTRAST = tl.constexpr(Op.AUTOCONTRAST.value)
_OP_EQUALIZE = tl.constexpr(Op.EQUALIZE.value)


def augment_triton(pixels: Tensor, plan: Plan) -> Tensor:
    """Returns float32 [n, H, W, 3]."""
    _, height, width, _ = pixels.shape
    views, values = len(plan), height * width * 3
    if plan[:, layout.STAGES].any():
        scratch = pixels.new_empty((views, 2 * values + _TABLE_BYTES.value))
        programs_per_view = 1
    else:
        scratch = pixels.new_empty(1)
        programs_per_view = triton.cdiv(values, VALUES_PER_BLOCK * BLOCKS_PER_PROGRAM)
    output = pixels.new_empty((views, height, width, 3), dtype=torch.float32)
    with torch.cuda.device_of(pixels):
        augment_kernel[views, programs_per_view](
            pixels,
            upload(plan, pixels.device),
            scratch,
            output,
            height,
            width,
            VALUES_PER_BLOCK,
            **LAUNCH_OPTIONS,
        )
    return output


@triton.jit
def augment_kernel(
    pixels: tl.tensor,
    plans: tl.tensor,
    scratch: tl.tensor,
    output: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Offsets of whole images are int64, since a data set or a batch can pass 2^31 values.
    view = tl.program_id(0).to(tl.int64)
    plan = plans + view * _COLUMNS
    image = pixels + tl.load(plan + _ROW).to(tl.int64) * (H * W * 3)
    output += view * (H * W * 3)

    # Every branch depends on the view alone, so all of a program's threads reach the same barriers.
    if _integer(plan + _STAGES) == _OP_NONE:
        _copy(image, output, plan, H, W, BLOCK, FIRST=True, LAST=True)
    else:
        tables = scratch + view * (2 * H * W * 3 + _TABLE_BYTES)
        source = tables + _TABLE_BYTES
        target = source + H * W * 3
        _copy(image, source, plan, H, W, BLOCK, FIRST=True, LAST=False)
        tl.debug_barrier()
        for stage in range(_STAGE_COUNT):
            fields = plan + _STAGES + stage * _STAGE_COLUMNS
            op = _integer(fields)
            if op != _OP_NONE:
                _apply(op, fields + 1, source, target, tables, H, W, BLOCK)
                tl.debug_barrier()
                source, target = target, source
        _copy(source, output, plan, H, W, BLOCK, FIRST=False, LAST=True)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    plan: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """The FIRST pass shifts, flips and brightens. The LAST cuts out and normalises."""
    if FIRST:
        shift_y, shift_x = _integer(plan + _SHIFT), _integer(plan + _SHIFT + 1)
        flip = _integer(plan + _FLIP) != 0
        brightness, fill = _single(plan + _BRIGHTNESS), _single(plan + _FILL)
    if LAST:
        top, left = _integer(plan + _CUTOUT), _integer(plan + _CUTOUT + 1)
        bottom, right = _integer(plan + _CUTOUT + 2), _integer(plan + _CUTOUT + 3)

    start = tl.program_id(1) * BLOCK
    while start < H * W * 3:
        index = start + tl.arange(0, BLOCK)
        valid = index < H * W * 3
        y, x, channel = index // (W * 3), index // 3 % W, index % 3
        if FIRST:
            row, column = y + shift_y, tl.where(flip, W - 1 - x, x) + shift_x
            inside = valid & (row >= 0) & (row < H) & (column >= 0) & (column < W)
            value = tl.load(source + (row * W + column) * 3 + channel, inside, other=0)
            value = _to_byte(tl.where(inside, value.to(tl.float32), fill) * brightness)
        else:
            value = tl.load(source + index, valid, other=0)
        if LAST:
            cut = (y >= top) & (y < bottom) & (x >= left) & (x < right)
            # The float32 `/` is approximate on a GPU.
            scaled = tl.div_rn(tl.where(cut, 0.0, value.to(tl.float32)), 255.0)
            mean, std = _of_channel(plan + _MEAN, channel), _of_channel(plan + _STD, channel)
            tl.store(target + index, tl.div_rn(scaled - mean, std), valid)
        else:
            tl.store(target + index, value, valid)
        start += tl.num_programs(1) * BLOCK


@triton.jit
def _apply(
    op: tl.tensor,
    arguments: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tables: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if (op == _OP_SHEAR_X) | (op == _OP_SHEAR_Y):
        _shear(source, target, tl.load(arguments), op == _OP_SHEAR_X, H, W, BLOCK)
    elif op == _OP_ROTATE:
        _warp(source, target, arguments, H, W, BLOCK)
    elif op == _OP_COLOR:
        _color(source, target, _single(arguments), H * W, BLOCK)
    elif op == _OP_SHARPNESS:
        _sharpness(source, target, _single(arguments), H, W, BLOCK)
    else:
        # The other ops map each channel's 256 levels through a table.
        if (op == _OP_AUTOCONTRAST) | (op == _OP_EQUALIZE):
            for channel in range(3):
                table = _histogram_table(op, source + channel, H * W, BLOCK)
                tl.store(tables + channel * 256 + tl.arange(0, 256), table)
        else:
            shared_table = _strength_table(op, arguments, source, H * W, BLOCK)
            for channel in range(3):
                tl.store(tables + channel * 256 + tl.arange(0, 256), shared_table)
        tl.debug_barrier()
        for start in range(0, H * W * 3, BLOCK):
            index = start + tl.arange(0, BLOCK)
            valid = index < H * W * 3
            level = tl.load(source + index, valid, other=0).to(tl.int32)
            tl.store(target + index, tl.load(tables + index % 3 * 256 + level), valid)


@triton.jit
def _shear(
    source: tl.tensor,
    target: tl.tensor,
    slope: tl.tensor,
    horizontal: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bicubic along one axis, in float64 and in Pillow's order of operations, since it is truncated."""
    length, stride = tl.where(horizontal, W, H), tl.where(horizontal, 3, W * 3)
    for start in range(0, H * W * 3, BLOCK):
        index = start + tl.arange(0, BLOCK)
        valid = index < H * W * 3
        y, x = index // (W * 3), index // 3 % W
        along, across = tl.where(horizontal, x, y), tl.where(horizontal, y, x)
        position = (along.to(tl.float64) + 0.5) + slope * (across.to(tl.float64) + 0.5)
        covered = valid & (position >= 0) & (position < length)
        position = tl.where(covered, position - 0.5, 0.0)
        floor = tl.floor(position)
        t, left = position - floor, floor.to(tl.int32)
        line = source + (index - along * stride)
        a = tl.load(line + tl.maximum(left - 1, 0) * stride, covered, other=0).to(tl.int32)
        b = tl.load(line + tl.maximum(left, 0) * stride, covered, other=0).to(tl.int32)
        c = tl.load(line + tl.minimum(left + 1, length - 1) * stride, covered, other=0).to(tl.int32)
        d = tl.load(line + tl.minimum(left + 2, length - 1) * stride, covered, other=0).to(tl.int32)
        cubic = b + t * ((c - a) + t * ((2 * (a - b) + c - d) + t * (b - a + d - c)))
        tl.store(target + index, _to_byte(tl.where(covered, cubic, _GREY)), valid)


@triton.jit
def _warp(
    source: tl.tensor,
    target: tl.tensor,
    arguments: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    a, b, c = _integer(arguments), _integer(arguments + 1), _integer(arguments + 2)
    d, e, f = _integer(arguments + 3), _integer(arguments + 4), _integer(arguments + 5)
    for start in range(0, H * W * 3, BLOCK):
        index = start + tl.arange(0, BLOCK)
        valid = index < H * W * 3
        y, x = index // (W * 3), index // 3 % W
        column, row = (a * x + b * y + c) >> _FRACTION_BITS, (d * x + e * y + f) >> _FRACTION_BITS
        covered = valid & (row >= 0) & (row < H) & (column >= 0) & (column < W)
        value = tl.load(source + (row * W + column) * 3 + index % 3, covered, other=0)
        tl.store(target + index, tl.where(covered, value.to(tl.int32), _GREY), valid)


@triton.jit
def _color(
    source: tl.tensor, target: tl.tensor, factor: tl.tensor, AREA: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    for start in range(0, AREA * 3, BLOCK):
        index = start + tl.arange(0, BLOCK)
        valid = index < AREA * 3
        value = tl.load(source + index, valid, other=0).to(tl.int32)
        tl.store(target + index, _enhance(value, _luma(source + index // 3 * 3, valid), factor), valid)


@triton.jit
def _sharpness(
    source: tl.tensor,
    target: tl.tensor,
    factor: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, H * W * 3, BLOCK):
        index = start + tl.arange(0, BLOCK)
        valid = index < H * W * 3
        y, x = index // (W * 3), index // 3 % W
        interior = (y > 0) & (y < H - 1) & (x > 0) & (x < W - 1)
        value = tl.load(source + index, valid, other=0).to(tl.int32)
        # The centre weighs 5 and its neighbours 1, rounded to nearest. The border is not smoothed.
        total = 4 * value
        for dy in tl.static_range(-1, 2):
            for dx in tl.static_range(-1, 2):
                total += tl.load(source + index + (dy * W + dx) * 3, interior, other=0).to(tl.int32)
        smooth = tl.where(interior, (total + 6) // 13, value)
        tl.store(target + index, _enhance(value, smooth, factor), valid)


@triton.jit
def _strength_table(
    op: tl.tensor, arguments: tl.tensor, source: tl.tensor, AREA: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    levels = tl.arange(0, 256)
    if op == _OP_POSTERIZE:
        table = _to_byte(levels & _integer(arguments))
    elif op == _OP_SOLARIZE:
        table = _to_byte(tl.where(levels < _integer(arguments), levels, 255 - levels))
    else:
        # Brightness scales the distance from black, and contrast the distance from the mean luma.
        luma_sums = tl.zeros([BLOCK], tl.int32)
        if op == _OP_CONTRAST:
            for start in range(0, AREA, BLOCK):
                pixel = start + tl.arange(0, BLOCK)
                luma_sums += _luma(source + pixel * 3, pixel < AREA)
        table = _enhance(levels, (tl.sum(luma_sums) + AREA // 2) // AREA, _single(arguments))
    return table


@triton.jit
def _histogram_table(op: tl.tensor, plane: tl.tensor, AREA: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    levels = tl.arange(0, 256)
    # The lanes past the last pixel count as black, so black starts below zero.
    counts = tl.where(levels == 0, AREA - (AREA + BLOCK - 1) // BLOCK * BLOCK, 0)
    for start in range(0, AREA, BLOCK):
        pixel = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(plane + pixel * 3, pixel < AREA, other=0).to(tl.int32), 256)
    high = tl.max(tl.where(counts > 0, levels, 0))

    if op == _OP_EQUALIZE:
        darker = tl.cumsum(counts, 0) - counts
        step = tl.sum(tl.where(levels < high, counts, 0)) // 255
        table = _to_byte(tl.where(step > 0, (darker + step // 2) // tl.maximum(step, 1), levels))
    else:
        low = tl.min(tl.where(counts > 0, levels, 255))
        # In float64, with Pillow's rounding errors: white can come out as 254.
        scale = 255.0 / tl.maximum(high - low, 1).to(tl.float64)
        table = _to_byte(tl.where(high > low, levels * scale - low * scale, levels))
    return table


@triton.jit
def _luma(pixel: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Zero where not valid."""
    red = tl.load(pixel, valid, other=0).to(tl.int32) * _RED_WEIGHT
    green = tl.load(pixel + 1, valid, other=0).to(tl.int32) * _GREEN_WEIGHT
    blue = tl.load(pixel + 2, valid, other=0).to(tl.int32) * _BLUE_WEIGHT
    return (red + green + blue + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS


@triton.jit
def _enhance(value: tl.tensor, base: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return _to_byte(base.to(tl.float32) + factor * (value - base).to(tl.float32))


@triton.jit
def _to_byte(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0), 255).to(tl.int32).to(tl.uint8)


@triton.jit
def _of_channel(fields: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tl.where(
        channel == 0, _single(fields), tl.where(channel == 1, _single(fields + 1), _single(fields + 2))
    )


@triton.jit
def _integer(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.int32)


@triton.jit
def _single(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32)
