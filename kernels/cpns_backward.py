"""The backward CPNS kernel. `cpns_tiles` and `cpns_forward` define the symbols.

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

gA, ga and gU are sums over rows. The kernel writes their factors, and the launcher multiplies them.

A batch has too few row blocks to fill a GPU, so several programs (*lanes*) share one, each taking every n-th
tile of gc, gc̃ and go. Programs cannot wait for each other, so every lane derives gz for itself, in scratch of
its own; J is usually far below K.
"""

import triton
import triton.language as tl

from cpns.kernels.cpns_tiles import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    NUM_STATISTICS,
    cost_derivative,
    dense,
    load_statistics,
    load_tile,
    log_odds,
    sigmoid,
    slope_tile,
    slope_to_features,
    store_tile,
    to_classes,
    to_features,
)

# A lane's scratch: gz + gz̄, gz̄, q and gq, each [B, J], and c, Δ and gΔ, each [B, d]. The first three of the
# former, times the latter, make gA.
NUM_CLASS_FACTORS = tl.constexpr(4)
NUM_FEATURE_FACTORS = tl.constexpr(3)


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
    logits_grad_ptr: tl.tensor,  # out: go [B, K]
    projected_grad_ptr: tl.tensor,  # out: gc̃ [B, d]
    shifted_logits_grad_ptr: tl.tensor,  # out: gō [B, K]
    class_factors_ptr: tl.tensor,  # out: [lanes, NUM_CLASS_FACTORS, B, J]
    feature_factors_ptr: tl.tensor,  # out: [lanes, NUM_FEATURE_FACTORS, B, d]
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
) -> None:
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    lane = tl.program_id(1)
    lane_start, lane_step = lane * BLOCK_COLUMNS, tl.num_programs(1) * BLOCK_COLUMNS
    upstream = tl.load(upstream_ptr)
    labels = tl.load(labels_ptr + rows, mask=rows < num_rows, other=-1).to(tl.int32)

    features = (features_ptr, num_rows, width, width)
    head = (intra_weight_ptr, num_intra, width, width)
    intra_logits = dense(intra_logits_ptr, 0, num_rows, num_intra)
    shifted_intra_logits = dense(intra_logits_ptr, 1, num_rows, num_intra)
    delta = dense(shifts_ptr, 0, num_rows, width)
    both_grads = dense(class_factors_ptr, lane * NUM_CLASS_FACTORS, num_rows, num_intra)
    shifted_grad = dense(class_factors_ptr, lane * NUM_CLASS_FACTORS + 1, num_rows, num_intra)
    error = dense(class_factors_ptr, lane * NUM_CLASS_FACTORS + 2, num_rows, num_intra)
    error_grad = dense(class_factors_ptr, lane * NUM_CLASS_FACTORS + 3, num_rows, num_intra)
    features_copy = dense(feature_factors_ptr, lane * NUM_FEATURE_FACTORS, num_rows, width)
    delta_copy = dense(feature_factors_ptr, lane * NUM_FEATURE_FACTORS + 1, num_rows, width)
    delta_grad = dense(feature_factors_ptr, lane * NUM_FEATURE_FACTORS + 2, num_rows, width)

    statistics = (statistics_ptr, NUM_STATISTICS, num_rows, num_rows)
    factual, shifted, divergence, share = load_statistics(statistics, rows, labels, labels + 1)
    scale = upstream * share  # w
    miss = sigmoid(-log_odds(factual))
    factual_scale = -scale * intra * cost_derivative(-log_odds(factual), LOG_SURROGATE)
    shifted_scale = scale * intra * cost_derivative(log_odds(shifted), LOG_SURROGATE)

    # gΔ
    for start in range(0, width, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        tile = load_tile(features, rows, columns)
        delta_tile = load_tile(delta, rows, columns)
        by_shifted = _distance_gradients(tile, delta_tile, divergence, (columns < width)[None, :])[1]
        gradient = (gamma * scale)[:, None] * by_shifted
        if not HOLD_DELTA:
            ascent = slope_to_features(shifted_intra_logits, shifted, head, rows, columns, PRECISE)
            gradient += shifted_scale[:, None] * ascent
        store_tile(delta_grad, rows, columns, gradient)
        if lane == 0:
            store_tile(features_copy, rows, columns, tile)
            store_tile(delta_copy, rows, columns, delta_tile)
    tl.debug_barrier()

    # q and gq
    at_label = tl.zeros((BLOCK_ROWS,), tl.float32)  # gq_j
    along_error = tl.zeros((BLOCK_ROWS,), tl.float32)  # q·gq
    for start in range(0, num_intra, BLOCK_COLUMNS):
        classes = start + tl.arange(0, BLOCK_COLUMNS)
        gradient = to_classes(delta_grad, head, rows, classes, PRECISE)
        error_tile = -miss[:, None] * slope_tile(intra_logits, factual, rows, classes)
        at_label += tl.sum(tl.where(classes[None, :] == labels[:, None], gradient, 0.0), 1)
        along_error += tl.sum(error_tile * gradient, 1)
        store_tile(error, rows, classes, error_tile)
        store_tile(error_grad, rows, classes, gradient)
    tl.debug_barrier()

    # gz̄ and gz
    hit = sigmoid(log_odds(factual))
    for start in range(0, num_intra, BLOCK_COLUMNS):
        classes = start + tl.arange(0, BLOCK_COLUMNS)
        slope = slope_tile(intra_logits, factual, rows, classes)
        probability = tl.where(classes[None, :] == labels[:, None], hit[:, None], -miss[:, None] * slope)
        centred = (load_tile(error_grad, rows, classes) - at_label[:, None]) - along_error[:, None]
        gradient = shifted_scale[:, None] * slope_tile(shifted_intra_logits, shifted, rows, classes)
        store_tile(shifted_grad, rows, classes, gradient)
        store_tile(
            both_grads, rows, classes, gradient + factual_scale[:, None] * slope + probability * centred
        )
    tl.debug_barrier()

    if logits_ptr is not None:
        logits = (logits_ptr, num_rows, num_classes, num_classes)
        shifted_logits = (shifted_logits_ptr, num_rows, num_classes, num_classes)
        new_weight = (new_weight_ptr, num_classes, width, new_weight_stride)
        first = tl.zeros((BLOCK_ROWS,), tl.int32) + num_old
        last = tl.zeros((BLOCK_ROWS,), tl.int32) + num_classes
        statistics = (statistics_ptr + NUM_STATISTICS * num_rows, NUM_STATISTICS, num_rows, num_rows)
        main, shifted_main, inter_divergence, inter_share = load_statistics(statistics, rows, first, last)
        inter_scale = upstream * inter_share
        sign = tl.where(labels >= 0, -1.0, 1.0)
        main_scale = lam * inter_scale * sign * cost_derivative(sign * log_odds(main), LOG_SURROGATE)
        necessity = tl.where(labels >= 0, cost_derivative(log_odds(shifted_main), LOG_SURROGATE), 0.0)
        shifted_main_scale = lam * inter_scale * necessity

        # gō and go
        for start in range(lane_start, num_classes, lane_step):
            classes = start + tl.arange(0, BLOCK_COLUMNS)
            gradient = shifted_main_scale[:, None] * slope_tile(shifted_logits, shifted_main, rows, classes)
            store_tile((shifted_logits_grad_ptr, num_rows, num_classes, num_classes), rows, classes, gradient)
            gradient += main_scale[:, None] * slope_tile(logits, main, rows, classes)
            store_tile((logits_grad_ptr, num_rows, num_classes, num_classes), rows, classes, gradient)

    # gc and gc̃
    for start in range(lane_start, width, lane_step):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        mask = (columns < width)[None, :]
        gradient = to_features(both_grads, head, rows, columns, PRECISE)
        if logits_ptr is not None:
            ascent = slope_to_features(shifted_logits, shifted_main, new_weight, rows, columns, PRECISE)
            gradient += (-2.0 * beta * shifted_main_scale)[:, None] * ascent
        tile = load_tile(features, rows, columns)
        by_factual, by_shifted = _distance_gradients(tile, load_tile(delta, rows, columns), divergence, mask)
        gradient += (gamma * scale)[:, None] * (by_factual + by_shifted)
        if logits_ptr is not None:
            residual = tile - load_tile((projected_ptr, num_rows, width, width), rows, columns)
            by_factual, by_shifted = _distance_gradients(tile, -2.0 * beta * residual, inter_divergence, mask)
            gradient += (gamma * inter_scale)[:, None] * (by_factual + (1.0 - 2.0 * beta) * by_shifted)
            projected_grad = (projected_grad_ptr, num_rows, width, width)
            store_tile(projected_grad, rows, columns, -2.0 * inter_scale[:, None] * residual)
        store_tile((features_grad_ptr, num_rows, width, width), rows, columns, gradient)
