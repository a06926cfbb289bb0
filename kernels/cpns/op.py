"""Launch the CPNS kernels, as two registered operators joined by autograd. Importing this needs Triton."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from cpns.kernels.cpns.backward import NUM_FACTORS, cpns_backward_kernel
from cpns.kernels.cpns.forward import NUM_LOSS_VALUES, NUM_VALUES, RESIZING, TERM_ROWS, cpns_forward_kernel
from cpns.kernels.cpns.tiles import BLOCK_COLUMNS, BLOCK_ROWS, NUM_STATISTICS

# With four warps a tile no longer fits in their registers.
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 3}


def _covering(*parts: Tensor | None) -> tuple[int, int, int]:
    """The grid of a phase whose parts each fill a matrix of these shapes. Absent parts come last."""
    heights, widths = zip(*(part.shape for part in parts if part is not None), strict=True)
    return cdiv(max(heights), BLOCK_ROWS.value), cdiv(max(widths), BLOCK_COLUMNS.value), len(heights)


def _launch(kernel: Any, phases: Iterable[tuple[int, tuple[int, int, int]]], **arguments: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(arguments["features_ptr"]):
        for phase, grid in phases:
            kernel[grid](**arguments, PHASE=phase, **LAUNCH_OPTIONS)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _shared_arguments(
    features: Tensor,
    intra_weight: Tensor,
    intra_labels: Tensor,
    logits: Tensor | None,
    new_weight: Tensor | None,
    projected: Tensor | None,
) -> dict[str, Any]:
    """The inputs as both kernels read them: contiguous, except that U's rows may lie apart."""
    if new_weight is not None and new_weight.stride(1) != 1:
        new_weight = new_weight.contiguous()
    return {
        "features_ptr": features.contiguous(),
        "intra_weight_ptr": intra_weight.contiguous(),
        "labels_ptr": intra_labels.contiguous(),
        "logits_ptr": _contiguous(logits),
        "new_weight_ptr": new_weight,
        "projected_ptr": _contiguous(projected),
        "num_rows": features.shape[0],
        "width": features.shape[1],
        "num_intra": intra_weight.shape[0],
        "num_classes": 0 if logits is None else logits.shape[1],
        "new_weight_stride": 0 if new_weight is None else new_weight.stride(0),
        "PRECISE": features.dtype == torch.float32,
    }


def _allocate_saved(features: Tensor, intra_weight: Tensor, logits: Tensor | None) -> tuple[Tensor, ...]:
    """What the forward kernel leaves for the backward one: statistics, z and z̄, Δ and δ, ō."""
    num_rows, width = features.shape
    num_parts, num_classes = (1, 0) if logits is None else (2, logits.shape[1])
    shapes = [
        (num_parts, NUM_STATISTICS.value, num_rows),
        (2, num_rows, intra_weight.shape[0]),
        (num_parts, num_rows, width),
        (num_rows, num_classes),
    ]
    return tuple(features.new_empty(shape, dtype=torch.float32) for shape in shapes)


@torch.library.custom_op("cpns::loss_forward", mutates_args=())
def loss_forward(
    features: Tensor,
    intra_weight: Tensor,
    intra_bias: Tensor,
    intra_labels: Tensor,
    logits: Tensor | None,
    new_weight: Tensor | None,
    projected: Tensor | None,
    new_count: Tensor | None,
    row_count: Tensor | None,
    num_old: int,
    beta: float,
    lam: float,
    gamma: float,
    intra: float,
    log_surrogate: bool,
    hold_delta: bool,
    epsilon: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the loss, the other fields of `CpnsTerms` as a vector, and four tensors for the backward."""
    values = features.new_empty((NUM_VALUES, len(features)), dtype=torch.float32)
    statistics, intra_logits, shifts, shifted_logits = _allocate_saved(features, intra_weight, logits)
    whole_rows = cdiv(len(features), TERM_ROWS.value)
    phases = [
        (0, _covering(intra_logits[0], projected)),
        (1, _covering(features)),
        *([] if epsilon is None else [(RESIZING.value, (whole_rows, 1, len(shifts)))]),
        (2, _covering(intra_logits[1], logits)),
        (3, (whole_rows, 1, 2)),
    ]
    _launch(
        cpns_forward_kernel,
        phases,
        **_shared_arguments(features, intra_weight, intra_labels, logits, new_weight, projected),
        intra_bias_ptr=intra_bias.contiguous(),
        new_count_ptr=new_count,
        row_count_ptr=row_count,
        values_ptr=values,
        statistics_ptr=statistics,
        intra_logits_ptr=intra_logits,
        shifts_ptr=shifts,
        shifted_logits_ptr=shifted_logits,
        num_old=num_old,
        beta=beta,
        lam=lam,
        gamma=gamma,
        intra=intra,
        epsilon=epsilon,
        LOG_SURROGATE=log_surrogate,
    )
    loss, report = values[:NUM_LOSS_VALUES].sum(), values[NUM_LOSS_VALUES:].sum(1)
    return loss, report, statistics, intra_logits, shifts, shifted_logits


@loss_forward.register_fake
def _fake_forward(
    features: Tensor, intra_weight: Tensor, bias: Tensor, labels: Tensor, logits: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    loss = features.new_empty((), dtype=torch.float32)
    return (
        loss,
        loss.new_empty(NUM_VALUES - NUM_LOSS_VALUES),
        *_allocate_saved(features, intra_weight, logits),
    )


def _allocate_gradients(
    features: Tensor,
    intra_weight: Tensor,
    logits: Tensor | None,
    new_weight: Tensor | None,
    projected: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Those of c, A, a, o, U and c̃. An operator cannot return None, so an absent input gets an empty one."""

    def like(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
        return (
            features.new_empty(0, dtype=dtype)
            if tensor is None
            else tensor.new_empty(tensor.shape, dtype=dtype)
        )

    return (
        like(features),
        like(intra_weight, torch.float32),
        features.new_empty(intra_weight.shape[0], dtype=torch.float32),
        like(logits),
        like(new_weight, torch.float32),
        like(projected),
    )


@torch.library.custom_op("cpns::loss_backward", mutates_args=())
def loss_backward(
    upstream: Tensor,
    features: Tensor,
    intra_weight: Tensor,
    intra_labels: Tensor,
    logits: Tensor | None,
    new_weight: Tensor | None,
    projected: Tensor | None,
    statistics: Tensor,
    intra_logits: Tensor,
    shifts: Tensor,
    shifted_logits: Tensor,
    num_old: int,
    beta: float,
    lam: float,
    gamma: float,
    intra: float,
    log_surrogate: bool,
    hold_delta: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of c, A, a, o, U and c̃. Those of A, a and U are fp32."""
    gradients = _allocate_gradients(features, intra_weight, logits, new_weight, projected)
    features_grad, intra_weight_grad, intra_bias_grad, logits_grad, new_weight_grad, projected_grad = (
        gradients
    )
    grids = [
        _covering(features, logits),
        _covering(intra_logits[0], projected),
        _covering(intra_logits[0]),
        _covering(features, intra_weight, new_weight),
    ]
    _launch(
        cpns_backward_kernel,
        enumerate(grids),
        **_shared_arguments(features, intra_weight, intra_labels, logits, new_weight, projected),
        upstream_ptr=upstream,
        statistics_ptr=statistics,
        intra_logits_ptr=intra_logits,
        shifts_ptr=shifts,
        shifted_logits_ptr=shifted_logits,
        features_grad_ptr=features_grad,
        intra_weight_grad_ptr=intra_weight_grad,
        intra_bias_grad_ptr=intra_bias_grad,
        logits_grad_ptr=logits_grad,
        new_weight_grad_ptr=new_weight_grad,
        projected_grad_ptr=projected_grad,
        shifted_logits_grad_ptr=torch.empty_like(shifted_logits),
        class_factors_ptr=shifts.new_empty((NUM_FACTORS.value, *intra_logits.shape[1:])),
        feature_factors_ptr=shifts.new_empty((NUM_FACTORS.value, *features.shape)),
        num_old=num_old,
        beta=beta,
        lam=lam,
        gamma=gamma,
        intra=intra,
        LOG_SURROGATE=log_surrogate,
        HOLD_DELTA=hold_delta,
    )
    return gradients


@loss_backward.register_fake
def _fake_backward(
    upstream: Tensor,
    features: Tensor,
    intra_weight: Tensor,
    intra_labels: Tensor,
    logits: Tensor | None,
    new_weight: Tensor | None,
    projected: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, ...]:
    return _allocate_gradients(features, intra_weight, logits, new_weight, projected)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    features, intra_weight, _, intra_labels, logits, new_weight, projected, _, _, *ctx.settings, _ = inputs
    ctx.save_for_backward(features, intra_weight, intra_labels, logits, new_weight, projected, *output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.has_inter = logits is not None


def _differentiate(ctx: Any, upstream: Tensor, *unused: None) -> tuple[Tensor | None, ...]:
    gradients = loss_backward(upstream, *ctx.saved_tensors, *ctx.settings)
    inter_gradients = gradients[3:] if ctx.has_inter else (None,) * 3
    # The labels, the two counts, the settings and ε have none.
    return *gradients[:3], None, *inter_gradients, None, None, *(None for _ in ctx.settings), None


loss_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
