"""Launch the CPNS kernels, as two registered operators joined by autograd. Importing this needs Triton."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from cpns.kernels.cpns.backward import (
    DELTA_PHASE,
    INPUTS_PHASE,
    LOGITS_PHASE,
    NUM_FACTORS,
    WEIGHT_ROWS,
    cpns_backward_kernel,
)
from cpns.kernels.cpns.counters import zeroed_counters
from cpns.kernels.cpns.forward import NUM_TERMS, cpns_forward_kernel
from cpns.kernels.cpns.tiles import BLOCK_COLUMNS, BLOCK_ROWS, NUM_STATISTICS

# With four warps a tile no longer fits in their registers.
FORWARD_OPTIONS = {"num_warps": 8, "num_stages": 3, "maxnreg": 128}
BACKWARD_OPTIONS = {"num_warps": 8, "num_stages": 3, "maxnreg": 128}


def _fitted(options: dict[str, int], features: Tensor, takes_logs: bool = False) -> dict[str, int]:
    """Lift the limit of 128 registers, which fits two programs in a multiprocessor, where it spills."""
    fits = features.dtype != torch.float32 and features.shape[1] % 16 == 0 and not takes_logs
    return options if fits else options | {"maxnreg": 255}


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


def _allocate_outputs(features: Tensor, intra_weight: Tensor, logits: Tensor | None) -> tuple[Tensor, ...]:
    """The loss, the other terms, and what the backward pass reads: statistics, z and z̄, Δ and δ, ō."""
    num_rows, width = features.shape
    num_parts, num_classes = (1, 0) if logits is None else (2, logits.shape[1])
    shapes = [
        (),
        (NUM_TERMS.value,),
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
    loss, report, statistics, intra_logits, shifts, shifted_logits = _allocate_outputs(
        features, intra_weight, logits
    )
    num_rows, width = features.shape
    row_blocks, intra_tiles = cdiv(num_rows, BLOCK_ROWS.value), cdiv(len(intra_weight), BLOCK_COLUMNS.value)
    inter_programs = 0 if logits is None else 1 + cdiv(logits.shape[1], BLOCK_COLUMNS.value)
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(features):
        cpns_forward_kernel[row_blocks, intra_tiles + inter_programs](
            **_shared_arguments(features, intra_weight, intra_labels, logits, new_weight, projected),
            intra_bias_ptr=intra_bias.contiguous(),
            new_count_ptr=new_count,
            row_count_ptr=row_count,
            loss_ptr=loss,
            report_ptr=report,
            statistics_ptr=statistics,
            intra_logits_ptr=intra_logits,
            shifts_ptr=shifts,
            shifted_logits_ptr=shifted_logits,
            terms_ptr=loss.new_empty(NUM_TERMS.value, num_rows),
            peaks_ptr=loss.new_empty(intra_tiles, num_rows),
            partials_ptr=loss.new_empty(intra_tiles, num_rows, width),
            lengths_ptr=loss.new_empty(num_rows),
            counters_ptr=zeroed_counters(1 + row_blocks * len(shifts), features.device),
            num_old=num_old,
            beta=beta,
            lam=lam,
            gamma=gamma,
            intra=intra,
            epsilon=epsilon,
            LOG_SURROGATE=log_surrogate,
            **_fitted(FORWARD_OPTIONS, features, log_surrogate),
        )
    return loss, report, statistics, intra_logits, shifts, shifted_logits


@loss_forward.register_fake
def _fake_forward(
    features: Tensor, intra_weight: Tensor, bias: Tensor, labels: Tensor, logits: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    return _allocate_outputs(features, intra_weight, logits)


def _backward_grids(
    features: Tensor, num_intra: int, num_classes: int, hold_delta: bool
) -> dict[int, tuple[int, ...]]:
    """The grid of each phase of the backward kernel, in the order of their launches."""
    row_blocks, feature_tiles = (
        cdiv(len(features), BLOCK_ROWS.value),
        cdiv(features.shape[1], BLOCK_COLUMNS.value),
    )
    class_tiles = cdiv(num_intra, BLOCK_COLUMNS.value) + cdiv(num_classes, BLOCK_COLUMNS.value)
    weight_blocks = cdiv(num_intra, WEIGHT_ROWS.value) + cdiv(num_classes, WEIGHT_ROWS.value)
    return {
        **({} if hold_delta else {DELTA_PHASE.value: (row_blocks, feature_tiles)}),
        LOGITS_PHASE.value: (row_blocks, class_tiles + feature_tiles),
        INPUTS_PHASE.value: ((weight_blocks + row_blocks) * feature_tiles,),
    }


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
    names = ("features", "intra_weight", "intra_bias", "logits", "new_weight", "projected")
    arguments = dict(
        **_shared_arguments(features, intra_weight, intra_labels, logits, new_weight, projected),
        upstream_ptr=upstream,
        statistics_ptr=statistics,
        intra_logits_ptr=intra_logits,
        shifts_ptr=shifts,
        shifted_logits_ptr=shifted_logits,
        **{f"{name}_grad_ptr": gradient for name, gradient in zip(names, gradients, strict=True)},
        shifted_logits_grad_ptr=torch.empty_like(shifted_logits),
        partial_grad_ptr=shifts.new_empty(features.shape),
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
    grids = _backward_grids(features, len(intra_weight), shifted_logits.shape[1], hold_delta)
    with torch.cuda.device_of(features):
        for phase, grid in grids.items():
            cpns_backward_kernel[grid](**arguments, PHASE=phase, **_fitted(BACKWARD_OPTIONS, features))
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
