"""A start-up comparison of the augmentation kernel with the PyTorch backend."""

from dataclasses import replace

import numpy as np
import torch

from cpns.kernels.augment.api import augment
from cpns.kernels.augment.params import AugmentParams, Op

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ROUNDING = 1e-4  # of the normalisation. One level of 255 is 0.017.
# Factors such as 1.1 put many results next to a whole number, where a fused multiply-add shows.
_STRENGTHS = {
    Op.SHEAR_X: 0.2,
    Op.SHEAR_Y: -0.3,
    Op.TRANSLATE_X: -0.2,
    Op.TRANSLATE_Y: 0.3,
    Op.ROTATE: 20,
    Op.COLOR: 1.3,
    Op.CONTRAST: 1.1,
    Op.SHARPNESS: 1.7,
    Op.BRIGHTNESS: 0.9,
    Op.POSTERIZE: 5,
    Op.SOLARIZE: 113.8,
}


def check_augment_kernel(device: torch.device | str, size: tuple[int, int] = (32, 32)) -> None:
    """Raises RuntimeError unless the kernel on `device` gives the very levels that PyTorch gives on the CPU.

    The kernel is compiled for each image size, so pass the height and width that training will use.
    """
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(20, 200, (2, *size, 3), dtype=np.uint8))
    on_device = pixels.to(device)
    chains = _every_op_in_both_stages(size, rng)
    rows = np.arange(len(chains.ops)) % len(pixels)
    # A batch without ops is launched on another grid.
    for params in (chains, replace(chains, ops=np.zeros_like(chains.ops))):
        actual = augment(on_device, rows, params, _MEAN, _STD, backend="triton").cpu()
        expected = augment(pixels, rows, params, _MEAN, _STD, backend="torch")
        wrong = ~((actual - expected).abs() <= _ROUNDING).flatten(1).all(1).numpy()
        if wrong.any():
            names = sorted(
                {f"{Op(first).name} then {Op(second).name}" for first, second in params.ops[wrong]}
            )
            raise RuntimeError(
                f"The augmentation kernel disagrees with PyTorch on {device} for {', '.join(names)}, by "
                f"up to {(actual - expected).abs().max():.3g} after normalisation."
            )


def _every_op_in_both_stages(size: tuple[int, int], rng: np.random.Generator) -> AugmentParams:
    views = len(Op)
    ops = np.stack([np.arange(views), np.roll(np.arange(views), 4)], 1)
    reach = np.array(size) // 8
    centre = rng.integers(0, size, (views, 2))
    return AugmentParams(
        # Shifts add black, which would leave autocontrast no offset to get wrong.
        shift=np.where(
            (ops == Op.AUTOCONTRAST).any(1)[:, None], 0, rng.integers(-reach, reach + 1, (views, 2))
        ),
        flip=rng.random(views) < 0.5,
        brightness=rng.uniform(0.75, 1.25, views),
        ops=ops,
        strengths=np.array([[_STRENGTHS.get(op, 0.0) for op in pair] for pair in ops]),
        cutout=np.hstack([centre - reach, centre + reach]),
    )
