"""The backward CPNS kernel. `tiles` and `forward` define the symbols.

Derivation, for one row. Write gx for ∂L/∂x, w for the upstream gradient times the row's share of its mean,
t and t̄ for the slopes of the factual and counterfactual logits, s = σ(c) and s̄ = σ(c̄).

The distance D = Σ s·(log s − log s̄) has, with c and c̄ taken as independent,

    ∂D/∂c̄ = s̄ − s        ∂D/∂c = s ⊙ (log s − log s̄ − D)

Intra part: L = w·[intra·(φ(−m) + φ(m̄)) + γD], where z = Ac + a, q = p − e_j, Δ = Aᵀq, c̄ = c + Δ, z̄ = Ac̄ + a.

    gz̄ = w·intra·φ'(m̄)·t̄
    gΔ = wγ·∂D/∂c̄ + Aᵀgz̄                      hold_delta drops the second term
    gq = A·gΔ
    gz = −w·intra·φ'(−m)·t + p ⊙ (gq − p·gq)    the second term is softmax's Jacobian
    gc = Aᵀ(gz + gz̄) + wγ·(∂D/∂c̄ + ∂D/∂c)
    gA = (gz + gz̄)·cᵀ + gz̄·Δᵀ + q·gΔᵀ          ga = gz + gz̄

As p_j nears 1, gq_j − p·gq loses every digit. But q = −sigmoid(−m)·t does not, and p·gq = gq_j + q·gq, so the
code takes gq − p·gq as (gq − gq_j) − q·gq.

Inter part: L = w·[λ·risk + γD + ‖sg c − c̃‖²], where δ = −2β(c − sg c̃), c̄ = c + δ, ō = o + Uδ.

    gō = wλ·φ'(m̄)·t̄ on a new row, 0 on an old one
    go = gō − wλ·φ'(−m)·t on a new row, wλ·φ'(m)·t on an old one
    gc = −2β·Uᵀgō + wγ·((1 − 2β)·∂D/∂c̄ + ∂D/∂c)
    gc̃ = −2w·(c − c̃)                            gU = gō·δᵀ

The phases, and the tiles that their programs compute:

    phase   part 0          part 1                          part 2
    0       gΔ              gō and go
    1       q and gq        gc̃, and the inter part of gc
    2       gz and gz̄
    3       gc              gA and ga                       gU
"""

import triton
import triton.language as tl

from cpns.kernels.cpns.tiles import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    NUM_STATISTICS,
    cost_derivative,
    dense,
    load_labels,
    load_statistics,
    load_tile,
    log_odds,
    own_tile,
    sigmoid,
    slope_tile,
    slope_to_features,
    store_tile,
    to_classes,
    to_features,
    to_weights,
)

# The scratch: gz + gz̄, gz̄, q and gq, each [B, J], and c, Δ, gΔ and the inter part of gc, each [B, d]. The
# first three of the former, times the first three of the latter, make gA.
NUM_FACTORS = tl.constexpr(4)
_NUM_PAIRED = tl.constexpr(3)


@triton.jit
def _distance_gradients(
    tile: tl.tensor, shift_tile: tl.tensor, divergence: tl.tuple, mask: tl.tensor
) -> tl.tuple:
    """Return tiles of ∂D/∂c and ∂D/∂c̄."""
    log_total, shifted_log_total, distance = divergence
    softmax = tl.exp(tl.where(mask, tile - log_total[:, None], float("-inf")))
    shifted_softmax = tl.exp(tl.where(mask, tile + shift_tile - shifted_log_total[:, None], float("-inf")))
    log_ratio = (shifted_log_total - log_total)[:, None] - shift_tile
    return softmax * (log_ratio - distance[:, None]), shifted_softmax - softmax


@triton.jit
def _sum_rows(matrix: tl.tuple, columns: tl.tensor) -> tl.tensor:
    total = tl.zeros((BLOCK_COLUMNS, BLOCK_ROWS), tl.float32)
    for start in range(0, matrix[1], BLOCK_COLUMNS):
        total += load_tile(matrix, start + tl.arange(0, BLOCK_COLUMNS), columns)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["num_rows", "num_intra", "num_classes", "num_old"])
def cpns_backward_kernel(
    upstream_ptr: tl.tensor,  # the gradient of the loss []
    features_ptr: tl.tensor,  # c [B, d]
    intra_weight_ptr: tl.tensor,  # A [J, d]
    labels_ptr: tl.tensor,  # j [B]
    logits_ptr: tl.tensor,  # o [B, K]; this and the next two are None without an inter part
    new_weight_ptr: tl.tensor,  # U [K, d]
    projected_ptr: tl.tensor,  # c̃ [B, d]
    statistics_ptr: tl.tensor,  # this and the next three are the forward kernel's
    intra_logits_ptr: tl.tensor,
    shifts_ptr: tl.tensor,
    shifted_logits_ptr: tl.tensor,
    features_grad_ptr: tl.tensor,  # out: gc [B, d]
    intra_weight_grad_ptr: tl.tensor,  # out: gA [J, d]
    intra_bias_grad_ptr: tl.tensor,  # out: ga [J]
    logits_grad_ptr: tl.tensor,  # out: go [B, K]
    new_weight_grad_ptr: tl.tensor,  # out: gU [K, d]
    projected_grad_ptr: tl.tensor,  # out: gc̃ [B, d]
    shifted_logits_grad_ptr: tl.tensor,  # scratch: gō [B, K]
    class_factors_ptr: tl.tensor,  # scratch: [NUM_FACTORS, B, J]
    feature_factors_ptr: tl.tensor,  # scratch: [NUM_FACTORS, B, d]
    num_rows: tl.tensor,
    width: tl.tensor,
    num_intra: tl.tensor,
    num_classes: tl.tensor,
    num_old: tl.tensor,
    new_weight_stride: tl.tensor,
    beta: tl.tensor,
    lam: tl.tensor,
    gamma: tl.tensor,
    intra: tl.tensor,
    LOG_SURROGATE: tl.constexpr,
    HOLD_DELTA: tl.constexpr,
    PRECISE: tl.constexpr,
    PHASE: tl.constexpr,
) -> None:
    part = tl.program_id(2)
    features = (features_ptr, num_rows, width, width)
    head = (intra_weight_ptr, num_intra, width, width)
    intra_logits = dense(intra_logits_ptr, 0, num_rows, num_intra)
    shifted_intra_logits = dense(intra_logits_ptr, 1, num_rows, num_intra)
    delta = dense(shifts_ptr, 0, num_rows, width)
    both_grads = dense(class_factors_ptr, 0, num_rows, num_intra)
    shifted_grad = dense(class_factors_ptr, 1, num_rows, num_intra)
    error = dense(class_factors_ptr, 2, num_rows, num_intra)
    error_grad = dense(class_factors_ptr, 3, num_rows, num_intra)
    delta_grad = dense(feature_factors_ptr, 2, num_rows, width)
    inter_grad = dense(feature_factors_ptr, 3, num_rows, width)

    rows, columns, in_features = own_tile(features)
    in_width = (columns < width)[None, :]
    upstream = tl.load(upstream_ptr)
    labels = load_labels(labels_ptr, rows, num_rows)

    if part == 0:
        statistics = (statistics_ptr, NUM_STATISTICS, num_rows, num_rows)
        factual, shifted, divergence, share = load_statistics(statistics, rows, labels, labels + 1)
        scale = upstream * share  # w
        miss = sigmoid(-log_odds(factual))
        shifted_scale = scale * intra * cost_derivative(log_odds(shifted), LOG_SURROGATE)
        if PHASE == 0:
            if in_features:
                tile, delta_tile = load_tile(features, rows, columns), load_tile(delta, rows, columns)
                by_shifted = _distance_gradients(tile, delta_tile, divergence, in_width)[1]
                gradient = (gamma * scale)[:, None] * by_shifted
                if not HOLD_DELTA:
                    ascent = slope_to_features(shifted_intra_logits, shifted, head, rows, columns, PRECISE)
                    gradient += shifted_scale[:, None] * ascent
                store_tile(dense(feature_factors_ptr, 0, num_rows, width), rows, columns, tile)
                store_tile(dense(feature_factors_ptr, 1, num_rows, width), rows, columns, delta_tile)
                store_tile(delta_grad, rows, columns, gradient)
        elif PHASE == 1:
            if own_tile(error)[2]:
                store_tile(error_grad, rows, columns, to_classes(delta_grad, head, rows, columns, PRECISE))
                slope = slope_tile(intra_logits, factual, rows, columns)
                store_tile(error, rows, columns, -miss[:, None] * slope)
        elif PHASE == 2:
            at_label = tl.zeros((BLOCK_ROWS,), tl.float32)  # gq_j
            along_error = tl.zeros((BLOCK_ROWS,), tl.float32)  # q·gq
            for start in range(0, num_intra, BLOCK_COLUMNS):
                classes = start + tl.arange(0, BLOCK_COLUMNS)
                tile = load_tile(error_grad, rows, classes)
                at_label += tl.sum(tl.where(classes[None, :] == labels[:, None], tile, 0.0), 1)
                along_error += tl.sum(load_tile(error, rows, classes) * tile, 1)
            hit = sigmoid(log_odds(factual))
            factual_scale = -scale * intra * cost_derivative(-log_odds(factual), LOG_SURROGATE)
            slope = slope_tile(intra_logits, factual, rows, columns)
            probability = tl.where(columns[None, :] == labels[:, None], hit[:, None], -miss[:, None] * slope)
            centred = (load_tile(error_grad, rows, columns) - at_label[:, None]) - along_error[:, None]
            gradient = shifted_scale[:, None] * slope_tile(shifted_intra_logits, shifted, rows, columns)
            store_tile(shifted_grad, rows, columns, gradient)
            gradient += factual_scale[:, None] * slope + probability * centred
            store_tile(both_grads, rows, columns, gradient)
        elif in_features:
            gradient = to_features(both_grads, head, rows, columns, PRECISE)
            tile, delta_tile = load_tile(features, rows, columns), load_tile(delta, rows, columns)
            by_factual, by_shifted = _distance_gradients(tile, delta_tile, divergence, in_width)
            gradient += (gamma * scale)[:, None] * (by_factual + by_shifted)
            if logits_ptr is not None:
                gradient += load_tile(inter_grad, rows, columns)
            store_tile((features_grad_ptr, num_rows, width, width), rows, columns, gradient)

    elif PHASE == 3:  # here a tile's rows are classes
        if part == 1:
            if own_tile(head)[2]:
                left = (class_factors_ptr, num_rows * _NUM_PAIRED, num_intra, num_intra)
                right = (feature_factors_ptr, num_rows * _NUM_PAIRED, width, width)
                head_grad = (intra_weight_grad_ptr, num_intra, width, width)
                store_tile(head_grad, rows, columns, to_weights(left, right, rows, columns, PRECISE))
                if tl.program_id(1) == 0:
                    tl.store(intra_bias_grad_ptr + rows, _sum_rows(both_grads, rows), mask=rows < num_intra)
        elif logits_ptr is not None:
            weight_grad = (new_weight_grad_ptr, num_classes, width, width)
            if own_tile(weight_grad)[2]:
                by_class = (shifted_logits_grad_ptr, num_rows, num_classes, num_classes)
                product = to_weights(by_class, dense(shifts_ptr, 1, num_rows, width), rows, columns, PRECISE)
                store_tile(weight_grad, rows, columns, product)

    elif logits_ptr is not None and PHASE < 2:
        first = tl.zeros((BLOCK_ROWS,), tl.int32) + num_old
        last = tl.zeros((BLOCK_ROWS,), tl.int32) + num_classes
        statistics = (statistics_ptr + NUM_STATISTICS * num_rows, NUM_STATISTICS, num_rows, num_rows)
        factual, shifted, divergence, share = load_statistics(statistics, rows, first, last)
        scale = upstream * share
        shifted_logits_grad = (shifted_logits_grad_ptr, num_rows, num_classes, num_classes)
        if PHASE == 0:
            logits = (logits_ptr, num_rows, num_classes, num_classes)
            shifted_logits = (shifted_logits_ptr, num_rows, num_classes, num_classes)
            necessity = tl.where(labels >= 0, cost_derivative(log_odds(shifted), LOG_SURROGATE), 0.0)
            gradient = (lam * scale * necessity)[:, None] * slope_tile(shifted_logits, shifted, rows, columns)
            store_tile(shifted_logits_grad, rows, columns, gradient)
            sign = tl.where(labels >= 0, -1.0, 1.0)
            factual_scale = lam * scale * sign * cost_derivative(sign * log_odds(factual), LOG_SURROGATE)
            gradient += factual_scale[:, None] * slope_tile(logits, factual, rows, columns)
            store_tile((logits_grad_ptr, num_rows, num_classes, num_classes), rows, columns, gradient)
        elif in_features:
            new_weight = (new_weight_ptr, num_classes, width, new_weight_stride)
            gradient = -2.0 * beta * to_features(shifted_logits_grad, new_weight, rows, columns, PRECISE)
            tile = load_tile(features, rows, columns)
            residual = tile - load_tile((projected_ptr, num_rows, width, width), rows, columns)
            shift_tile = load_tile(dense(shifts_ptr, 1, num_rows, width), rows, columns)
            by_factual, by_shifted = _distance_gradients(tile, shift_tile, divergence, in_width)
            gradient += (gamma * scale)[:, None] * (by_factual + (1.0 - 2.0 * beta) * by_shifted)
            store_tile(inter_grad, rows, columns, gradient)
            projected_grad = (projected_grad_ptr, num_rows, width, width)
            store_tile(projected_grad, rows, columns, -2.0 * scale[:, None] * residual)
