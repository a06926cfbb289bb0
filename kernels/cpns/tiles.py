"""Device functions that the forward and backward CPNS kernels share.

A *matrix* is the tuple (pointer, height, width, row stride), with unit column stride. Tiles are read as fp32
and are 0 outside their matrix.

Both risks set one *group* of a head's outputs, first ≤ k < last, against the others: the label in the intra
head, the new classes in the main head. With `inside` and `outside` the log-sum-exps of the two sides, the
group's log-odds is m = inside − outside, its probability is sigmoid(m), and

    ∂m/∂logit_k = exp(logit_k − inside) in the group, −exp(logit_k − outside) elsewhere.

That vector is the *slope*. A *split* is the tuple (first, last, inside, outside), each per row.

A batch has few rows, so a program that took whole rows would leave most of a GPU idle and walk through every
class alone. Most programs therefore compute one tile of a product.
"""

import triton
import triton.language as tl

# One tensor-core instruction is 16 rows high; taller blocks would only leave more multiprocessors idle.
BLOCK_ROWS = tl.constexpr(16)
BLOCK_COLUMNS = tl.constexpr(64)  # The width of a product's tile, in classes or in features.
BLOCK_DEPTH = tl.constexpr(64)  # How much of its sum a product takes in one step.
WIDE_COLUMNS = tl.constexpr(256)  # The width of a tile that enters no product.
# What the forward pass keeps for each row and part, as a [NUM_STATISTICS, B] array: the last two entries of
# either split, the triple (lse c, lse c̄, D(c, c̄)), and the row's share of its mean.
FACTUAL, SHIFTED, DIVERGENCE, SHARE = tl.constexpr(0), tl.constexpr(2), tl.constexpr(4), tl.constexpr(7)
NUM_STATISTICS = tl.constexpr(8)
# Stands in for −∞ where a difference of two of them must not be NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def dense(pointer: tl.tensor, index: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Matrix number `index` of a contiguous [·, height, width] array."""
    return pointer + index * height.to(tl.int64) * width, height, width, width


@triton.jit
def block(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices in block number `index`."""
    return index * SIZE + tl.arange(0, SIZE)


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
    # ".cg" reads from L2, which all multiprocessors share, so it also serves what other programs wrote.
    return tl.load(pointers, mask=mask, other=0.0, cache_modifier=".cg").to(tl.float32)


@triton.jit
def load_label_rows(head: tl.tuple, labels: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of the head's row for each label. A negative label gets zeros."""
    return load_tile(head, tl.where(labels >= 0, labels, head[1]), columns)


@triton.jit
def store_tile(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor) -> None:
    pointers, mask = _locate(matrix, rows, columns)
    tl.store(pointers, tile, mask=mask)


@triton.jit
def load_vector(matrix: tl.tuple, index: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Some entries of one row of an fp32 matrix."""
    pointer, _, width, stride = matrix
    return tl.load(pointer + index * stride + columns, mask=columns < width, other=0.0, cache_modifier=".cg")


@triton.jit
def store_vector(matrix: tl.tuple, index: tl.tensor, columns: tl.tensor, vector: tl.tensor) -> None:
    pointer, _, width, stride = matrix
    tl.store(pointer + index * stride + columns, vector, mask=columns < width)


@triton.jit
def _round_to_tf32(tile: tl.tensor) -> tl.tensor:
    # Tensor cores would cut the low 13 bits off, which shrinks every product. In 2¹³·x + x, fp32 rounds
    # those bits of x away, and taking 2¹³·x off again is exact (Veltkamp's splitting). A NaN stays one.
    return tl.fma(tile, -8192.0, tile * 8193.0)


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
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
def to_features(
    source: tl.tuple, weight: tl.tuple, rows: tl.tensor, columns: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """A tile of source · weight, for source [B, classes] and weight [classes, d]."""
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, weight[1], BLOCK_DEPTH):
        classes = start + tl.arange(0, BLOCK_DEPTH)
        source_tile = load_tile(source, rows, classes)
        total = add_product(total, source_tile, load_tile(weight, classes, columns), PRECISE)
    return total


@triton.jit
def to_weights(
    left: tl.tuple, right: tl.tuple, classes: tl.tensor, columns: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """A tile of leftᵀ · right, for left [n, classes] and right [n, d]."""
    total = tl.zeros((classes.shape[0], BLOCK_COLUMNS), tl.float32)
    for start in range(0, left[1], BLOCK_DEPTH):
        rows = start + tl.arange(0, BLOCK_DEPTH)
        left_tile = tl.trans(load_tile(left, rows, classes))
        total = add_product(total, left_tile, load_tile(right, rows, columns), PRECISE)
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
    for start in range(0, weight[1], BLOCK_DEPTH):
        classes = start + tl.arange(0, BLOCK_DEPTH)
        slope = slope_tile(logits, split, rows, classes)
        total = add_product(total, slope, load_tile(weight, classes, columns), PRECISE)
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
def load_divergence(statistics: tl.tuple, rows: tl.tensor) -> tl.tuple:
    """Return lse c, lse c̄ and D(c, c̄)."""
    return (
        load_vector(statistics, DIVERGENCE, rows),
        load_vector(statistics, DIVERGENCE + 1, rows),
        load_vector(statistics, DIVERGENCE + 2, rows),
    )


@triton.jit
def load_split(statistics: tl.tuple, index: tl.constexpr, rows: tl.tensor, group: tl.tuple) -> tl.tuple:
    """Return the FACTUAL or the SHIFTED split of the group (first, last)."""
    return group[0], group[1], load_vector(statistics, index, rows), load_vector(statistics, index + 1, rows)


@triton.jit
def new_classes(num_old: tl.tensor, num_classes: tl.tensor) -> tl.tuple:
    """The main head's group (first, last), which is the same in every row."""
    zeros = tl.zeros((BLOCK_ROWS,), tl.int32)
    return zeros + num_old, zeros + num_classes
