"""A timm backbone that is tuned for the CPU gives the features of the plain one."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cpns.configs.errors import UserError
from cpns.engine.models import cpu_inference
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.cpu_inference import PointwiseLinear, tuned_for_cpu
from cpns.engine.models.pretrained import TimmBackbone
from cpns.kernels import int16_linear
from cpns.kernels.int16_linear.api import LIBRARY, Int16Linear
from cpns.kernels.native import NativeLibrary
from frozen import train_on, write_photos
from support import checkpoint_of

timm = pytest.importorskip("timm")
VIT = ("model.backbone=timm/test_vit", "model.pretrained=false", "data.image_size=32")
needs_int16 = pytest.mark.skipif(bool(LIBRARY.obstacle), reason="needs AVX2 and gcc")


def extractor_of(name, **options):
    backbone = TimmBackbone("test_vit", 64, fetch_weights=False, native_pooling=True)
    backbone.model = timm.create_model(name, num_classes=0, **options)
    torch.manual_seed(0)
    for weight in backbone.parameters():  # a new model's blocks add next to nothing to their input
        weight.data += 0.1 * torch.randn_like(weight)
    return Extractor([backbone], backbone.model.num_features).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"img_size": 64}),
        ("test_vit", {"img_size": 64, "init_values": 0.5, "reg_tokens": 2, "qkv_bias": False}),
        ("test_vit", {"img_size": 64, "qk_norm": True}),
        ("test_vit", {"img_size": 64, "global_pool": "avg"}),
        ("test_vit", {"img_size": 64, "global_pool": "map"}),
        ("test_convnext", {}),
        ("eva02_tiny_patch14_224", {"img_size": 56, "depth": 2}),  # it reads its layers' weights itself
    ],
)
@torch.no_grad()
def test_the_features_are_those_of_float64_and_the_original_is_untouched(name, options, monkeypatch):
    monkeypatch.setattr(cpu_inference, "is_amd", lambda: True)
    extractor = extractor_of(name, **options)
    images, layout = torch.randn(3, 3, *[options.get("img_size", 64)] * 2), repr(extractor)
    tuned = tuned_for_cpu(extractor)
    exact = deepcopy(extractor).double()(images.double())
    torch.testing.assert_close(tuned(images).double(), exact, atol=2e-5, rtol=0)
    assert repr(extractor) == layout and nn.Linear not in map(type, tuned.modules())


@torch.no_grad()
def test_a_vits_last_block_applies_no_weight_to_the_patches():
    extractor, flops = extractor_of("test_vit", img_size=160, depth=1), []
    for model in (extractor, tuned_for_cpu(extractor)):
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 3, 160, 160))
        flops.append(counter.get_total_flops())
    block = extractor.layers[0].model.blocks[0]
    skipped = sum(layer.weight.numel() for layer in block.modules() if isinstance(layer, nn.Linear))
    assert flops[0] - flops[1] >= 2 * 98 * skipped  # of the 100 patches; the query's work is less than two


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@torch.no_grad()
def test_a_pointwise_layer_is_computed_by_onednn():
    layer = PointwiseLinear(nn.Linear(384, 64))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.randn(1, 257, 384))
    assert "aten::mkldnn_convolution" in {event.key for event in profile.key_averages()}


def test_a_run_stores_the_same_features_and_pads_only_to_a_small_batch(tmp_path, monkeypatch):
    data, sizes = write_photos(tmp_path / "data", "ant bee", range(5)), []
    train_on(data, tmp_path / "plain", *VIT, "method=ncm", "runtime.tune_timm=false")
    monkeypatch.setattr(cpu_inference, "_BATCH_PIXELS", 4 * 32**2)
    forward = cpu_inference.ClassTokenBlock.forward
    monkeypatch.setattr(
        cpu_inference.ClassTokenBlock, "forward", lambda block, x: sizes.append(len(x)) or forward(block, x)
    )
    train_on(data, tmp_path / "tuned", *VIT, "method=ncm", "eval.batch_size=32")
    assert sizes == [4, 4, 4]
    plain, tuned = (checkpoint_of(tmp_path / run)["features"]["values"] for run in ("plain", "tuned"))
    np.testing.assert_allclose(tuned, plain, atol=1e-5)


@needs_int16
def test_a_run_in_integers_stores_features_that_differ_only_by_rounding(tmp_path):
    data = write_photos(tmp_path / "data", "ant bee", range(5))
    for int16 in (False, True):
        train_on(data, tmp_path / str(int16), *VIT, "method=ncm", f"runtime.int16={int16}")
    plain, rounded = (checkpoint_of(tmp_path / run)["features"]["values"] for run in ("False", "True"))
    assert 1e-6 < (rounded - plain).norm() / plain.norm() < 1e-3
    assert json.loads((tmp_path / "True/results.json").read_bytes())["runtime"]["int16"]


@needs_int16
@torch.no_grad()
def test_a_layer_that_the_integer_kernel_cannot_take_stays_in_fp32():
    extractor, images = extractor_of("test_vit", img_size=64, mlp_ratio=1.25), torch.randn(2, 3, 64, 64)
    tuned = tuned_for_cpu(extractor, int16=True)
    block = tuned.layers[0].model.blocks[0]
    assert isinstance(block.attn.qkv, Int16Linear) and not isinstance(block.mlp.fc1, Int16Linear)
    torch.testing.assert_close(tuned(images), extractor(images), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ((*VIT, "runtime.precision=bf16"), "runtime.precision=fp32"),
        ((*VIT, "runtime.tune_timm=false"), "runtime.tune_timm=true"),
        (("model.backbone=convnet",), "only timm backbones"),
        (VIT, "needs gcc|no AVX2"),
    ],
)
def test_a_run_that_cannot_use_integers_says_why(tmp_path, monkeypatch, settings, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    unbuilt = NativeLibrary(Path(int16_linear.__file__).with_name("op.c"))
    monkeypatch.setattr("cpns.engine.runtime.choices.INT16_LIBRARY", unbuilt)
    data = write_photos(tmp_path / "data", "ant bee", range(5))
    with pytest.raises(UserError, match=f"runtime.int16=true cannot run: .*({cause})"):
        train_on(data, tmp_path / "run", *settings, "method=ncm", "runtime.int16=true")
