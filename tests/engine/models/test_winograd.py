"""Which layers take Winograd's convolution, and in which form."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cpns.engine.models.backbones import build_extractor
from cpns.engine.models.winograd import winograd_forward
from cpns.engine.runtime.choices import resolve_runtime
from cpns.kernels.native import NativeLibrary
from cpns.kernels.winograd import op
from support import CPU, tiny_config


def relative_error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.fixture(params=["kernel", "no gcc", "AVX-512"])
def has_kernel(request, monkeypatch):
    if request.param == "kernel" and op.LIBRARY.obstacle:
        pytest.skip(op.LIBRARY.obstacle)
    capabilities = dict(torch.cpu.get_capabilities()) | {"avx512_f": request.param == "AVX-512"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    if request.param == "no gcc":
        monkeypatch.setenv("PATH", "")
        monkeypatch.setattr(op, "LIBRARY", NativeLibrary(Path(op.__file__).with_name("op.c")))
    return request.param == "kernel"


@pytest.mark.parametrize(
    ("options", "shape", "takers"),
    [
        ({}, (16, 16), "kernel reference"),
        ({"out_channels": 40}, (16, 16), "reference"),
        ({}, (16, 8), "kernel"),
        ({}, (14, 14), "kernel"),
        ({}, (64, 2), ""),
        ({"out_channels": 16}, (16, 16), ""),
        ({"stride": 2}, (16, 16), ""),
        ({"dilation": 2}, (16, 16), ""),
        ({"groups": 2}, (16, 16), ""),
        ({"padding": "same"}, (16, 16), ""),
        ({"padding_mode": "reflect"}, (16, 16), ""),
        ({"kernel_size": 5}, (16, 16), ""),
    ],
)
def test_each_layer_takes_a_form_that_serves_it(has_kernel, options, shape, takers):
    layer = nn.Conv2d(64, **{"out_channels": 64, "kernel_size": 3, "padding": 1} | options)
    images = torch.randn(8, 64, *shape)
    assert relative_error(winograd_forward(layer, images), deepcopy(layer).double()(images.double())) < 1e-5
    # The counter sees the reference's products, and nothing of the kernel.
    share = flops(lambda: winograd_forward(layer, images)) / flops(lambda: layer(images))
    assert (share == 0) == (has_kernel and "kernel" in takers)
    assert share == 0 or (share < 1) == ("reference" in takers)


def test_the_log_says_once_why_the_kernel_is_missing(has_kernel, caplog):
    layer, images = nn.Conv2d(64, 64, 3, padding=1), torch.randn(8, 64, 16, 16)
    with caplog.at_level("INFO", "cpns"):
        for _ in range(2):
            winograd_forward(layer, images)
    is_missed = not has_kernel and not torch.cpu.get_capabilities()["avx512_f"]
    assert [op.LIBRARY.obstacle in message for message in caplog.messages] == [True] * is_missed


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
