"""A start-up comparison of the CPNS kernel with its PyTorch reference, on the device that will train."""

from typing import Any

import torch
from torch import Tensor

from cpns.kernels.cpns.api import CpnsTerms, cpns_loss

# Every size ends in a partial tile. The width is a multiple of 16, like the networks', so that the
# compiler vectorises the same loads as in training.
_NUM_ROWS, _WIDTH, _NUM_INTRA, _NUM_CLASSES, _NUM_OLD = 19, 80, 5, 70, 66
# The largest error allowed, as a fraction of a tensor's largest entry. Each is well above its format's
# rounding, and fp32's allows for library products in TF32; a wrong kernel is off by far more.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


def check_cpns_kernel(device: torch.device | str, dtype: torch.dtype, **variant: Any) -> None:
    """Raise RuntimeError unless the kernel's terms and gradients match the reference's for `dtype` features.

    `variant` has the arguments of `cpns_loss` that select a build: `surrogate`, `hold_delta`, `epsilon`.
    The global random generators are left alone. A kernel that cannot run here is a ValueError.
    """
    if dtype not in _TOLERANCE:
        raise ValueError(f"the CPNS kernel takes features in one of {tuple(_TOLERANCE)}, got {dtype}")
    for has_inter in (False, True):
        actual, expected = (
            _evaluate(backend, torch.device(device), dtype, has_inter, variant)
            for backend in ("triton", "torch")
        )
        for name, reference in expected.items():
            error = (actual[name].float() - reference.float()).abs().max().item()
            allowed = _TOLERANCE[dtype] * reference.abs().max().item() + 1e-6
            if not error <= allowed:  # Written so that a NaN fails.
                raise RuntimeError(
                    f"The CPNS kernel disagrees with its PyTorch reference on {device} in {dtype}: {name} "
                    f'is off by {error:.3g}, and {allowed:.3g} is allowed. Use the "torch" backend.'
                )


@torch.inference_mode(False)
@torch.enable_grad()
def _evaluate(
    backend: str, device: torch.device, dtype: torch.dtype, has_inter: bool, variant: dict[str, Any]
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu") * scale
        return values.to(device, dtype).requires_grad_()

    inputs = {
        "features": draw(_NUM_ROWS, _WIDTH, dtype=dtype),
        "intra_weight": draw(_NUM_INTRA, _WIDTH, scale=0.1),
        "intra_bias": draw(_NUM_INTRA),
    }
    if has_inter:
        inputs["logits"] = draw(_NUM_ROWS, _NUM_CLASSES, scale=2.0, dtype=dtype)
        inputs["new_weight"] = draw(_NUM_CLASSES, 2 * _WIDTH, scale=0.3)[:, _WIDTH:]
        inputs["projected"] = draw(_NUM_ROWS, _WIDTH, dtype=dtype)
    terms = cpns_loss(
        inputs["features"],
        inputs["intra_weight"],
        inputs["intra_bias"],
        torch.arange(_NUM_ROWS, device=device) % (_NUM_INTRA + 1) - 1,
        logits=inputs.get("logits"),
        new_weight=inputs.get("new_weight"),
        projected=inputs.get("projected"),
        num_old=_NUM_OLD if has_inter else None,
        backend=backend,
        **variant,
    )
    # The kernel's backward ignores autocast; the reference's would not, were the caller inside one.
    with torch.autocast(device.type, enabled=False):
        gradients = torch.autograd.grad(terms.loss, list(inputs.values()))
    names = [*CpnsTerms._fields, *(f"the gradient of {name}" for name in inputs)]
    return dict(zip(names, [*terms, *gradients], strict=True))
