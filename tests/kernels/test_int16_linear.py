"""The linear layer in 16-bit integers, against float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cpns.kernels.int16_linear.api import LIBRARY, Int16Linear

pytestmark = pytest.mark.skipif(bool(LIBRARY.obstacle), reason="needs AVX2 and gcc")


def layer_of(weight, bias=None):
    linear = nn.Linear(*weight.T.shape, bias=False)
    linear.weight, linear.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return Int16Linear(linear)


def errors(inputs, weight):
    """Return each product's error, as a share of the product of its two rows' lengths."""
    found, inputs, weight = layer_of(weight)(inputs), inputs.double(), weight.double()
    return (found - inputs @ weight.T).abs() / torch.outer(inputs.norm(dim=1), weight.norm(dim=1))


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_any_scale_of_a_row_give_the_products_of_float64(seed):
    torch.manual_seed(seed)
    rows, (columns, width) = int(torch.randint(1, 600, ())), (32 * torch.randint(1, 9, (2,))).tolist()
    inputs, weight = (torch.randn(n, width) * 10 ** (3 * torch.randn(n, 1)) for n in (rows, columns))
    # An ordinary error is 1 / (32,766 √6) = 1.2·10⁻⁵.
    assert errors(inputs, weight).max() < 1e-4


@pytest.mark.parametrize("width", [32, 3072])
def test_nothing_overflows_where_rows_are_parallel_or_have_one_entry(width):
    single = torch.eye(width)[[0, width // 2]]  # Strassen adds and subtracts the two halves of rows
    kinds = torch.cat([torch.ones(1, width), single, single.sum(0, keepdim=True)])
    kinds = torch.cat([kinds, -kinds])
    torch.manual_seed(0)
    inputs, weight = (kinds[torch.randint(len(kinds), (n,))] for n in (600, 640))
    assert errors(inputs, weight).max() < 2e-3  # equal entries all round the same way


def test_it_rounds_less_than_bf16():
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(50, 768), torch.randn(64, 768), 30 * torch.randn(64)
    exact = F.linear(inputs.double(), weight.double(), bias.double())
    in_bf16 = F.linear(inputs.bfloat16().double(), weight.bfloat16().double(), bias.double())
    assert (layer_of(weight, bias)(inputs) - exact).norm() < (in_bf16 - exact).norm() / 5


def test_a_rows_result_depends_on_no_other_row_and_on_no_layout():
    torch.manual_seed(0)
    layer, inputs = layer_of(torch.randn(96, 64), torch.randn(96)), torch.randn(64, 100, 3).permute(2, 1, 0)
    alone = torch.stack([layer(row.clone()) for row in inputs.flatten(0, 1)]).view(3, 100, 96)
    assert torch.equal(layer(inputs), alone) and torch.equal(layer(inputs[1]), alone[1])
    assert layer(inputs[:0]).shape == (0, 100, 96)


def test_threads_change_nothing():
    layer, inputs = layer_of(torch.randn(96, 64)), torch.randn(600, 64)
    threads, outputs = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            outputs.append(layer(inputs))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*outputs)


def test_a_row_of_zeros_gives_the_bias_and_one_that_is_not_finite_spoils_only_itself():
    layer, inputs = layer_of(torch.randn(32, 32), torch.randn(32)), torch.randn(12, 32)
    expected = layer(inputs)
    inputs[0], inputs[1, 3], inputs[2, 20] = 0, torch.nan, -torch.inf
    outputs = layer(inputs)
    assert torch.equal(outputs[0], layer.bias) and not outputs[1:3].isfinite().any()
    assert torch.equal(outputs[3:], expected[3:])


def test_what_the_kernel_would_misread_is_refused():
    with pytest.raises(ValueError, match="widths that 32 divides"):
        Int16Linear(nn.Linear(48, 32))
    layer = Int16Linear(nn.Linear(32, 32))
    with pytest.raises(ValueError, match="takes fp32"):
        layer(torch.zeros(2, 32, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="invalid for input"):
        layer(torch.zeros(2, 64))
