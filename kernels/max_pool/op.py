"""The Triton backend of `pool_stems`. PyTorch's own pooling also writes an int64 index for every value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PIXELS_PER_PROGRAM = 32


def pool_stems_triton(maps: Tensor, bias: Tensor, stems: int) -> Tensor:
    """From [B, H, W, stems · C] to [stems, B, ⌈H/2⌉, ⌈W/2⌉, C]."""
    rows, height, width, all_channels = maps.shape
    channels = all_channels // stems
    output = maps.new_empty(stems, rows, (height + 1) // 2, (width + 1) // 2, channels)
    pixels = output[0].numel() // channels
    with torch.cuda.device_of(maps):
        pool_stems_kernel[triton.cdiv(pixels, PIXELS_PER_PROGRAM), stems](
            maps,
            bias,
            output,
            pixels,
            height,
            width,
            stems,
            channels,
            triton.next_power_of_2(channels),
            PIXELS_PER_PROGRAM,
        )
    return output


@triton.jit(do_not_specialize=["pixels", "stems"])
def pool_stems_kernel(
    maps: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    pixels: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    stems: tl.tensor,
    C: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    stem, channel = tl.program_id(1), tl.arange(0, BLOCK_CHANNELS)[None, :]
    valid = (pixel < pixels) & (channel < C)
    line, x = pixel // ((W + 1) // 2), pixel % ((W + 1) // 2)
    image, y = line // ((H + 1) // 2), line % ((H + 1) // 2)
    largest = tl.full((BLOCK_PIXELS, BLOCK_CHANNELS), float("-inf"), tl.float32)
    for dy in tl.static_range(-1, 2):
        for dx in tl.static_range(-1, 2):
            # Past an edge the window reads its own border again. Offsets are int64: maps can pass 2³¹ values.
            row = tl.minimum(tl.maximum(2 * y + dy, 0), H - 1)
            column = tl.minimum(tl.maximum(2 * x + dx, 0), W - 1)
            source = ((image.to(tl.int64) * H + row) * W + column) * stems + stem
            value = tl.load(maps + source * C + channel, valid, other=0.0).to(tl.float32)
            largest = tl.maximum(largest, value, propagate_nan=tl.PropagateNan.ALL)
    shifted = largest + tl.load(bias + stem * C + channel, channel < C, other=0.0).to(tl.float32)
    target = stem.to(tl.int64) * pixels + pixel
    tl.store(output + target * C + channel, tl.where(shifted < 0, 0.0, shifted), valid)
