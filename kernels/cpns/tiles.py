"""Device functions that the forward and backward CPNS kernels share.

A *matrix* is the tuple (pointer, height, width, row stride), with unit column stride. Tiles are read as fp32
and are 0 outside their matrix.

Both risks set one *group* of a head's outputs, first ≤ k < last, against the others: the label in the intra
head, the new classes in the main head. With `inside` and `outside` the log-sum-exps of the two sides, the
group's log-odds is m = inside − outside, its probability is sigmoid(m), and

    ∂m/∂logit_k = exp(logit_k − inside) in the group, −exp(logit_k − outside) elsewhere.

That vector is the *slope*. A *split* is the tuple (first, last, inside, outside), each per row.

A batch has few rows, so a program that took whole rows would leave most of a GPU idle and walk through every
class alone. Each pass is therefore cut into *phases*, one launch each, in which a program computes one tile.
Its ids are the tile's row, the tile's column and the *part*, and what one phase writes the next can read.
"""

import triton
import triton.language as tl

# One tensor-core instruction is 16 rows high; taller blocks would only leave more multiprocessors idle.
BLOCK_ROWS = tl.constexpr(16)
BLOCK_COLUMNS = tl.constexpr(64)  # Of classes or of features.
# The numbers that the forward pass keeps for each row and part; see `store_statistics`.
NUM_STATISTICS = tl.constexpr(8)
# Stands in for −∞ where a difference of two of them must not be NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def dense(pointer: tl.tensor, index: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Matrix number `index` of a contiguous [·, height, width] array."""
    return pointer + index * height.to(tl.int64) * width, height, width, width


@triton.jit
def own_tile(matrix: tl.tuple) -> tl.tuple:
    """This program's rows and columns, and whether they touch `matrix`: a grid covers its largest part."""
    top, left = tl.program_id(0) * BLOCK_ROWS, tl.program_id(1) * BLOCK_COLUMNS
    inside = (top < matrix[1]) & (left < matrix[2])
    return top + tl.arange(0, BLOCK_ROWS), left + tl.arange(0, BLOCK_COLUMNS), inside


@triton.jit
def load_labels(labels_ptr: tl.tensor, rows: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    return tl.load(labels_ptr + rows, mask=rows < num_rows, other=-1).to(tl.int32)


@triton.jit
def _locate(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    pointer, height, width, stride = matrix
    pointers = pointer + rows.to(tl.int64)[:, None] * stride + columns[None, :]
    return pointers, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    pointers, mask = _locate(matrix, rows, columns)
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_tile(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor) -> None:
    pointers, mask = _locate(matrix, rows, columns)
    tl.store(pointers, tile, mask=mask)


@triton.jit
def _round_to_tf32(tile: tl.tensor) -> tl.tensor:
    # Tensor cores would cut the low 13 bits off, which shrinks every product. The carry would turn a
    # NaN into a zero, so NaNs go round it.
    bits = (tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tile == tile, bits.to(tl.float32, bitcast=True), tile)


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """total + left · right on tensor cores.

    Half-precision features get TF32 operands: fp16's digits with fp32's range, so that neither tiny
    probabilities nor a loss scale leave it. (Triton's interpreter also miscomputes bf16 products.) fp32
    features get three TF32 products, which together have fp32's accuracy.
    """
    if PRECISE:
        total = tl.dot(left, right, total, input_precision="tf32x3")
    else:
        total = tl.dot(_round_to_tf32(left), _round_to_tf32(right), total, input_precision="tf32")
    return total


@triton.jit
def to_classes(
    source: tl.tuple, weight: tl.tuple, rows: tl.tensor, classes: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """A tile of source · weightᵀ, for source [B, d] and weight [classes, d]."""
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, weight[2], BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        weight_tile = tl.trans(load_tile(weight, classes, columns))
        total = _add_product(total, load_tile(source, rows, columns), weight_tile, PRECISE)
    return total


@triton.jit
def to_features(
    source: tl.tuple, weight: tl.tuple, rows: tl.tensor, columns: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """A tile of source · weight, for source [B, classes] and weight [classes, d]."""
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, weight[1], BLOCK_COLUMNS):
        classes = start + tl.arange(0, BLOCK_COLUMNS)
        source_tile = load_tile(source, rows, classes)
        total = _add_product(total, source_tile, load_tile(weight, classes, columns), PRECISE)
    return total


@triton.jit
def to_weights(
    left: tl.tuple, right: tl.tuple, classes: tl.tensor, columns: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """A tile of leftᵀ · right, for left [n, classes] and right [n, d]."""
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, left[1], BLOCK_COLUMNS):
        rows = start + tl.arange(0, BLOCK_COLUMNS)
        left_tile = tl.trans(load_tile(left, rows, classes))
        total = _add_product(total, left_tile, load_tile(right, rows, columns), PRECISE)
    return total


@triton.jit
def slope_tile(logits: tl.tuple, split: tl.tuple, rows: tl.tensor, classes: tl.tensor) -> tl.tensor:
    first, last, inside, outside = split
    in_group = (classes[None, :] >= first[:, None]) & (classes[None, :] < last[:, None])
    exponent = load_tile(logits, rows, classes) - tl.where(in_group, inside[:, None], outside[:, None])
    size = tl.exp(tl.where((classes < logits[2])[None, :], exponent, LOWEST))
    return tl.where(in_group, size, -size)


@triton.jit
def slope_to_features(
    logits: tl.tuple,
    split: tl.tuple,
    weight: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """A tile of slope · weight: the gradient of the log-odds with respect to the head's input."""
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, weight[1], BLOCK_COLUMNS):
        classes = start + tl.arange(0, BLOCK_COLUMNS)
        slope = slope_tile(logits, split, rows, classes)
        total = _add_product(total, slope, load_tile(weight, classes, columns), PRECISE)
    return total


@triton.jit
def log_odds(split: tl.tuple) -> tl.tensor:
    return split[2] - split[3]


@triton.jit
def sigmoid(odds: tl.tensor) -> tl.tensor:
    """Unlike `tl.sigmoid`, this never overflows on the way."""
    small = tl.exp(-tl.abs(odds))
    return tl.where(odds >= 0, 1.0, small) / (1.0 + small)


@triton.jit
def cost(odds: tl.tensor, LOG_SURROGATE: tl.constexpr) -> tl.tensor:
    """φ, the cost of an event that should not happen: −log(1 − q), or its probability q."""
    if LOG_SURROGATE:
        small = tl.exp(-tl.abs(odds))
        # 1 + small would round a tiny term away; two terms of the series keep it.
        log1p = tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
        value = tl.maximum(odds, 0.0) + log1p
    else:
        value = sigmoid(odds)
    return value


@triton.jit
def cost_derivative(odds: tl.tensor, LOG_SURROGATE: tl.constexpr) -> tl.tensor:
    derivative = sigmoid(odds)
    if not LOG_SURROGATE:
        derivative *= sigmoid(-odds)
    return derivative


@triton.jit
def store_statistics(
    statistics: tl.tuple,
    rows: tl.tensor,
    factual: tl.tuple,
    shifted: tl.tuple,
    divergence: tl.tuple,
    share: tl.tensor,
) -> None:
    """Keep two splits, the triple (lse c, lse c̄, D(c, c̄)), and each row's share of its mean."""
    pointer, _, num_rows, stride = statistics
    values = (
        factual[2],
        factual[3],
        shifted[2],
        shifted[3],
        divergence[0],
        divergence[1],
        divergence[2],
        share,
    )
    for index in tl.static_range(NUM_STATISTICS):
        tl.store(pointer + index * stride + rows, values[index], mask=rows < num_rows)


@triton.jit
def _load_statistic(statistics: tl.tuple, rows: tl.tensor, index: tl.constexpr) -> tl.tensor:
    pointer, _, num_rows, stride = statistics
    return tl.load(pointer + index * stride + rows, mask=rows < num_rows, other=0.0)


@triton.jit
def load_statistics(statistics: tl.tuple, rows: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """Return the last four arguments of `store_statistics`."""
    factual = (first, last, _load_statistic(statistics, rows, 0), _load_statistic(statistics, rows, 1))
    shifted = (first, last, _load_statistic(statistics, rows, 2), _load_statistic(statistics, rows, 3))
    divergence = (
        _load_statistic(statistics, rows, 4),
        _load_statistic(statistics, rows, 5),
        _load_statistic(statistics, rows, 6),
    )
    return factual, shifted, divergence, _load_statistic(statistics, rows, 7)
