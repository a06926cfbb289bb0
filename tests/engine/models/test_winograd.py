"""Winograd's convolution against PyTorch's direct one in float64."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from cpns.engine.models.backbones import build_extractor
from cpns.engine.models.winograd import winograd_conv2d, winograd_forward
from cpns.engine.runtime.choices import resolve_runtime
from support import CPU, tiny_config


def relative_error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
@pytest.mark.parametrize(("count", "side"), [(1, 4), (5, 8), (3, 12), (37, 16)])  # the last is two chunks
def test_the_result_and_both_gradients_are_the_direct_ones(count, side, dtype, limit):
    torch.manual_seed(side)
    inputs = [
        torch.randn(shape).double().requires_grad_() for shape in [(count, 5, side, side), (7, 5, 3, 3)]
    ]
    direction = torch.randn(count, 7, side, side).double()
    exact = F.conv2d(*inputs, padding=1)
    found = winograd_conv2d(*(each.to(dtype) for each in inputs)).double()
    assert relative_error(found, exact) < limit
    for pair in zip(*(torch.autograd.grad(each, inputs, direction) for each in (found, exact)), strict=True):
        assert relative_error(*pair) < limit


@pytest.mark.parametrize(
    ("options", "shape", "is_taken"),
    [
        ({}, (16, 16), True),
        ({"stride": 2}, (16, 16), False),
        ({"dilation": 2}, (16, 16), False),
        ({"groups": 2}, (16, 16), False),
        ({"padding": "same"}, (16, 16), False),
        ({"padding_mode": "reflect"}, (16, 16), False),
        ({"kernel_size": 5}, (16, 16), False),
        ({}, (16, 8), False),
        ({}, (14, 14), False),
    ],
)
def test_only_plain_layers_on_whole_tiles_take_it(options, shape, is_taken):
    layer = nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1} | options)
    images = torch.randn(8, 64, *shape)
    assert relative_error(winograd_forward(layer, images), deepcopy(layer).double()(images.double())) < 1e-5
    assert (flops(lambda: winograd_forward(layer, images)) < flops(lambda: layer(images))) == is_taken


@pytest.mark.parametrize(
    ("setting", "is_taken"),
    [("runtime.precision=fp32", True), ("runtime.precision=bf16", False), ("runtime.winograd=false", False)],
)
def test_a_cpu_takes_it_in_fp32_for_trained_and_frozen_extractors(setting, is_taken):
    config = tiny_config("model.backbone=convnet", "model.widths=[64,64]", "model.strides=[1,1]", setting)
    runtime, extractor = resolve_runtime(config, CPU, lambda: 0), build_extractor(config.model)
    images, frozen = torch.randn(16, 3, 8, 8), runtime.freeze([extractor])
    direct = flops(lambda: extractor(images))
    assert (flops(lambda: runtime.forward(full_batch=True)(extractor, images)) < direct) == is_taken
    assert (flops(lambda: frozen(images)) < direct) == is_taken
