"""The forward CPNS kernel. `tiles` defines matrix, split, slope and φ.

B rows, d features, J intra outputs, K main outputs. With m the log-odds of the factual logits, m̄ that of the
counterfactual ones, and t the slope of z:

    intra   z = Ac + a    Δ = Aᵀ(p − e_j) = −sigmoid(−m)·Aᵀt    z̄ = z + AΔ    risk = φ(−m) + φ(m̄)
    inter   δ = −2β(c − c̃)    ō = o + Uδ    risk = φ(−m) + φ(m̄) on a new row, φ(m) on an old one

The pass is one launch. Each block of rows has these programs:

    intra   one for each tile of classes: that tile of z, and its term of the sum Aᵀt
    inter   one for each tile of classes: that tile of ō; and one for all that needs no product

The last of a part's programs to finish goes on alone. It adds up Δ and computes z̄ in the intra part, and in
either part computes the rows' terms. The last of those programs then sums the terms over all rows. `counters`
says how a program knows that it is the last. Every sum is taken from memory in a fixed order, so it does not
matter which program that is.

With ε, Δ and δ start as directions, and get their length from a search. They are constants from there on, so
the backward kernel serves them with β = γ = 0.

The threads of a program do not always read the elements that they wrote, so a barrier lies between the two.
"""

import triton
import triton.language as tl

from cpns.kernels.cpns.counters import finishes_last
from cpns.kernels.cpns.reference import BISECTIONS, LONGEST_STEP
from cpns.kernels.cpns.tiles import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    BLOCK_ROWS,
    DIVERGENCE,
    FACTUAL,
    LOWEST,
    NUM_STATISTICS,
    SHARE,
    SHIFTED,
    WIDE_COLUMNS,
    add_product,
    block,
    cost,
    dense,
    load_label_rows,
    load_labels,
    load_split,
    load_tile,
    load_vector,
    log_odds,
    new_classes,
    sigmoid,
    store_tile,
    store_vector,
)

# The rows of `terms` [NUM_TERMS, B]: the fields of CpnsTerms after the loss, in order. What both parts
# compute lies in pairs, the inter value directly after the intra one.
_RISK = tl.constexpr(0)
_DISTANCE = tl.constexpr(2)
_PROJECTION = tl.constexpr(4)
_INDICATOR = tl.constexpr(5)
_PNS = tl.constexpr(7)
NUM_TERMS = tl.constexpr(9)

_BISECTIONS, _LONGEST_STEP = tl.constexpr(BISECTIONS), tl.constexpr(LONGEST_STEP)


@triton.jit
def _reciprocal(count: tl.tensor) -> tl.tensor:
    return tl.where(count > 0, 1.0, 0.0) / tl.where(count > 0, count, 1.0)


@triton.jit
def _new_share(batch: tl.tuple, labels: tl.tensor, new_count_ptr: tl.tensor) -> tl.tensor:
    """Each row's share of a mean over the new rows. `batch` is (the pointer to all labels, B)."""
    if new_count_ptr is None:
        counts = tl.zeros((WIDE_COLUMNS,), tl.float32)
        for start in range(0, batch[1], WIDE_COLUMNS):
            counts += tl.where(
                load_labels(batch[0], start + tl.arange(0, WIDE_COLUMNS), batch[1]) >= 0, 1.0, 0.0
            )
        count = tl.sum(counts)
    else:
        count = tl.load(new_count_ptr).to(tl.float32)
    return tl.where(labels >= 0, _reciprocal(count), 0.0)


@triton.jit
def _row_share(num_rows: tl.tensor, row_count_ptr: tl.tensor) -> tl.tensor:
    """Each row's share of a mean over all rows."""
    count = num_rows if row_count_ptr is None else tl.load(row_count_ptr)
    return tl.zeros((BLOCK_ROWS,), tl.float32) + _reciprocal(count.to(tl.float32))


@triton.jit
def _extend_sum_exp(peak: tl.tensor, total: tl.tensor, tile: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Add a tile to a running Σ exp(x − peak). Also return the old sum's factor and the tile's terms."""
    tile = tl.where(mask, tile, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(tile, 1))
    decay = tl.exp(peak - new_peak)
    terms = tl.exp(tile - new_peak[:, None])
    return new_peak, total * decay + tl.sum(terms, 1), decay, terms


@triton.jit
def _split_logits(logits: tl.tuple, rows: tl.tensor, group: tl.tuple) -> tl.tuple:
    """Return the split, and whether the group holds a logit above all others."""
    first, last = group
    inside_peak = tl.full(rows.shape, LOWEST, tl.float32)
    outside_peak = tl.full(rows.shape, LOWEST, tl.float32)
    inside_total = tl.zeros(rows.shape, tl.float32)
    outside_total = tl.zeros(rows.shape, tl.float32)
    for start in range(0, logits[2], WIDE_COLUMNS):
        classes = start + tl.arange(0, WIDE_COLUMNS)
        tile = tl.where((classes < logits[2])[None, :], load_tile(logits, rows, classes), float("-inf"))
        in_group = (classes[None, :] >= first[:, None]) & (classes[None, :] < last[:, None])
        new_inside = tl.maximum(inside_peak, tl.max(tl.where(in_group, tile, LOWEST), 1))
        new_outside = tl.maximum(outside_peak, tl.max(tl.where(in_group, LOWEST, tile), 1))
        terms = tl.exp(tile - tl.where(in_group, new_inside[:, None], new_outside[:, None]))
        inside_total *= tl.exp(inside_peak - new_inside)
        inside_total += tl.sum(tl.where(in_group, terms, 0.0), 1)
        outside_total *= tl.exp(outside_peak - new_outside)
        outside_total += tl.sum(tl.where(in_group, 0.0, terms), 1)
        inside_peak, outside_peak = new_inside, new_outside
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
    for start in range(0, features[2], WIDE_COLUMNS):
        columns = start + tl.arange(0, WIDE_COLUMNS)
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
def _resize(features: tl.tuple, shift: tl.tuple, rows: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    """Apply the reference's `bounded_step` to `shift` in place, and return each row's factor."""
    squares = tl.zeros(rows.shape, tl.float32)
    shift_squares = tl.zeros(rows.shape, tl.float32)
    for start in range(0, features[2], WIDE_COLUMNS):
        columns = start + tl.arange(0, WIDE_COLUMNS)
        tile, shift_tile = load_tile(features, rows, columns), load_tile(shift, rows, columns)
        squares += tl.sum(tile * tile, 1)
        shift_squares += tl.sum(shift_tile * shift_tile, 1)
    stride = _LONGEST_STEP * tl.sqrt(squares) / tl.maximum(tl.sqrt(shift_squares), 1e-12)
    scale = tl.zeros(rows.shape, tl.float32)
    for _ in range(_BISECTIONS):
        stride *= 0.5
        distance = _divergence(features, shift, rows, (scale + stride)[:, None])[2]
        scale += tl.where(distance <= epsilon, stride, 0.0)
    tl.debug_barrier()
    for start in range(0, features[2], WIDE_COLUMNS):
        columns = start + tl.arange(0, WIDE_COLUMNS)
        store_tile(shift, rows, columns, scale[:, None] * load_tile(shift, rows, columns))
    tl.debug_barrier()
    return scale


@triton.jit
def _apply_head(
    base: tl.tuple,
    source: tl.tuple,
    head: tl.tuple,
    rows: tl.tensor,
    classes: tl.tensor,
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """A tile of base + source · headᵀ."""
    base_tile = load_tile(base, rows, classes)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, head[2], BLOCK_DEPTH):
        columns = start + tl.arange(0, BLOCK_DEPTH)
        head_tile = tl.trans(load_tile(head, classes, columns))
        total = add_product(total, load_tile(source, rows, columns), head_tile, PRECISE)
    return base_tile + total


@triton.jit
def _store_split(statistics: tl.tuple, index: tl.constexpr, rows: tl.tensor, split: tl.tuple) -> None:
    store_vector(statistics, index, rows, split[2])
    store_vector(statistics, index + 1, rows, split[3])


@triton.jit
def _store_divergence(
    features: tl.tuple, shift: tl.tuple, statistics: tl.tuple, rows: tl.tensor
) -> tl.tensor:
    """Keep the triple of `_divergence` for the backward pass, and return the distance."""
    divergence = _divergence(features, shift, rows, 1.0)
    for index in tl.static_range(3):
        store_vector(statistics, DIVERGENCE + index, rows, divergence[index])
    return divergence[2]


@triton.jit
def _intra_tile(
    intra: tl.tuple,
    bias: tl.tuple,
    rows: tl.tensor,
    labels: tl.tensor,
    tile: tl.tensor,
    PRECISE: tl.constexpr,
) -> None:
    """Write a tile of z, the peak of its rivals k ≠ j, and their Σ exp(z_k − peak)·A_k."""
    features, head, logits, _, _, _, peaks, partials_ptr = intra
    classes = block(tile, BLOCK_COLUMNS)
    logits_tile = _apply_head(bias, features, head, rows, classes, PRECISE)
    store_tile(logits, rows, classes, logits_tile)

    is_rival = (classes < head[1])[None, :] & (classes[None, :] != labels[:, None])
    rivals = tl.where(is_rival, logits_tile, float("-inf"))
    peak = tl.maximum(tl.max(rivals, 1), LOWEST)
    store_vector(peaks, tile, rows, peak)
    weights = tl.exp(rivals - peak[:, None])
    partial = dense(partials_ptr, tile, features[1], features[2])
    for start in range(0, head[2], BLOCK_DEPTH):
        columns = start + tl.arange(0, BLOCK_DEPTH)
        zeros = tl.zeros((BLOCK_ROWS, BLOCK_DEPTH), tl.float32)
        store_tile(
            partial, rows, columns, add_product(zeros, weights, load_tile(head, classes, columns), PRECISE)
        )


@triton.jit
def _combine_delta(intra: tl.tuple, rows: tl.tensor, factual: tl.tuple, miss: tl.tensor) -> None:
    """Write Δ = miss·(Σ exp(z_k − outside)·A_k − A_j), from the partial sums over the rivals k."""
    features, head, _, _, delta, _, peaks, partials_ptr = intra
    labels, _, _, outside = factual
    for start in range(0, head[2], WIDE_COLUMNS):
        columns = start + tl.arange(0, WIDE_COLUMNS)
        total = -load_label_rows(head, labels, columns)
        for tile in range(peaks[1]):
            partial = load_tile(dense(partials_ptr, tile, features[1], features[2]), rows, columns)
            total += tl.exp(load_vector(peaks, tile, rows) - outside)[:, None] * partial
        store_tile(delta, rows, columns, miss[:, None] * total)
    tl.debug_barrier()


@triton.jit
def _finish_intra(
    intra: tl.tuple,
    terms: tl.tuple,
    rows: tl.tensor,
    labels: tl.tensor,
    share: tl.tensor,
    epsilon: tl.tensor,
    LOG_SURROGATE: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    """Write Δ, z̄, and the rows' intra terms."""
    features, head, logits, shifted_logits, delta, statistics, _, _ = intra
    group = (labels, labels + 1)
    factual, wins = _split_logits(logits, rows, group)
    miss = tl.where(labels >= 0, sigmoid(-log_odds(factual)) if epsilon is None else 1.0, 0.0)  # 1 − p_j
    _combine_delta(intra, rows, factual, miss)
    if epsilon is not None:
        _resize(features, delta, rows, epsilon)
    distance = _store_divergence(features, delta, statistics, rows)
    for start in range(0, head[1], BLOCK_COLUMNS):
        classes = start + tl.arange(0, BLOCK_COLUMNS)
        store_tile(shifted_logits, rows, classes, _apply_head(logits, delta, head, rows, classes, PRECISE))
    tl.debug_barrier()
    shifted, still_wins = _split_logits(shifted_logits, rows, group)

    # A single output has no necessity term, and its other terms are 0.
    share = tl.where(head[1] > 1, share, 0.0)
    # Raising on a label beyond the head would need the CPU; a NaN is the loudest signal left.
    share = tl.where(labels < head[1], share, float("nan"))
    _store_split(statistics, FACTUAL, rows, factual)
    _store_split(statistics, SHIFTED, rows, shifted)
    store_vector(statistics, SHARE, rows, share)
    odds, shifted_odds = log_odds(factual), log_odds(shifted)
    store_vector(terms, _RISK, rows, share * (cost(-odds, LOG_SURROGATE) + cost(shifted_odds, LOG_SURROGATE)))
    store_vector(terms, _DISTANCE, rows, share * distance)
    store_vector(terms, _INDICATOR, rows, share * (tl.where(wins, 0.0, 1.0) + tl.where(still_wins, 1.0, 0.0)))
    store_vector(terms, _PNS, rows, share * (sigmoid(odds) - sigmoid(shifted_odds)))


@triton.jit
def _inter_rows(
    inter: tl.tuple,
    terms: tl.tuple,
    rows: tl.tensor,
    share: tl.tensor,
    num_old: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.tensor,
) -> None:
    """Write all that needs no product: δ, the split of o, and the rows' distance and projection error."""
    features, projected, _, logits, _, shift, statistics, lengths = inter
    projection = tl.zeros((BLOCK_ROWS,), tl.float32)
    for start in range(0, features[2], WIDE_COLUMNS):
        columns = start + tl.arange(0, WIDE_COLUMNS)
        direction = load_tile(projected, rows, columns) - load_tile(features, rows, columns)
        projection += tl.sum(direction * direction, 1)
        store_tile(shift, rows, columns, 2.0 * beta * direction if epsilon is None else direction)
    tl.debug_barrier()
    if epsilon is not None:
        store_vector(lengths, 0, rows, _resize(features, shift, rows, epsilon))
    store_vector(terms, _DISTANCE + 1, rows, share * _store_divergence(features, shift, statistics, rows))
    store_vector(terms, _PROJECTION, rows, share * projection)
    _store_split(statistics, FACTUAL, rows, _split_logits(logits, rows, new_classes(num_old, logits[2]))[0])
    store_vector(statistics, SHARE, rows, share)


@triton.jit
def _inter_tile(
    inter: tl.tuple,
    rows: tl.tensor,
    tile: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.tensor,
    PRECISE: tl.constexpr,
) -> None:
    """Write a tile of ō. With ε the length of δ is not yet known, and the tile is of U(c̃ − c)."""
    features, projected, head, logits, shifted_logits, _, _, _ = inter
    classes = block(tile, BLOCK_COLUMNS)
    if epsilon is None:
        logits_tile = load_tile(logits, rows, classes)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, head[2], BLOCK_DEPTH):
        columns = start + tl.arange(0, BLOCK_DEPTH)
        direction = load_tile(projected, rows, columns) - load_tile(features, rows, columns)
        total = add_product(total, direction, tl.trans(load_tile(head, classes, columns)), PRECISE)
    if epsilon is None:
        total = logits_tile + 2.0 * beta * total
    store_tile(shifted_logits, rows, classes, total)


@triton.jit
def _finish_inter(
    inter: tl.tuple,
    terms: tl.tuple,
    rows: tl.tensor,
    is_new: tl.tensor,
    new_share: tl.tensor,
    num_old: tl.tensor,
    epsilon: tl.tensor,
    LOG_SURROGATE: tl.constexpr,
) -> None:
    """Write the rows' inter terms that need ō."""
    _, _, _, logits, shifted_logits, _, statistics, lengths = inter
    share = load_vector(statistics, SHARE, rows)
    if epsilon is not None:
        length = load_vector(lengths, 0, rows)[:, None]
        for start in range(0, logits[2], WIDE_COLUMNS):
            classes = start + tl.arange(0, WIDE_COLUMNS)
            tile = load_tile(logits, rows, classes) + length * load_tile(shifted_logits, rows, classes)
            store_tile(shifted_logits, rows, classes, tile)
        tl.debug_barrier()
    group = new_classes(num_old, logits[2])
    factual = load_split(statistics, FACTUAL, rows, group)
    shifted = _split_logits(shifted_logits, rows, group)[0]
    _store_split(statistics, SHIFTED, rows, shifted)

    odds, shifted_odds = log_odds(factual), log_odds(shifted)
    necessity = tl.where(is_new, cost(shifted_odds, LOG_SURROGATE), 0.0)
    store_vector(
        terms, _RISK + 1, rows, share * (cost(tl.where(is_new, -odds, odds), LOG_SURROGATE) + necessity)
    )
    failures = tl.where((odds > 0) != is_new, 1.0, 0.0) + tl.where((shifted_odds > 0) & is_new, 1.0, 0.0)
    store_vector(terms, _INDICATOR + 1, rows, share * failures)
    store_vector(terms, _PNS + 1, rows, new_share * (sigmoid(odds) - sigmoid(shifted_odds)))


@triton.jit
def _sum_terms(
    terms: tl.tuple, weights: tl.tuple, loss_ptr: tl.tensor, report_ptr: tl.tensor, HAS_INTER: tl.constexpr
) -> None:
    """Write each term's sum over the rows, and the loss."""
    intra, lam, gamma = weights
    index = tl.arange(0, 16)
    totals = tl.zeros((16, WIDE_COLUMNS), tl.float32)
    for start in range(0, terms[2], WIDE_COLUMNS):
        totals += load_tile(terms, index, start + tl.arange(0, WIDE_COLUMNS))
    report = tl.sum(totals, 1)
    if not HAS_INTER:  # No program wrote the inter terms.
        is_intra = (index == _RISK) | (index == _DISTANCE) | (index == _INDICATOR) | (index == _PNS)
        report = tl.where(is_intra, report, 0.0)
    tl.store(report_ptr + index, report, mask=index < NUM_TERMS)
    weight = tl.where(index < _DISTANCE, tl.where(index == _RISK, intra, lam), gamma)
    weighted = tl.where(index == _PROJECTION, report, weight * report)
    tl.store(loss_ptr, tl.sum(tl.where(index <= _PROJECTION, weighted, 0.0)))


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
    loss_ptr: tl.tensor,  # out: []
    report_ptr: tl.tensor,  # out: [NUM_TERMS]
    statistics_ptr: tl.tensor,  # out: [parts, NUM_STATISTICS, B]
    intra_logits_ptr: tl.tensor,  # out: z and z̄ [2, B, J]
    shifts_ptr: tl.tensor,  # out: Δ and δ [parts, B, d]
    shifted_logits_ptr: tl.tensor,  # out: ō [B, K]
    terms_ptr: tl.tensor,  # scratch: [NUM_TERMS, B], already divided by their counts
    peaks_ptr: tl.tensor,  # scratch: [intra tiles, B]
    partials_ptr: tl.tensor,  # scratch: [intra tiles, B, d]
    lengths_ptr: tl.tensor,  # scratch: with ε, the factor of c̃ − c in δ [B]
    counters_ptr: tl.tensor,  # zero before and after: one for the launch, then [row blocks, parts]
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
) -> None:
    """The grid is (row blocks, intra tiles), and an inter part adds 1 + its tiles to the second axis."""
    num_parts: tl.constexpr = 1 if logits_ptr is None else 2
    intra_tiles = tl.cdiv(num_intra, BLOCK_COLUMNS)
    features = (features_ptr, num_rows, width, width)
    terms = (terms_ptr, NUM_TERMS, num_rows, num_rows)
    intra_part = (
        features,
        (intra_weight_ptr, num_intra, width, width),
        dense(intra_logits_ptr, 0, num_rows, num_intra),
        dense(intra_logits_ptr, 1, num_rows, num_intra),
        dense(shifts_ptr, 0, num_rows, width),
        (statistics_ptr, NUM_STATISTICS, num_rows, num_rows),
        (peaks_ptr, intra_tiles, num_rows, num_rows),
        partials_ptr,
    )
    if logits_ptr is not None:
        inter_part = (
            features,
            (projected_ptr, num_rows, width, width),
            (new_weight_ptr, num_classes, width, new_weight_stride),
            (logits_ptr, num_rows, num_classes, num_classes),
            (shifted_logits_ptr, num_rows, num_classes, num_classes),
            dense(shifts_ptr, 1, num_rows, width),
            (statistics_ptr + NUM_STATISTICS * num_rows, NUM_STATISTICS, num_rows, num_rows),
            (lengths_ptr, 1, num_rows, num_rows),
        )

    # The intra programs have the longest way to go, and a GPU starts the lowest ids first.
    rows, tile = block(tl.program_id(0), BLOCK_ROWS), tl.program_id(1)
    is_intra = tile < intra_tiles
    if is_intra:
        bias = (intra_bias_ptr, num_rows, num_intra, 0)
        _intra_tile(intra_part, bias, rows, load_labels(labels_ptr, rows, num_rows), tile, PRECISE)
    elif logits_ptr is not None:
        if tile == intra_tiles:
            _inter_rows(inter_part, terms, rows, _row_share(num_rows, row_count_ptr), num_old, beta, epsilon)
        else:
            _inter_tile(inter_part, rows, tile - intra_tiles - 1, beta, epsilon, PRECISE)

    counter_ptr = counters_ptr + 1 + tl.program_id(0) * num_parts + tl.where(is_intra, 0, 1)
    if finishes_last(counter_ptr, tl.where(is_intra, intra_tiles, tl.num_programs(1) - intra_tiles)):
        labels = load_labels(labels_ptr, rows, num_rows)
        new_share = _new_share((labels_ptr, num_rows), labels, new_count_ptr)
        if is_intra:
            share = tl.where(intra != 0, new_share, 0.0)
            _finish_intra(intra_part, terms, rows, labels, share, epsilon, LOG_SURROGATE, PRECISE)
        elif logits_ptr is not None:
            _finish_inter(inter_part, terms, rows, labels >= 0, new_share, num_old, epsilon, LOG_SURROGATE)
        if finishes_last(counters_ptr, tl.num_programs(0) * num_parts):
            _sum_terms(terms, (intra, lam, gamma), loss_ptr, report_ptr, logits_ptr is not None)
