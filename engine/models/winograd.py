"""Running an extractor on a CPU with Winograd's convolution, in the layers that it makes faster."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cpns.kernels.native import NativeLibrary
from cpns.kernels.winograd import op, reference

log = logging.getLogger("cpns")
# Beyond these, the transforms cost more than the products save.
_MIN_CHANNELS, _MIN_PIXELS, _MIN_SIDE, _REFERENCE_SIDES = 32, 1024, 4, (4, 8, 12, 16)


@cache  # so that the log says it once
def _can_run(library: NativeLibrary) -> bool:
    if library.obstacle:
        log.info("Winograd's convolution runs in PyTorch, which is slower than in C: %s.", library.obstacle)
    return not library.obstacle


def _choose(images: Tensor, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the form of Winograd's convolution that serves a 3 × 3 layer best, or None if none pays."""
    (count, _, height, width), channels = images.shape, weight.shape[:2]
    if (
        min(channels) < _MIN_CHANNELS
        or count * height * width < _MIN_PIXELS
        or min(height, width) < _MIN_SIDE
    ):
        return None
    # With AVX-512, PyTorch's products have vectors twice as wide as the kernel's.
    suits_cpu = images.device.type == "cpu" and not torch.cpu.get_capabilities().get("avx512_f")
    fits = images.dtype == torch.float32 and not any(size % op.BLOCK for size in channels)
    if suits_cpu and fits and _can_run(op.LIBRARY):
        return op.convolve
    return reference.convolve if height == width and height in _REFERENCE_SIDES else None


def _conv2d(images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Stand in for `F.conv2d` as `nn.Conv2d` calls it, with a stride, a padding, a dilation and groups."""
    is_plain = geometry == ((1, 1), (1, 1), (1, 1), 1) and weight.shape[2:] == (3, 3)
    if not (is_plain and (convolve := _choose(images, weight))):
        return F.conv2d(images, weight, bias, *geometry)
    result = convolve(images, weight)
    return result if bias is None else result.add_(bias[:, None, None])


class _Winograd(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_layer = func is F.conv2d and len(args) == 7 and args[0].ndim == 4
        return _conv2d(*args) if is_layer else func(*args, **(kwargs or {}))


def winograd_forward(extractor: nn.Module, images: Tensor) -> Tensor:
    """Return `extractor(images)`, up to rounding."""
    with _Winograd():
        return extractor(images)
