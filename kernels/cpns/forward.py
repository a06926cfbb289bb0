"""The forward CPNS kernel. `tiles` defines matrix, split, slope and φ.

B rows, d features, J intra outputs, K main outputs. With m the log-odds of the factual logits, m̄ that of the
counterfactual ones, and t the slope of z:

    intra   z = Ac + a    Δ = Aᵀ(p − e_j) = −sigmoid(−m)·Aᵀt    z̄ = z + AΔ    risk = φ(−m) + φ(m̄)
    inter   δ = −2β(c − c̃)    ō = o + Uδ    risk = φ(−m) + φ(m̄) on a new row, φ(m) on an old one

The phases, and what a program computes in each:

    phase   intra part        inter part
    0       a tile of z       a tile of δ
    1       a tile of Δ
    2       a tile of z̄       a tile of ō
    3       the terms of a few whole rows, in either part

With ε, phases 0 and 1 write only the directions of δ and Δ, and the phase RESIZING then gives whole rows
their length. They are constants from there on, so the backward kernel serves them with β = γ = 0.
"""

import triton
import triton.language as tl

from cpns.kernels.cpns.reference import BISECTIONS, LONGEST_STEP
from cpns.kernels.cpns.tiles import (
    BLOCK_COLUMNS,
    LOWEST,
    NUM_STATISTICS,
    cost,
    dense,
    load_labels,
    load_tile,
    log_odds,
    own_tile,
    sigmoid,
    slope_to_features,
    store_statistics,
    store_tile,
    to_classes,
)

# The rows of `values` [NUM_VALUES, B]: the loss of each part, then the other fields of CpnsTerms in order.
# What both parts compute lies in pairs, the inter value directly after the intra one.
_LOSS = tl.constexpr(0)
_RISK = tl.constexpr(2)
_DISTANCE = tl.constexpr(4)
_PROJECTION = tl.constexpr(6)
_INDICATOR = tl.constexpr(7)
_PNS = tl.constexpr(9)
NUM_LOSS_VALUES = 2
NUM_VALUES = 11

_BLOCK_LABELS = tl.constexpr(256)
# The last phase has no matrix product, and walks along whole rows. Flat tiles make that walk short.
TERM_ROWS = tl.constexpr(4)
_TERM_COLUMNS = tl.constexpr(256)
RESIZING = tl.constexpr(4)
_BISECTIONS, _LONGEST_STEP = tl.constexpr(BISECTIONS), tl.constexpr(LONGEST_STEP)


@triton.jit
def _reciprocal(count: tl.tensor) -> tl.tensor:
    return tl.where(count > 0, 1.0, 0.0) / tl.where(count > 0, count, 1.0)


@triton.jit
def _count_new_rows(labels_ptr: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    counts = tl.zeros((_BLOCK_LABELS,), tl.float32)
    for start in range(0, num_rows, _BLOCK_LABELS):
        rows = start + tl.arange(0, _BLOCK_LABELS)
        counts += tl.where(tl.load(labels_ptr + rows, mask=rows < num_rows, other=-1) >= 0, 1.0, 0.0)
    return tl.sum(counts)


@triton.jit
def _extend_sum_exp(peak: tl.tensor, total: tl.tensor, tile: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Add a tile to a running Σ exp(x − peak). Also return the old sum's factor and the tile's terms."""
    tile = tl.where(mask, tile, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(tile, 1))
    decay = tl.exp(peak - new_peak)
    terms = tl.exp(tile - new_peak[:, None])
    return new_peak, total * decay + tl.sum(terms, 1), decay, terms


@triton.jit
def _split_logits(
    logits: tl.tuple, rows: tl.tensor, first: tl.tensor, last: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Return the split, and whether the group holds a logit above all others."""
    inside_peak = tl.full(rows.shape, LOWEST, tl.float32)
    outside_peak = tl.full(rows.shape, LOWEST, tl.float32)
    inside_total = tl.zeros(rows.shape, tl.float32)
    outside_total = tl.zeros(rows.shape, tl.float32)
    for start in range(0, logits[2], COLUMNS):
        classes = start + tl.arange(0, COLUMNS)
        tile = load_tile(logits, rows, classes)
        in_group = (classes[None, :] >= first[:, None]) & (classes[None, :] < last[:, None])
        elsewhere = (classes < logits[2])[None, :] & ~in_group
        inside_peak, inside_total = _extend_sum_exp(inside_peak, inside_total, tile, in_group)[:2]
        outside_peak, outside_total = _extend_sum_exp(outside_peak, outside_total, tile, elsewhere)[:2]
    # An empty side (an old row's label, the rivals of a single output) stays at LOWEST.
    inside = inside_peak + tl.log(tl.where(inside_total == 0, 1.0, inside_total))
    outside = outside_peak + tl.log(tl.where(outside_total == 0, 1.0, outside_total))
    return (first, last, inside, outside), inside_peak > outside_peak


@triton.jit
def _divergence(features: tl.tuple, shift: tl.tuple, rows: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Return lse c, lse c̄ and D(c, c̄) = lse c̄ − lse c − Σ σ(c)·(c̄ − c), for c̄ = c + scale·shift."""
    peak = tl.full(rows.shape, LOWEST, tl.float32)
    shifted_peak = tl.full(rows.shape, LOWEST, tl.float32)
    total = tl.zeros(rows.shape, tl.float32)
    shifted_total = tl.zeros(rows.shape, tl.float32)
    weighted_shift = tl.zeros(rows.shape, tl.float32)
    for start in range(0, features[2], _TERM_COLUMNS):
        columns = start + tl.arange(0, _TERM_COLUMNS)
        mask = (columns < features[2])[None, :]
        tile = load_tile(features, rows, columns)
        shift_tile = scale * load_tile(shift, rows, columns)
        peak, total, decay, terms = _extend_sum_exp(peak, total, tile, mask)
        weighted_shift = weighted_shift * decay + tl.sum(terms * shift_tile, 1)
        shifted_peak, shifted_total = _extend_sum_exp(shifted_peak, shifted_total, tile + shift_tile, mask)[
            :2
        ]
    # D is far smaller than either log-sum-exp, so the peaks cancel before anything is added to them.
    distance = (shifted_peak - peak) + tl.log(shifted_total / total) - weighted_shift / total
    return peak + tl.log(total), shifted_peak + tl.log(shifted_total), distance


@triton.jit
def _resize(features: tl.tuple, shift: tl.tuple, rows: tl.tensor, epsilon: tl.tensor) -> None:
    """The reference's `bounded_step`, in place."""
    squares = tl.zeros(rows.shape, tl.float32)
    shift_squares = tl.zeros(rows.shape, tl.float32)
    for start in range(0, features[2], _TERM_COLUMNS):
        columns = start + tl.arange(0, _TERM_COLUMNS)
        tile, shift_tile = load_tile(features, rows, columns), load_tile(shift, rows, columns)
        squares += tl.sum(tile * tile, 1)
        shift_squares += tl.sum(shift_tile * shift_tile, 1)
    stride = _LONGEST_STEP * tl.sqrt(squares) / tl.maximum(tl.sqrt(shift_squares), 1e-12)
    scale = tl.zeros(rows.shape, tl.float32)
    for _ in range(_BISECTIONS):
        stride *= 0.5
        distance = _divergence(features, shift, rows, (scale + stride)[:, None])[2]
        scale += tl.where(distance <= epsilon, stride, 0.0)
    for start in range(0, features[2], _TERM_COLUMNS):
        columns = start + tl.arange(0, _TERM_COLUMNS)
        store_tile(shift, rows, columns, scale[:, None] * load_tile(shift, rows, columns))


@triton.jit
def _apply_head(
    result: tl.tuple,
    base: tl.tuple,
    source: tl.tuple,
    weight: tl.tuple,
    PRECISE: tl.constexpr,
) -> None:
    """Write this program's tile of result = base + source · weightᵀ."""
    rows, classes, inside = own_tile(result)
    if inside:
        product = to_classes(source, weight, rows, classes, PRECISE)
        store_tile(result, rows, classes, load_tile(base, rows, classes) + product)


@triton.jit
def _store_value(values: tl.tuple, index: tl.tensor, rows: tl.tensor, value: tl.tensor) -> None:
    pointer, num_rows = values
    tl.store(pointer + index * num_rows + rows, value, mask=rows < num_rows)


# The batch size and the class counts change from task to task; specialising on them would recompile.
@triton.jit(do_not_specialize=["num_rows", "num_intra", "num_classes", "num_old"])
def cpns_forward_kernel(
    features_ptr: tl.tensor,  # c [B, d]
    intra_weight_ptr: tl.tensor,  # A [J, d]
    intra_bias_ptr: tl.tensor,  # a [J]
    labels_ptr: tl.tensor,  # j [B]
    logits_ptr: tl.tensor,  # o [B, K]; this and the next two are None without an inter part
    new_weight_ptr: tl.tensor,  # U [K, d]
    projected_ptr: tl.tensor,  # c̃ [B, d]
    new_count_ptr: tl.tensor,  # or None
    row_count_ptr: tl.tensor,  # or None
    values_ptr: tl.tensor,  # out: [NUM_VALUES, B], already divided by their counts
    statistics_ptr: tl.tensor,  # out: [2, NUM_STATISTICS, B]
    intra_logits_ptr: tl.tensor,  # out: z and z̄ [2, B, J]
    shifts_ptr: tl.tensor,  # out: Δ and δ [2, B, d]
    shifted_logits_ptr: tl.tensor,  # out: ō [B, K]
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
    epsilon: tl.tensor,  # or None
    LOG_SURROGATE: tl.constexpr,
    PRECISE: tl.constexpr,
    PHASE: tl.constexpr,
) -> None:
    part = tl.program_id(2)
    features = (features_ptr, num_rows, width, width)
    shift = dense(shifts_ptr, part, num_rows, width)
    head = (intra_weight_ptr, num_intra, width, width)
    intra_logits = dense(intra_logits_ptr, 0, num_rows, num_intra)
    shifted_intra_logits = dense(intra_logits_ptr, 1, num_rows, num_intra)
    if logits_ptr is not None:
        logits = (logits_ptr, num_rows, num_classes, num_classes)
        shifted_logits = (shifted_logits_ptr, num_rows, num_classes, num_classes)
        projected = (projected_ptr, num_rows, width, width)
        new_weight = (new_weight_ptr, num_classes, width, new_weight_stride)

    if PHASE == 0:
        if part == 0:
            _apply_head(intra_logits, (intra_bias_ptr, num_rows, num_intra, 0), features, head, PRECISE)
        elif logits_ptr is not None:
            rows, columns, _ = own_tile(shift)
            residual = load_tile(features, rows, columns) - load_tile(projected, rows, columns)
            store_tile(shift, rows, columns, (-2.0 * beta if epsilon is None else -1.0) * residual)
    elif PHASE == 1:
        rows, columns, _ = own_tile(shift)
        labels = load_labels(labels_ptr, rows, num_rows)
        split = _split_logits(intra_logits, rows, labels, labels + 1, BLOCK_COLUMNS)[0]
        miss = tl.where(labels >= 0, sigmoid(-log_odds(split)) if epsilon is None else 1.0, 0.0)  # 1 − p_j
        ascent = slope_to_features(intra_logits, split, head, rows, columns, PRECISE)
        store_tile(shift, rows, columns, -miss[:, None] * ascent)
    elif PHASE == RESIZING:
        _resize(features, shift, tl.program_id(0) * TERM_ROWS + tl.arange(0, TERM_ROWS), epsilon)
    elif PHASE == 2:
        if part == 0:
            _apply_head(shifted_intra_logits, intra_logits, shift, head, PRECISE)
        elif logits_ptr is not None:
            _apply_head(shifted_logits, logits, shift, new_weight, PRECISE)
    else:
        rows = tl.program_id(0) * TERM_ROWS + tl.arange(0, TERM_ROWS)
        statistics = (statistics_ptr + part * NUM_STATISTICS * num_rows, NUM_STATISTICS, num_rows, num_rows)
        labels = load_labels(labels_ptr, rows, num_rows)
        is_new = labels >= 0
        if new_count_ptr is None:
            new_count = _count_new_rows(labels_ptr, num_rows)
        else:
            new_count = tl.load(new_count_ptr).to(tl.float32)
        new_share = tl.where(is_new, _reciprocal(new_count), 0.0)

        zero = tl.zeros((TERM_ROWS,), tl.float32)
        loss, risk, distance, projection, indicator, pns = zero, zero, zero, zero, zero, zero
        if part == 0:
            factual, wins = _split_logits(intra_logits, rows, labels, labels + 1, _TERM_COLUMNS)
            shifted, still_wins = _split_logits(shifted_intra_logits, rows, labels, labels + 1, _TERM_COLUMNS)
            divergence = _divergence(features, shift, rows, 1.0)

            # A single output has no necessity term, and its other terms are 0.
            share = tl.where((intra != 0) & (num_intra > 1), new_share, 0.0)
            # Raising on a label beyond the head would need the CPU; a NaN is the loudest signal left.
            share = tl.where(labels < num_intra, share, float("nan"))
            store_statistics(statistics, rows, factual, shifted, divergence, share)
            odds, shifted_odds = log_odds(factual), log_odds(shifted)
            risk = share * (cost(-odds, LOG_SURROGATE) + cost(shifted_odds, LOG_SURROGATE))
            distance = share * divergence[2]
            indicator = share * (tl.where(wins, 0.0, 1.0) + tl.where(still_wins, 1.0, 0.0))
            pns = share * (sigmoid(odds) - sigmoid(shifted_odds))
            loss = intra * risk + gamma * distance
        elif logits_ptr is not None:
            for start in range(0, width, _TERM_COLUMNS):
                columns = start + tl.arange(0, _TERM_COLUMNS)
                residual = load_tile(features, rows, columns) - load_tile(projected, rows, columns)
                projection += tl.sum(residual * residual, 1)
            first = tl.zeros((TERM_ROWS,), tl.int32) + num_old
            last = tl.zeros((TERM_ROWS,), tl.int32) + num_classes
            factual = _split_logits(logits, rows, first, last, _TERM_COLUMNS)[0]
            shifted = _split_logits(shifted_logits, rows, first, last, _TERM_COLUMNS)[0]
            divergence = _divergence(features, shift, rows, 1.0)

            row_count = num_rows if row_count_ptr is None else tl.load(row_count_ptr)
            share = zero + _reciprocal(row_count.to(tl.float32))
            store_statistics(statistics, rows, factual, shifted, divergence, share)
            odds, shifted_odds = log_odds(factual), log_odds(shifted)
            necessity = tl.where(is_new, cost(shifted_odds, LOG_SURROGATE), 0.0)
            risk = share * (cost(tl.where(is_new, -odds, odds), LOG_SURROGATE) + necessity)
            distance = share * divergence[2]
            projection *= share
            wrong = tl.where((odds > 0) != is_new, 1.0, 0.0)
            indicator = share * (wrong + tl.where((shifted_odds > 0) & is_new, 1.0, 0.0))
            pns = new_share * (sigmoid(odds) - sigmoid(shifted_odds))
            loss = lam * risk + gamma * distance + projection

        values = (values_ptr, num_rows)
        _store_value(values, _LOSS + part, rows, loss)
        _store_value(values, _RISK + part, rows, risk)
        _store_value(values, _DISTANCE + part, rows, distance)
        _store_value(values, _INDICATOR + part, rows, indicator)
        _store_value(values, _PNS + part, rows, pns)
        if part == 1:
            _store_value(values, _PROJECTION, rows, projection)
