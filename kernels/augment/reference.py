"""The PyTorch backend of `augment`.

Images are uint8 [n, H, W, 3] and an op's arguments are float64 [n, 6]. The CPU's copy of the plan decides
what runs, so nothing is read back. Work that broadcasts is done on lines of 3W values, because a last
dimension of 3 defeats the CPU's vector loops.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cpns.kernels.augment import plan as layout
from cpns.kernels.augment.params import Op
from cpns.kernels.augment.plan import FRACTION_BITS, GREY, LUMA_WEIGHTS, Plan, upload

# Bounds an op's temporaries, which take up to 8 bytes a value each.
VALUES_PER_CHUNK = 1 << 21


def augment_torch(pixels: Tensor, plan: Plan) -> Tensor:
    """Returns float32 [n, H, W, 3]."""
    ops = plan[:, layout.STAGES :: layout.STAGE_COLUMNS].astype(np.int64)
    # The views of each stage sorted by op travel with the plan, to keep to one copy.
    table = upload(np.hstack([plan, ops.argsort(axis=0, kind="stable")]), pixels.device)

    if plan[:, layout.SHIFT : layout.FLIP + 1].any():
        images = _shift_and_flip(pixels, table)
    else:
        images = pixels.index_select(0, table[:, layout.ROW].long())
    if (plan[:, layout.BRIGHTNESS] != 1).any():
        images = _brightness(images, table[:, layout.BRIGHTNESS, None])

    views_per_chunk = max(1, VALUES_PER_CHUNK // images[0].numel())
    for stage in range(layout.STAGE_COUNT):
        start = layout.STAGES + stage * layout.STAGE_COLUMNS
        arguments = table[:, start + 1 : start + layout.STAGE_COLUMNS]
        groups = table[:, layout.COLUMNS + stage].long().split(np.bincount(ops[:, stage]).tolist())
        for op, group in enumerate(groups):
            if op != Op.NONE and len(group):
                for views in group.split(views_per_chunk):
                    edited = _OPS[Op(op)](images.index_select(0, views), arguments[views])
                    images.index_copy_(0, views, edited)

    if plan[:, layout.CUTOUT : layout.CUTOUT + 4].any():
        _cut_out(images, table[:, layout.CUTOUT : layout.CUTOUT + 4])
    return _normalise(images, table[0])


def _shift_and_flip(pixels: Tensor, table: Tensor) -> Tensor:
    _, height, width, _ = pixels.shape
    fields = table[:, : layout.FLIP + 1, None].long()
    y = torch.arange(height, device=pixels.device) + fields[:, layout.SHIFT]
    x = torch.arange(width, device=pixels.device)
    x = torch.where(fields[:, layout.FLIP] != 0, width - 1 - x, x) + fields[:, layout.SHIFT + 1]
    nearest_y, nearest_x = y.clamp(0, height - 1), x.clamp(0, width - 1)

    lines = pixels.view(-1, 3 * width).index_select(0, (fields[:, layout.ROW] * height + nearest_y).flatten())
    lines = lines.view(-1, height, 3 * width)
    within_line = torch.stack([3 * nearest_x + channel for channel in range(3)], 2).flatten(1)
    lines = lines.gather(2, within_line[:, None].expand_as(lines))
    # Bytes wrap around, so (value − fill) · inside + fill is exact.
    fill = table[:, layout.FILL, None, None].byte()
    lines -= fill
    lines *= (y == nearest_y).byte()[:, :, None]
    lines *= _per_channel((x == nearest_x).byte()).flatten(1)[:, None]
    lines += fill
    return lines.view(-1, height, width, 3)


def _cut_out(images: Tensor, boxes: Tensor) -> None:
    _, height, width, _ = images.shape
    top, left, bottom, right = boxes.int()[:, :, None].unbind(1)
    y = torch.arange(height, device=images.device, dtype=torch.int32)
    x = torch.arange(3 * width, device=images.device, dtype=torch.int32) // 3
    kept = ((y < top) | (y >= bottom)).byte()[:, :, None] | ((x < left) | (x >= right)).byte()[:, None]
    images *= kept.view_as(images)


def _normalise(images: Tensor, view_plan: Tensor) -> Tensor:
    width = images.shape[2]
    mean = view_plan[layout.MEAN : layout.MEAN + 3].float().repeat(width)
    std = view_plan[layout.STD : layout.STD + 3].float().repeat(width)
    # CUDA would multiply by the reciprocal of a Python number, and round differently.
    white = torch.full_like(mean, 255)
    return images.flatten(2).float().div_(white).sub_(mean).div_(std).view(images.shape)


def _per_channel(values: Tensor) -> Tensor:
    return torch.stack([values] * 3, -1)


def _to_bytes(values: Tensor) -> Tensor:
    """Clips in place and truncates. By way of int16, because the CPU vectorises those two casts."""
    return values.clamp_(0, 255).short().byte()


def _shear_x(images: Tensor, arguments: Tensor) -> Tensor:
    return _shear_lines(images.permute(3, 0, 1, 2), arguments[:, 0]).permute(1, 2, 3, 0)


def _shear_y(images: Tensor, arguments: Tensor) -> Tensor:
    return _shear_lines(images.permute(3, 0, 2, 1), arguments[:, 0]).permute(1, 3, 2, 0)


def _shear_lines(planes: Tensor, slopes: Tensor) -> Tensor:
    """Slides each line of `planes`, [3, n, lines, length], along itself."""
    lines, length = planes.shape[2:]
    across = torch.arange(lines, device=planes.device, dtype=torch.float64)[:, None] + 0.5
    along = torch.arange(length, device=planes.device, dtype=torch.float64) + 0.5
    position = along + slopes[:, None, None] * across
    covered = (position >= 0) & (position < length)
    position = (position - 0.5).clamp_(-1, length)
    left = position.floor()
    t = position - left
    a, b, c, d = (
        planes.gather(3, (left.long() + tap).clamp_(0, length - 1).expand_as(planes)).short()
        for tap in (-1, 0, 1, 2)
    )
    # Cubic convolution with parameter -1. The result is truncated, so the order of operations matters.
    cubic = (b - a + d - c).double()
    for coefficient in (2 * (a - b) + c - d, c - a, b):
        cubic.mul_(t).add_(coefficient)
    return _to_bytes(cubic).masked_fill_(~covered, GREY)


def _warp(images: Tensor, arguments: Tensor) -> Tensor:
    views, height, width, _ = images.shape
    a, b, c, d, e, f = arguments.int()[:, :, None, None].unbind(1)
    y = torch.arange(height, device=images.device, dtype=torch.int32)[:, None]
    x = torch.arange(width, device=images.device, dtype=torch.int32)
    # Every uncovered pixel lands on a grey frame one pixel wide.
    framed = torch.nn.functional.pad(images, (0, 0, 1, 1, 1, 1), value=GREY)
    column = ((a * x + (b * y + c)) >> FRACTION_BITS).clamp_(-1, width) + 1
    row = ((d * x + (e * y + f)) >> FRACTION_BITS).clamp_(-1, height) + 1
    source = (row * (width + 2) + column).long().view(views, -1, 1)
    return framed.view(views, -1, 3).gather(1, source.expand(-1, -1, 3)).view_as(images)


def _enhance(images: Tensor, base: Tensor, arguments: Tensor) -> Tensor:
    """base + factor * (images - base), rounded to float32 after each step."""
    base = base.float()
    return _to_bytes(images.float().sub_(base).mul_(arguments[:, 0, None, None, None].float()).add_(base))


def _luma(images: Tensor) -> Tensor:
    red, green, blue = (images[..., channel].int() * weight for channel, weight in enumerate(LUMA_WEIGHTS))
    return (red + green + blue + 2 ** (FRACTION_BITS - 1)) >> FRACTION_BITS


def _color(images: Tensor, arguments: Tensor) -> Tensor:
    return _enhance(images, _per_channel(_luma(images)), arguments)


def _contrast(images: Tensor, arguments: Tensor) -> Tensor:
    area = images.shape[1] * images.shape[2]
    mean_luma = (_luma(images).sum((1, 2)) + area // 2) // area
    return _enhance(images, mean_luma[:, None, None, None], arguments)


def _sharpness(images: Tensor, arguments: Tensor) -> Tensor:
    values = images.float()
    columns = values[:, :-2] + values[:, 1:-1] + values[:, 2:]
    box = columns[:, :, :-2] + columns[:, :, 1:-1] + columns[:, :, 2:]
    # The centre weighs 5 and its neighbours 1; the border is not smoothed. A whole number over 13 is at
    # least 1/26 from a tie, so rounding errors cannot change the result.
    interior = values[:, 1:-1, 1:-1]
    interior.copy_(box.add_(interior, alpha=4).div_(13).round_())
    return _enhance(images, values, arguments)


def _brightness(images: Tensor, arguments: Tensor) -> Tensor:
    return _to_bytes(images.float().mul_(arguments[:, 0, None, None, None].float()))


def _posterize(images: Tensor, arguments: Tensor) -> Tensor:
    return images & arguments[:, 0, None, None, None].byte()


def _solarize(images: Tensor, arguments: Tensor) -> Tensor:
    inverted = images.short() >= arguments[:, 0, None, None, None].short()
    return images ^ (inverted.byte() * 255)


def _planes(images: Tensor) -> Tensor:
    """int64 [n, 3, HW]: indices into a table for each channel."""
    return images.flatten(1, 2).transpose(1, 2).to(torch.int64, memory_format=torch.contiguous_format)


def _histograms(planes: Tensor) -> Tensor:
    counts = planes.new_zeros((len(planes), 3, 256))
    return counts.scatter_add_(2, planes, planes.new_ones(()).expand_as(planes))


def _look_up(tables: Tensor, planes: Tensor, shape: torch.Size) -> Tensor:
    return torch.stack(tables.clamp(0, 255).byte().gather(2, planes).unbind(1), 2).view(shape)


def _autocontrast(images: Tensor, _: Tensor) -> Tensor:
    planes = _planes(images)
    low, high = planes.amin(2, keepdim=True).double(), planes.amax(2, keepdim=True).double()
    levels = torch.arange(256, device=images.device, dtype=torch.float64)
    # `255 / tensor` would multiply by a reciprocal. Pillow's rounding errors show: white can come out as 254.
    scale = torch.full_like(low, 255) / (high - low).clamp(min=1)
    return _look_up(torch.where(high > low, levels * scale - low * scale, levels), planes, images.shape)


def _equalize(images: Tensor, _: Tensor) -> Tensor:
    planes = _planes(images)
    counts = _histograms(planes)
    darker = counts.cumsum(2) - counts
    step = darker.gather(2, planes.amax(2, keepdim=True)) // 255
    levels = torch.arange(256, device=images.device)
    tables = torch.where(step > 0, (darker + step // 2) // step.clamp(min=1), levels)
    return _look_up(tables, planes, images.shape)


_OPS: dict[Op, Callable[[Tensor, Tensor], Tensor]] = {
    Op.SHEAR_X: _shear_x,
    Op.SHEAR_Y: _shear_y,
    Op.ROTATE: _warp,
    Op.COLOR: _color,
    Op.CONTRAST: _contrast,
    Op.SHARPNESS: _sharpness,
    Op.BRIGHTNESS: _brightness,
    Op.POSTERIZE: _posterize,
    Op.SOLARIZE: _solarize,
    Op.AUTOCONTRAST: _autocontrast,
    Op.EQUALIZE: _equalize,
}
