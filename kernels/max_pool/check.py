"""A start-up comparison of the pooling kernel with PyTorch."""

import torch

from cpns.kernels.max_pool.api import pool_stems


def check_pool_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """Raises RuntimeError unless they agree exactly, as they must on whole numbers."""
    random = torch.Generator().manual_seed(0)
    maps, bias = (torch.randint(-60, 60, size, generator=random) for size in ((2, 128, 9, 12), (128,)))
    found = pool_stems(maps.to(device, dtype), bias.to(device, dtype), 2, "triton")
    if not torch.equal(
        torch.cat(found).cpu().float(), torch.cat(pool_stems(maps.float(), bias.float(), 2, "torch"))
    ):
        raise RuntimeError(f"The pooling kernel disagrees with PyTorch on {device}.")
