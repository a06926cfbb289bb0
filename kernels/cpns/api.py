"""`cpns_loss`: check the arguments once, then hand them to a backend."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from cpns.kernels.backend import HAS_TRITON, resolve_backend
from cpns.kernels.cpns.reference import DISTANCES, SURROGATES, CpnsSettings, reference_terms

if HAS_TRITON:
    from cpns.kernels.cpns.op import loss_forward

OBJECTIVES = ("default", "literal")
_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LABEL_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)


class CpnsTerms(NamedTuple):
    """0-dim tensors on the inputs' device. Only `loss` has a gradient; the others carry no weight (λ, γ)."""

    loss: Tensor
    intra_risk: Tensor
    inter_risk: Tensor
    intra_distance: Tensor
    inter_distance: Tensor
    projection: Tensor
    intra_indicator: Tensor
    inter_indicator: Tensor
    intra_pns: Tensor
    inter_pns: Tensor


def cpns_loss(
    features: Tensor,
    intra_weight: Tensor,
    intra_bias: Tensor,
    intra_labels: Tensor,
    *,
    logits: Tensor | None = None,
    new_weight: Tensor | None = None,
    projected: Tensor | None = None,
    num_old: int | None = None,
    labels: Tensor | None = None,
    new_count: Tensor | None = None,
    row_count: Tensor | None = None,
    beta: float = 0.05,
    lam: float = 0.5,
    gamma: float = 1.0,
    intra: float = 1.0,
    distance: str = "kl",
    surrogate: str = "probability",
    hold_delta: bool = True,
    objective: str = "default",
    epsilon: float | None = None,
    backend: str = "auto",
) -> CpnsTerms:
    """Compute intra·R_intra + λ·R_inter + γ·(D_intra + D_inter) + L_proj without waiting for the device.

    Args:
        features: c, the new extractor's features, [B, d].
        intra_weight: A, the intra head's weight, [J, d].
        intra_bias: a, its bias, [J].
        intra_labels: each row's label for that head, [B]; negative on the rows of old classes.
        logits: o, the main head's raw logits, [B, K]. Give it with the next three, or give none of the four.
        new_weight: U, the block of the main head that reads c, [K, d]; a column slice is read in place.
        projected: c̃, the projector's estimate of c from the frozen features, [B, d].
        num_old: the number of old classes, 0 < num_old < K.
        labels: the main head's labels, [B]; read by `objective="literal"` alone.
        new_count: a 0-dim tensor to divide by in place of this batch's number of new rows. It may be
            fractional; where it is 0, so are its terms.
        row_count: the same for the number of all rows.
        beta: the step of the inter counterfactual, c̄ = c − 2β(c − c̃).
        lam: the weight of R_inter.
        gamma: the weight of the two distances.
        intra: the weight of R_intra. 0 switches every intra term off, D_intra too.
        distance: "kl", "mse", "cross_entropy" or "wasserstein". The kernel serves "kl".
        surrogate: "probability" charges 1 − q for an event of probability q, "log" charges −log q.
        hold_delta: treat the intra perturbation Δ as a constant inside R_intra.
        objective: "default", or "literal" (PyTorch only): a K-way inter risk with both terms on every
            row, and an L_proj that also pulls on c.
        epsilon: give both perturbations the length at which their KL is this, and hold them constant.
            `beta`, `gamma` and `hold_delta` then have no effect.
        backend: "auto", "triton" or "torch".
    """
    _check_choice("distance", distance, DISTANCES)
    _check_choice("surrogate", surrogate, SURROGATES)
    _check_choice("objective", objective, OBJECTIVES)
    _check_intra_inputs(features, intra_weight, intra_bias, intra_labels)
    _check_inter_inputs(features, logits, new_weight, projected, num_old)
    if objective == "literal" and logits is not None:
        _check_tensor("labels", labels, (features.shape[0],), _LABEL_DTYPES, features.device)
    for name, count in (("new_count", new_count), ("row_count", row_count)):
        if count is not None:
            _check_tensor(name, count, (), _FLOAT_DTYPES + _LABEL_DTYPES, features.device)

    if epsilon is not None:
        if not 0 < epsilon < math.inf or distance != "kl":
            raise ValueError(
                f'epsilon must be above 0 and needs distance="kl", got {epsilon} and {distance!r}'
            )
        beta, gamma, hold_delta = 0.0, 0.0, True  # no gradient passes a perturbation, and each distance is ε

    settings = CpnsSettings(beta, lam, gamma, intra, distance, surrogate, hold_delta, objective, epsilon)
    inputs = (features, intra_weight, intra_bias, intra_labels, logits, new_weight, projected)
    num_old = 0 if num_old is None else num_old
    if _uses_kernel(backend, settings, inputs):
        constants = (num_old, beta, lam, gamma, intra, surrogate == "log", hold_delta, epsilon)
        loss, report, *_ = loss_forward(*inputs, new_count, row_count, *constants)
    else:
        loss, report = reference_terms(*inputs, labels, num_old, new_count, row_count, settings)
    return CpnsTerms(loss, *report.unbind())


def _uses_kernel(backend: str, settings: CpnsSettings, inputs: tuple[Tensor | None, ...]) -> bool:
    tensors = [tensor for tensor in inputs if tensor is not None]
    unserved = ""
    if settings.objective != "default":
        unserved = f"objective={settings.objective!r}"
    elif settings.distance != "kl":
        unserved = f"distance={settings.distance!r}"
    elif any(tensor.dtype == torch.float64 for tensor in tensors):
        unserved = "float64"
    if unserved and backend == "triton":
        raise ValueError(f'backend="triton" does not serve {unserved}; use backend="auto" or "torch"')
    return resolve_backend(backend, tensors[0].device) == "triton" and not unserved


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")


def _check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """A letter in `shape` stands for any positive size."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor of shape {list(shape)}, got {type(tensor).__name__}")
    if tensor.dim() != len(shape) or any(
        size < 1 if isinstance(wanted, str) else size != wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape {list(shape)} and not be empty, got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must have one of the dtypes {dtypes}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but features is on {device}")


def _check_intra_inputs(features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> None:
    device = features.device
    _check_tensor("features", features, ("B", "d"), _FLOAT_DTYPES, device)
    _check_tensor("intra_weight", weight, ("J", features.shape[1]), _FLOAT_DTYPES, device)
    _check_tensor("intra_bias", bias, (weight.shape[0],), _FLOAT_DTYPES, device)
    _check_tensor("intra_labels", labels, (features.shape[0],), _LABEL_DTYPES, device)


def _check_inter_inputs(
    features: Tensor,
    logits: Tensor | None,
    weight: Tensor | None,
    projected: Tensor | None,
    num_old: int | None,
) -> None:
    group = {"logits": logits, "new_weight": weight, "projected": projected, "num_old": num_old}
    missing = [name for name, value in group.items() if value is None]
    if len(missing) == len(group):
        return
    if logits is None or num_old is None or missing:
        raise ValueError(f"{', '.join(group)} come together or not at all; missing: {', '.join(missing)}")
    num_rows, width = features.shape
    _check_tensor("logits", logits, (num_rows, "K"), _FLOAT_DTYPES, features.device)
    _check_tensor("new_weight", weight, (logits.shape[1], width), _FLOAT_DTYPES, features.device)
    _check_tensor("projected", projected, (num_rows, width), _FLOAT_DTYPES, features.device)
    if not 0 < num_old < logits.shape[1]:
        raise ValueError(f"num_old must lie strictly between 0 and K = {logits.shape[1]}, got {num_old}")
