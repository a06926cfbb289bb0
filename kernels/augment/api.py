"""Batched image augmentation with a draw per image, equal to Pillow's pixel for pixel."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.kernels.augment.params import AugmentParams
from cpns.kernels.augment.plan import make_plan
from cpns.kernels.augment.reference import augment_torch
from cpns.kernels.backend import resolve_backend

# Up to here an image's summed luma, and its coordinates in fixed point, fit int32.
MAX_SIDE = 2048


def augment(
    pixels: Tensor,
    rows: NDArray[np.int64],
    params: AugmentParams | None,
    mean: Sequence[float],
    std: Sequence[float],
    *,
    backend: str = "auto",
) -> Tensor:
    """Edits `pixels[rows]`, scales to [0, 1] and normalises, without waiting for the device.

    Args:
        pixels: uint8 [N, H, W, 3]. Keep it contiguous, or every call copies it.
        rows: [n], the image that each view reads. Rows may repeat.
        params: what to do to each view, or None only to normalise.
        mean, std: one value a channel, on the scale of [0, 1].
        backend: "triton", "torch", or "auto" to choose by the device.

    Returns:
        float32 [n, 3, H, W] in channels-last memory, on the device of `pixels`.
    """
    _check_arguments(pixels, rows, mean, std)
    backend = resolve_backend(backend, pixels.device)
    _, height, width, _ = pixels.shape
    plan = make_plan(rows, params, mean, std, height, width)
    if len(rows) == 0:
        views = pixels.new_empty((0, height, width, 3), dtype=torch.float32)
    elif backend == "triton":
        # Imported here because Triton is installed only on Linux.
        from cpns.kernels.augment.op import augment_triton

        views = augment_triton(pixels.contiguous(), plan)
    else:
        views = augment_torch(pixels.contiguous(), plan)
    return views.permute(0, 3, 1, 2)


def _check_arguments(
    pixels: Tensor, rows: NDArray[np.int64], mean: Sequence[float], std: Sequence[float]
) -> None:
    if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise ValueError(f"pixels must be uint8 [N, H, W, 3], not {pixels.dtype} {list(pixels.shape)}")
    if not all(1 <= side <= MAX_SIDE for side in pixels.shape[1:3]):
        raise ValueError(f"image sides must be from 1 to {MAX_SIDE}, not {list(pixels.shape[1:3])}")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise ValueError(f"rows must be integers of shape [n], not {rows.dtype} {list(rows.shape)}")
    if ((rows < 0) | (rows >= len(pixels))).any():
        raise ValueError(f"rows must lie in [0, {len(pixels)}), but span {rows.min()} to {rows.max()}")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ValueError(f"mean and std need three values each, with std positive, not {mean} and {std}")
