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
code takes gq − p·gq as (gq − gq_j) − q·gq. Both gq_j = A_j·gΔ and q·gq = Δ·gΔ are sums over features, so a
tile of gz needs no other tile of gq.

Inter part: L = w·[λ·risk + γD + ‖sg c − c̃‖²], where δ = −2β(c − sg c̃), c̄ = c + δ, ō = o + Uδ.

    gō = wλ·φ'(m̄)·t̄ on a new row, 0 on an old one
    go = gō − wλ·φ'(−m)·t on a new row, wλ·φ'(m)·t on an old one
    gc = −2β·Uᵀgō + wγ·((1 − 2β)·∂D/∂c̄ + ∂D/∂c)
    gc̃ = −2w·(c − c̃)                            gU = gō·δᵀ

gz needs a sum over all features, and gc and gA then sum it over all classes and over all rows. The pass
therefore has two *phases*, one launch each. Without hold_delta, gΔ is a sum over all classes too, and takes a
launch before them. A program computes one tile of one of these:

    DELTA_PHASE     gΔ
    LOGITS_PHASE    gz, gz̄ and q  |  gc̃, and all of gc but Aᵀ(gz + gz̄)  |  gō and go
    INPUTS_PHASE    gA and ga  |  gU  |  gc
"""

import triton
import triton.language as tl

from cpns.kernels.cpns.tiles import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    BLOCK_ROWS,
    FACTUAL,
    NUM_STATISTICS,
    SHARE,
    SHIFTED,
    WIDE_COLUMNS,
    add_product,
    block,
    cost_derivative,
    dense,
    load_divergence,
    load_label_rows,
    load_labels,
    load_split,
    load_tile,
    load_vector,
    log_odds,
    new_classes,
    sigmoid,
    slope_tile,
    slope_to_features,
    store_tile,
    to_features,
    to_weights,
)

DELTA_PHASE, LOGITS_PHASE, INPUTS_PHASE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
WEIGHT_ROWS = tl.constexpr(32)  # The height of a tile of gA or gU.
# gA is one product of two stacks: gz + gz̄, gz̄ and q, each [B, J], and c, Δ and gΔ, each [B, d].
NUM_FACTORS = tl.constexpr(3)


@triton.jit
def _distance_gradients(
    tile: tl.tensor, shift_tile: tl.tensor, divergence: tl.tuple, in_width: tl.tensor
) -> tl.tuple:
    """Return tiles of ∂D/∂c and ∂D/∂c̄."""
    log_total, shifted_log_total, distance = divergence
    mask = in_width[None, :]
    softmax = tl.exp(tl.where(mask, tile - log_total[:, None], float("-inf")))
    shifted_softmax = tl.exp(tl.where(mask, tile + shift_tile - shifted_log_total[:, None], float("-inf")))
    log_ratio = (shifted_log_total - log_total)[:, None] - shift_tile
    return softmax * (log_ratio - distance[:, None]), shifted_softmax - softmax


@triton.jit
def _row_scale(statistics: tl.tuple, rows: tl.tensor, upstream: tl.tensor) -> tl.tensor:
    """Return w."""
    return upstream * load_vector(statistics, SHARE, rows)


@triton.jit
def _delta_grad_tile(
    intra: tl.tuple,
    rows: tl.tensor,
    labels: tl.tensor,
    columns: tl.tensor,
    weights: tl.tuple,
    LOG_SURROGATE: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    """Write a tile of gΔ without hold_delta."""
    features, head, _, shifted_logits, delta, statistics, _, feature_factors_ptr = intra
    upstream, risk_weight, gamma = weights
    scale = _row_scale(statistics, rows, upstream)
    shifted = load_split(statistics, SHIFTED, rows, (labels, labels + 1))
    shifted_scale = scale * risk_weight * cost_derivative(log_odds(shifted), LOG_SURROGATE)
    gradient = shifted_scale[:, None] * slope_to_features(
        shifted_logits, shifted, head, rows, columns, PRECISE
    )
    tile, delta_tile = load_tile(features, rows, columns), load_tile(delta, rows, columns)
    by_shifted = _distance_gradients(tile, delta_tile, load_divergence(statistics, rows), columns < head[2])[
        1
    ]
    gradient += (gamma * scale)[:, None] * by_shifted
    store_tile(dense(feature_factors_ptr, 2, features[1], features[2]), rows, columns, gradient)


@triton.jit
def _centred_error_grad(
    intra: tl.tuple,
    rows: tl.tensor,
    labels: tl.tensor,
    classes: tl.tensor,
    distance_scale: tl.tensor,
    HOLD_DELTA: tl.constexpr,
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """A tile of gq − p·gq."""
    features, head, _, _, delta, statistics, _, feature_factors_ptr = intra
    divergence = load_divergence(statistics, rows)
    error_grad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    at_label = tl.zeros((BLOCK_ROWS,), tl.float32)  # gq_j
    along_error = tl.zeros((BLOCK_ROWS,), tl.float32)  # q·gq
    # With its own num_stages, a loop also fetches ahead what enters no product, here A_j.
    for start in tl.range(0, head[2], BLOCK_DEPTH, num_stages=3):
        columns = start + tl.arange(0, BLOCK_DEPTH)
        delta_tile = load_tile(delta, rows, columns)
        if HOLD_DELTA:
            tile = load_tile(features, rows, columns)
            by_shifted = _distance_gradients(tile, delta_tile, divergence, columns < head[2])[1]
            delta_grad = distance_scale[:, None] * by_shifted
        else:
            delta_grad = load_tile(dense(feature_factors_ptr, 2, features[1], features[2]), rows, columns)
        error_grad = add_product(error_grad, delta_grad, tl.trans(load_tile(head, classes, columns)), PRECISE)
        at_label += tl.sum(load_label_rows(head, labels, columns) * delta_grad, 1)
        along_error += tl.sum(delta_tile * delta_grad, 1)
    beyond_label = tl.where(classes[None, :] == labels[:, None], 0.0, error_grad - at_label[:, None])
    return beyond_label - along_error[:, None]


@triton.jit
def _intra_logits_tile(
    intra: tl.tuple,
    rows: tl.tensor,
    labels: tl.tensor,
    classes: tl.tensor,
    weights: tl.tuple,
    LOG_SURROGATE: tl.constexpr,
    HOLD_DELTA: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    """Write a tile of gz + gz̄, of gz̄ and of q."""
    _, _, logits, shifted_logits, _, statistics, class_factors_ptr, _ = intra
    upstream, risk_weight, gamma = weights
    scale = _row_scale(statistics, rows, upstream)
    centred = _centred_error_grad(intra, rows, labels, classes, gamma * scale, HOLD_DELTA, PRECISE)
    factual = load_split(statistics, FACTUAL, rows, (labels, labels + 1))
    shifted = load_split(statistics, SHIFTED, rows, (labels, labels + 1))
    slope = slope_tile(logits, factual, rows, classes)
    error = -sigmoid(-log_odds(factual))[:, None] * slope
    probability = tl.where(classes[None, :] == labels[:, None], sigmoid(log_odds(factual))[:, None], error)
    shifted_scale = scale * risk_weight * cost_derivative(log_odds(shifted), LOG_SURROGATE)
    gradient = shifted_scale[:, None] * slope_tile(shifted_logits, shifted, rows, classes)
    store_tile(dense(class_factors_ptr, 1, logits[1], logits[2]), rows, classes, gradient)
    store_tile(dense(class_factors_ptr, 2, logits[1], logits[2]), rows, classes, error)

    gradient -= (scale * risk_weight * cost_derivative(-log_odds(factual), LOG_SURROGATE))[:, None] * slope
    gradient += probability * centred
    store_tile(dense(class_factors_ptr, 0, logits[1], logits[2]), rows, classes, gradient)


@triton.jit
def _intra_features_tile(
    intra: tl.tuple, rows: tl.tensor, columns: tl.tensor, weights: tl.tuple, HOLD_DELTA: tl.constexpr
) -> tl.tensor:
    """Write a tile of gA's factors c, Δ and gΔ, and return that of D_intra's direct part of gc."""
    features, _, _, _, delta, statistics, _, feature_factors_ptr = intra
    _, num_rows, width, _ = features
    upstream, _, gamma = weights
    scale = gamma * _row_scale(statistics, rows, upstream)[:, None]
    tile, delta_tile = load_tile(features, rows, columns), load_tile(delta, rows, columns)
    by_factual, by_shifted = _distance_gradients(
        tile, delta_tile, load_divergence(statistics, rows), columns < width
    )
    store_tile(dense(feature_factors_ptr, 0, num_rows, width), rows, columns, tile)
    store_tile(dense(feature_factors_ptr, 1, num_rows, width), rows, columns, delta_tile)
    if HOLD_DELTA:
        store_tile(dense(feature_factors_ptr, 2, num_rows, width), rows, columns, scale * by_shifted)
    return scale * (by_factual + by_shifted)


@triton.jit
def _inter_features_tile(
    inter: tl.tuple,
    projected_grad: tl.tuple,
    rows: tl.tensor,
    is_new: tl.tensor,
    columns: tl.tensor,
    weights: tl.tuple,
    LOG_SURROGATE: tl.constexpr,
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """Write a tile of gc̃, and return that of the inter part of gc."""
    features, projected, head, _, shifted_logits, shift, statistics, num_old = inter
    upstream, lam, gamma, beta = weights
    scale = _row_scale(statistics, rows, upstream)
    shifted = load_split(statistics, SHIFTED, rows, new_classes(num_old, head[1]))
    tile, shift_tile = load_tile(features, rows, columns), load_tile(shift, rows, columns)
    residual = tile - load_tile(projected, rows, columns)
    by_factual, by_shifted = _distance_gradients(
        tile, shift_tile, load_divergence(statistics, rows), columns < head[2]
    )
    store_tile(projected_grad, rows, columns, -2.0 * scale[:, None] * residual)
    gradient = (gamma * scale)[:, None] * (by_factual + (1.0 - 2.0 * beta) * by_shifted)

    necessity = tl.where(is_new, cost_derivative(log_odds(shifted), LOG_SURROGATE), 0.0)
    ascent = slope_to_features(shifted_logits, shifted, head, rows, columns, PRECISE)
    return gradient - (2.0 * beta * lam * scale * necessity)[:, None] * ascent


@triton.jit
def _inter_logits_tile(
    inter: tl.tuple,
    gradients: tl.tuple,
    rows: tl.tensor,
    is_new: tl.tensor,
    classes: tl.tensor,
    weights: tl.tuple,
    LOG_SURROGATE: tl.constexpr,
) -> None:
    """Write a tile of each of `gradients`, which are go and gō."""
    _, _, head, logits, shifted_logits, _, statistics, num_old = inter
    upstream, lam, _, _ = weights
    scale = lam * _row_scale(statistics, rows, upstream)
    factual = load_split(statistics, FACTUAL, rows, new_classes(num_old, head[1]))
    shifted = load_split(statistics, SHIFTED, rows, new_classes(num_old, head[1]))
    necessity = tl.where(is_new, cost_derivative(log_odds(shifted), LOG_SURROGATE), 0.0)
    shifted_grad = (scale * necessity)[:, None] * slope_tile(shifted_logits, shifted, rows, classes)
    sign = tl.where(is_new, -1.0, 1.0)
    factual_scale = scale * sign * cost_derivative(sign * log_odds(factual), LOG_SURROGATE)
    gradient = shifted_grad + factual_scale[:, None] * slope_tile(logits, factual, rows, classes)
    store_tile(gradients[0], rows, classes, gradient)
    store_tile(gradients[1], rows, classes, shifted_grad)


@triton.jit
def _intra_head_tile(
    intra: tl.tuple, gradients: tl.tuple, classes: tl.tensor, tile: tl.tensor, PRECISE: tl.constexpr
) -> None:
    """Write a tile of gA, and with the first tile of a row its part of ga. `gradients` points to the two."""
    features, head, _, _, _, _, class_factors_ptr, feature_factors_ptr = intra
    num_rows, num_intra, width = features[1], head[1], head[2]
    columns = block(tile, BLOCK_COLUMNS)
    left = (class_factors_ptr, num_rows * NUM_FACTORS, num_intra, num_intra)
    right = (feature_factors_ptr, num_rows * NUM_FACTORS, width, width)
    product = to_weights(left, right, classes, columns, PRECISE)
    store_tile((gradients[0], num_intra, width, width), classes, columns, product)
    if tile == 0:
        both_grads = dense(class_factors_ptr, 0, num_rows, num_intra)
        total = tl.zeros((WIDE_COLUMNS, WEIGHT_ROWS), tl.float32)
        for start in range(0, num_rows, WIDE_COLUMNS):
            total += load_tile(both_grads, start + tl.arange(0, WIDE_COLUMNS), classes)
        tl.store(gradients[1] + classes, tl.sum(total, 0), mask=classes < num_intra)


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
    partial_grad_ptr: tl.tensor,  # scratch: all of gc but Aᵀ(gz + gz̄) [B, d]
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
    """`op` gives each phase's grid. Its longest programs have the lowest ids, which a GPU starts first."""
    features = (features_ptr, num_rows, width, width)
    head = (intra_weight_ptr, num_intra, width, width)
    partial_grad = (partial_grad_ptr, num_rows, width, width)
    intra_part = (
        features,
        head,
        dense(intra_logits_ptr, 0, num_rows, num_intra),
        dense(intra_logits_ptr, 1, num_rows, num_intra),
        dense(shifts_ptr, 0, num_rows, width),
        (statistics_ptr, NUM_STATISTICS, num_rows, num_rows),
        class_factors_ptr,
        feature_factors_ptr,
    )
    if logits_ptr is not None:
        shift = dense(shifts_ptr, 1, num_rows, width)
        shifted_logits_grad = (shifted_logits_grad_ptr, num_rows, num_classes, num_classes)
        inter_part = (
            features,
            (projected_ptr, num_rows, width, width),
            (new_weight_ptr, num_classes, width, new_weight_stride),
            (logits_ptr, num_rows, num_classes, num_classes),
            (shifted_logits_ptr, num_rows, num_classes, num_classes),
            shift,
            (statistics_ptr + NUM_STATISTICS * num_rows, NUM_STATISTICS, num_rows, num_rows),
            num_old,
        )
    feature_tiles = tl.cdiv(width, BLOCK_COLUMNS)

    if PHASE == INPUTS_PHASE:
        index, tile = tl.program_id(0) // feature_tiles, tl.program_id(0) % feature_tiles
        columns = block(tile, BLOCK_COLUMNS)
        intra_blocks = tl.cdiv(num_intra, WEIGHT_ROWS)
        weight_blocks = intra_blocks + tl.cdiv(num_classes, WEIGHT_ROWS)
        if index < intra_blocks:
            head_grads = (intra_weight_grad_ptr, intra_bias_grad_ptr)
            _intra_head_tile(intra_part, head_grads, block(index, WEIGHT_ROWS), tile, PRECISE)
        elif index >= weight_blocks:
            rows = block(index - weight_blocks, BLOCK_ROWS)
            gradient = load_tile(partial_grad, rows, columns)
            gradient += to_features(
                dense(class_factors_ptr, 0, num_rows, num_intra), head, rows, columns, PRECISE
            )
            store_tile((features_grad_ptr, num_rows, width, width), rows, columns, gradient)
        elif logits_ptr is not None:
            classes = block(index - intra_blocks, WEIGHT_ROWS)
            product = to_weights(shifted_logits_grad, shift, classes, columns, PRECISE)
            store_tile((new_weight_grad_ptr, num_classes, width, width), classes, columns, product)
    else:
        rows, tile = block(tl.program_id(0), BLOCK_ROWS), tl.program_id(1)
        labels = load_labels(labels_ptr, rows, num_rows)
        upstream = tl.load(upstream_ptr)
        intra_weights, inter_weights = (upstream, intra, gamma), (upstream, lam, gamma, beta)
        intra_tiles = tl.cdiv(num_intra, BLOCK_COLUMNS)
        if PHASE == DELTA_PHASE:
            columns = block(tile, BLOCK_COLUMNS)
            _delta_grad_tile(intra_part, rows, labels, columns, intra_weights, LOG_SURROGATE, PRECISE)
        elif tile < intra_tiles:
            classes = block(tile, BLOCK_COLUMNS)
            _intra_logits_tile(
                intra_part, rows, labels, classes, intra_weights, LOG_SURROGATE, HOLD_DELTA, PRECISE
            )
        elif tile < intra_tiles + feature_tiles:
            columns = block(tile - intra_tiles, BLOCK_COLUMNS)
            gradient = _intra_features_tile(intra_part, rows, columns, intra_weights, HOLD_DELTA)
            if logits_ptr is not None:
                projected_grad = (projected_grad_ptr, num_rows, width, width)
                gradient += _inter_features_tile(
                    inter_part,
                    projected_grad,
                    rows,
                    labels >= 0,
                    columns,
                    inter_weights,
                    LOG_SURROGATE,
                    PRECISE,
                )
            store_tile(partial_grad, rows, columns, gradient)
        elif logits_ptr is not None:
            logits_grads = ((logits_grad_ptr, num_rows, num_classes, num_classes), shifted_logits_grad)
            classes = block(tile - intra_tiles - feature_tiles, BLOCK_COLUMNS)
            _inter_logits_tile(
                inter_part, logits_grads, rows, labels >= 0, classes, inter_weights, LOG_SURROGATE
            )
