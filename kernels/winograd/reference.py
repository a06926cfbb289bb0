"""Winograd's convolution as matrix products, so that autograd gives the backward pass."""

from functools import cache

import torch
from torch import Tensor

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


def convolve(images: Tensor, weight: Tensor) -> Tensor:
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
