"""The end of several ResNet stems that ran as one convolution: bias, ReLU and 3 × 3 pooling of stride 2."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cpns.kernels.backend import resolve_backend


def pool_stems(maps: Tensor, bias: Tensor, stems: int, backend: str = "auto") -> list[Tensor]:
    """From [B, stems · C, H, W] to a channels-last [B, C, ⌈H/2⌉, ⌈W/2⌉] for each stem. It has no gradient.

    The maximum comes first, which changes no value and leaves a quarter of them to shift and clip.
    """
    if resolve_backend(backend, maps.device) == "triton":
        from cpns.kernels.max_pool.op import pool_stems_triton  # Triton is installed only on Linux

        return list(
            pool_stems_triton(maps.permute(0, 2, 3, 1).contiguous(), bias, stems).permute(0, 1, 4, 2, 3)
        )
    pooled = (F.max_pool2d(maps, 3, stride=2, padding=1) + bias[:, None, None]).relu()
    return [part.contiguous(memory_format=torch.channels_last) for part in pooled.chunk(stems, dim=1)]
