"""The C kernel as PyTorch operators, each of which gives the other's gradient."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cpns.kernels.native import NativeLibrary

LIBRARY = NativeLibrary(Path(__file__).with_name("op.c"), "-mfma")
_POINTS, BLOCK, _CHUNK = 36, 16, 48  # as in op.c


def _launch(function: str, images: Tensor, weight: Tensor, results: Tensor) -> None:
    """Call op.c. The tensor that it writes must already be in its order, since a copy would be lost."""
    (count, inputs, height, width), outputs = images.shape, len(weight)
    shapes = [images.shape, (outputs, inputs, 3, 3), (count, outputs, height, width)]
    found = [(each.shape, each.dtype) for each in (images, weight, results)]
    if found != [(shape, torch.float32) for shape in shapes] or inputs % BLOCK or outputs % BLOCK:
        raise ValueError(
            f"The kernel takes 3 × 3 filters in fp32, on channels in blocks of {BLOCK}: {found}."
        )
    ordered = (images.permute(0, 2, 3, 1), weight.permute(2, 3, 1, 0), results.permute(0, 2, 3, 1))
    sizes = (_CHUNK * inputs, inputs * outputs, _CHUNK * outputs)
    transforms = [images.new_empty(_POINTS, size + BLOCK) for size in sizes]
    tensors = [each.contiguous() for each in ordered] + transforms
    LIBRARY.call(function, tensors, [count, height, width, inputs, outputs, torch.get_num_threads()])


def _backwards(weight: Tensor) -> Tensor:
    """Return the filters that take the result's gradient to the images'."""
    return weight.flip(2, 3).transpose(0, 1)


def _empty_results(images: Tensor, weight: Tensor) -> Tensor:
    shape = (len(images), len(weight), *images.shape[2:])
    return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last)


def _empty_weight(images: Tensor, gradient: Tensor) -> Tensor:
    inputs, outputs = images.shape[1], gradient.shape[1]
    return images.new_empty_strided(
        (outputs, inputs, 3, 3), (1, outputs, 3 * inputs * outputs, inputs * outputs)
    )


@torch.library.custom_op("cpns::winograd_convolve", mutates_args=(), device_types="cpu")
def convolve(images: Tensor, weight: Tensor) -> Tensor:
    """Return `F.conv2d(images, weight, padding=1)`, in channels-last order."""
    results = _empty_results(images, weight)
    _launch("convolve", images, weight, results)
    return results


@torch.library.custom_op("cpns::winograd_correlate", mutates_args=(), device_types="cpu")
def correlate(images: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient of the weight in `convolve`, given that of its result."""
    weight = _empty_weight(images, gradient)
    _launch("correlate", images, weight, gradient)
    return weight


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _convolve_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (images, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
    return (
        convolve(gradient, _backwards(weight)) if wanted[0] else None,
        correlate(images, gradient) if wanted[1] else None,
    )


def _correlate_backward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    images, gradient = ctx.saved_tensors
    return convolve(gradient, _backwards(weight)), convolve(images, weight)


convolve.register_autograd(_convolve_backward, setup_context=_save_inputs)
correlate.register_autograd(_correlate_backward, setup_context=_save_inputs)
convolve.register_fake(_empty_results)
correlate.register_fake(_empty_weight)
