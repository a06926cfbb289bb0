"""Muon (Jordan et al., 2024) for the filters of convolutions, and SGD for every other parameter.

BatchNorm undoes the length of the filters before it, so only their direction is learnt. Each bank of filters
therefore keeps its length and has no weight decay, and the learning rate is about the angle of a step.
"""

from typing import Any

import torch
from torch import Tensor, nn

# Jordan's coefficients, which raise small singular values fast and hold large ones near 1.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3
_TINY = 1e-12


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Take Newton–Schulz steps, which keep the singular vectors and map each value s to as + bs³ + cs⁵."""
    a, b, c = _QUINTIC
    x = (matrix / (matrix.norm() + _TINY)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.SGD):
    def __init__(self, parameters: list[nn.Parameter], *, bf16: bool, **settings: Any) -> None:
        super().__init__(parameters, **settings)
        self._bf16 = bf16

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        gradients = {p: p.grad for p in group["params"] if p.ndim == 4 and p.grad is not None}
        for filters, gradient in gradients.items():
            self._muon_update(filters, gradient, group["lr"], group["momentum"])
            filters.grad = None  # so that SGD passes over it
        super().step()
        for filters, gradient in gradients.items():
            filters.grad = gradient

    def _muon_update(self, filters: Tensor, gradient: Tensor, rate: Tensor | float, beta: float) -> None:
        momentum = self.state[filters]["momentum_buffer"]
        # A loss scaler leaves it to a fused optimiser to unscale, and to skip a step without asking the CPU.
        if (overflowed := getattr(self, "found_inf", None)) is None:
            momentum.mul_(beta).add_(gradient)
        else:
            taken, scale = overflowed == 0, getattr(self, "grad_scale", None)
            gradient = torch.where(taken, gradient if scale is None else gradient / scale, 0)
            momentum.copy_(torch.where(taken, gradient.add(momentum, alpha=beta), momentum))
            rate = rate * taken
        nesterov = gradient.add(momentum, alpha=beta).permute(0, 2, 3, 1)  # a filter is then a row
        direction = orthogonalise(nesterov.flatten(1), torch.bfloat16 if self._bf16 else filters.dtype)
        # Orthonormal rows have a length of √filters together.
        length = filters.norm()
        step = rate * length / len(filters) ** 0.5
        filters.addcmul_(direction.view(nesterov.shape).permute(0, 3, 1, 2), step, value=-1)
        filters.mul_(length / filters.norm().clamp(min=_TINY))
