import pytest
import torch
from torch.nn import functional as F

from cpns.engine.models.backbones import build_extractor
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.models.pruning import add_masks, compact
from support import tiny_config

CASES = {
    "resnet18": (["model.backbone=resnet18"], None, 17),
    "with pooling": (["model.backbone=resnet18", "model.stem=standard"], None, 17),
    "resnet32": (["model.backbone=resnet32"], None, 31),
    "odd widths": (["model.widths=[5,12]"], None, 2),
    "pruned": (["model.backbone=resnet18"], lambda extractor: compact(add_masks(extractor, 0.83)), 17),
    "masked": (["model.backbone=resnet32"], lambda extractor: add_masks(extractor, 0.5), 0),
    "signed": (["model.backbone=resnet18"], lambda extractor: extractor.drop_last_relu(), 0),
    "signed convnet": ([], lambda extractor: extractor.drop_last_relu(), 0),
}


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float64, 1e-12),
        *(
            pytest.param("cuda", dtype, tolerance, marks=pytest.mark.gpu)
            for dtype, tolerance in ((torch.float32, 3e-3), (torch.float16, 5e-3), (torch.bfloat16, 3e-2))
        ),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_a_fused_extractor_equals_its_float64_original(monkeypatch, case, device, dtype, tolerance):
    overrides, change, convolutions = CASES[case]
    calls = []
    if device == "cpu":  # cuDNN's two calls, as its documentation defines them

        def add_relu(x, weight, shortcut, alpha, bias, *geometry):
            calls.append(weight.shape)
            return (F.conv2d(x, weight, bias, *geometry) + alpha * shortcut).relu()

        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
        monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, 0, 1, *rest))
    torch.manual_seed(0)
    extractor = build_extractor(tiny_config(*overrides).model)
    for tensor in extractor.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.3 * torch.rand_like(tensor)
    extractor = (change(extractor) if change else extractor).to(device, torch.float64).eval()
    images = torch.randn(4, 3, 32, 32, dtype=torch.float64, device=device)
    stack = FrozenStack([extractor], dtype=dtype, memory_format=torch.channels_last, fold=True, fuse=True)
    (found,), expected = stack(images), extractor(images).mean((2, 3))
    assert (found - expected).norm() / expected.norm() < tolerance
    if device == "cpu":
        assert [(outputs % 8, inputs % 8) for outputs, inputs, *_ in calls] == [(0, 0)] * convolutions
