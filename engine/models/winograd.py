"""Winograd's F(4 × 4, 3 × 3) convolution (Lavin and Gray, 2016), for small feature maps on a CPU.

A tile of 4 × 4 outputs takes 36 multiplications for each pair of channels, where a direct convolution takes
144: Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A, for a filter g and a 6 × 6 tile d of the input. cuDNN does this on a GPU,
but oneDNN does not on a CPU. Every step here is a matrix product, so autograd gives the backward pass.
The relative error is a few 10⁻⁶ in fp32. It would be too large in half precision.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_BT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_G_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_AT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
# Beyond these, the transforms cost more than the products save.
_SIDES, _MIN_CHANNELS, _MIN_PIXELS = (4, 8, 12, 16), 32, 1024
_CHUNK_PIXELS = 8192  # so that a chunk's transforms stay in the cache


@cache
@torch.inference_mode(False)
def _transforms(side: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrices for the inputs, the filters and the outputs.

    The first and last transform a whole row or column of the map, so they also pad it and cut it into tiles.
    """
    tiles = side // 4
    inputs, outputs = torch.zeros(6, tiles, side + 2, dtype=dtype), torch.zeros(side, 6, tiles, dtype=dtype)
    for tile, start in enumerate(range(0, side, 4)):
        inputs[:, tile, start : start + 6] = torch.tensor(_BT)
        outputs[start : start + 4, :, tile] = torch.tensor(_AT)
    g = torch.tensor(_G_TIMES_24, dtype=dtype) / 24
    return inputs[:, :, 1:-1].flatten(0, 1).contiguous(), torch.kron(g, g), outputs.flatten(1)


def _on_both_axes(matrix: Tensor, maps: Tensor) -> Tensor:
    """Apply `matrix` [m, n] to the first two axes of `maps` [n, n, ...], and return [m, m, the rest]."""
    m, n = matrix.shape
    return torch.bmm(matrix.expand(m, m, n), (matrix @ maps.reshape(n, -1)).view(m, n, -1))


def winograd_conv2d(images: Tensor, weight: Tensor) -> Tensor:
    """Return `F.conv2d(images, weight, padding=1)`, for 3 × 3 filters and square maps of whole tiles."""
    (outputs, inputs), side = weight.shape[:2], images.shape[2]
    tiles = side // 4
    to_tiles, to_filters, from_tiles = _transforms(side, images.dtype)
    filters = (to_filters @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(6, 1, 6, inputs, outputs)
    filters = filters.expand(-1, tiles, -1, -1, -1).flatten(0, 2)  # a copy for each row of tiles
    chunks = []
    for chunk in images.permute(0, 2, 3, 1).split(_CHUNK_PIXELS // side**2):
        # [6 × tile rows × 6, tile columns × images, inputs]
        transformed = _on_both_axes(to_tiles, chunk.permute(1, 2, 0, 3)).view(36 * tiles, -1, inputs)
        result = _on_both_axes(from_tiles, torch.bmm(transformed, filters))
        chunks.append(result.view(side, side, -1, outputs).permute(2, 0, 1, 3))
    return torch.cat(chunks).permute(0, 3, 1, 2)


def _conv2d(images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Stand in for `F.conv2d` as `nn.Conv2d` calls it, with a stride, a padding, a dilation and groups."""
    count, _, height, width = images.shape
    fits = geometry == ((1, 1), (1, 1), (1, 1), 1) and weight.shape[2:] == (3, 3) and height == width
    pays = height in _SIDES and min(weight.shape[:2]) >= _MIN_CHANNELS and count * height**2 >= _MIN_PIXELS
    if not (fits and pays):
        return F.conv2d(images, weight, bias, *geometry)
    result = winograd_conv2d(images, weight)
    return result if bias is None else result + bias[:, None, None]


class _Winograd(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_layer = func is F.conv2d and len(args) == 7 and args[0].ndim == 4
        return _conv2d(*args) if is_layer else func(*args, **(kwargs or {}))


def winograd_forward(extractor: nn.Module, images: Tensor) -> Tensor:
    """Run an extractor, with Winograd's algorithm in the convolutions that it makes faster."""
    with _Winograd():
        return extractor(images)
