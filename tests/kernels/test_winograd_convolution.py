"""Both forms of Winograd's convolution against PyTorch's direct one in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cpns.kernels.winograd import op, reference

needs_kernel = pytest.mark.skipif(bool(op.LIBRARY.obstacle), reason="needs AVX2 and gcc")


def derivatives(convolve, images, weight):
    """The result, both gradients of its squared length, and both gradients of theirs."""
    inputs = [images.detach().requires_grad_(), weight.detach().requires_grad_()]
    result = convolve(*inputs)
    first = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
    return [result, *first, *torch.autograd.grad(sum(each.square().mean() for each in first), inputs)]


def assert_direct(convolve, images, weight, limit):
    exact = derivatives(partial(F.conv2d, padding=1), images.double(), weight.double())
    for ours, theirs in zip(derivatives(convolve, images, weight), exact, strict=True):
        assert (ours - theirs).norm() < limit * theirs.norm()


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
@pytest.mark.parametrize(("count", "side"), [(1, 4), (5, 8), (3, 12), (37, 16)])  # the last is two chunks
def test_the_reference_is_the_direct_convolution(count, side, dtype, limit):
    torch.manual_seed(side)
    images, weight = torch.randn(count, 5, side, side, dtype=dtype), torch.randn(7, 5, 3, 3, dtype=dtype)
    assert_direct(reference.convolve, images, weight, limit)


@needs_kernel
@pytest.mark.parametrize("seed", range(16))
def test_the_kernel_is_the_direct_convolution_at_any_size_and_layout(seed):
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    (count, height, width), (inputs, outputs) = random.integers(1, 19, 3), 16 * random.integers(1, 4, 2)
    layout = torch.channels_last if seed % 2 else torch.contiguous_format
    images, weight = torch.randn(count, inputs, height, width), torch.randn(outputs, inputs, 3, 3)
    assert_direct(op.convolve, images.to(memory_format=layout), weight.to(memory_format=layout), 1e-5)


@needs_kernel
def test_an_image_does_not_depend_on_the_others_even_if_they_are_not_finite():
    images, weight = torch.randn(30, 16, 7, 9), torch.randn(32, 16, 3, 3)
    images[16], images[18] = torch.nan, torch.inf
    assert torch.equal(op.convolve(images, weight)[17:18], op.convolve(images[17:18], weight))


@needs_kernel
def test_the_number_of_threads_changes_no_bit():
    images, gradient, weight = torch.randn(30, 16, 7, 9), torch.randn(30, 32, 7, 9), torch.randn(32, 16, 3, 3)
    usual, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append([op.convolve(images, weight), op.correlate(images, gradient)])
    finally:
        torch.set_num_threads(usual)
    assert all(map(torch.equal, *found))


@needs_kernel
@pytest.mark.parametrize(
    ("operator", "other"), [(op.convolve, (32, 16, 3, 3)), (op.correlate, (2, 32, 5, 6))]
)
def test_the_operators_keep_pytorchs_rules(operator, other):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 16, 5, 6), other]]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(operator, inputs, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "weight", [torch.ones(8, 16, 3, 3), torch.ones(16, 32, 3, 3), torch.ones(16, 16, 3, 3).double()]
)
def test_the_kernel_refuses_what_would_make_it_read_other_memory(weight):
    with pytest.raises(ValueError, match="blocks of 16"):
        op.convolve(torch.ones(1, 16, 4, 4), weight)
