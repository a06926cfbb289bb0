import pytest
import torch
from torch.nn import functional as F

from cpns.engine.models.backbones import blocked_filters, blocked_images, build_extractor
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.models.pruning import add_masks, compact
from support import tiny_config

CASES = {
    "resnet18": (["model.backbone=resnet18"], None, 17),
    "with pooling": (["model.backbone=resnet18", "model.stem=standard"], None, 16),
    "resnet32": (["model.backbone=resnet32"], None, 31),
    "odd widths": (["model.widths=[5,12]"], None, 2),
    "pruned": (["model.backbone=resnet18"], lambda extractor: compact(add_masks(extractor, 0.83)), 17),
    "masked": (["model.backbone=resnet32"], lambda extractor: add_masks(extractor, 0.5), 0),
    "signed": (["model.backbone=resnet18"], lambda extractor: extractor.drop_last_relu(), 0),
    "signed convnet": ([], lambda extractor: extractor.drop_last_relu(), 0),
}


def stand_in_for_cudnn(monkeypatch):
    """Its two calls, as its documentation defines them. Returns the list of their weights' shapes."""
    calls = []

    def add_relu(x, weight, shortcut, alpha, bias, *geometry):
        calls.append(weight.shape)
        return (F.conv2d(x, weight, bias, *geometry) + alpha * shortcut).relu()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, 0, 1, *rest))
    return calls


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
    calls = stand_in_for_cudnn(monkeypatch) if device == "cpu" else []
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


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (9, 14), (32, 31)])
def test_a_stem_on_blocks_of_pixels_has_the_output_and_gradient_of_the_plain_one(size):
    images = torch.randn(2, 3, *size, dtype=torch.float64)
    weight = torch.randn(5, 3, 7, 7, dtype=torch.float64, requires_grad=True)
    found = F.conv2d(blocked_images(images), blocked_filters(weight))
    expected = F.conv2d(images, weight, stride=2, padding=3)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), weight) for each in (found, expected))
    )


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float64, 1e-12), pytest.param("cuda", torch.bfloat16, 3e-2, marks=pytest.mark.gpu)],
)
def test_extractors_that_share_their_stems_keep_their_own_features_and_order(
    monkeypatch, device, dtype, tolerance
):
    if device == "cpu":
        stand_in_for_cudnn(monkeypatch)
    model = tiny_config("model.backbone=resnet18", "model.stem=standard").model
    extractors = [build_extractor(model).to(device, torch.float64).eval() for _ in range(7)]
    for extractor in extractors:
        del extractor.layers[4:]
        extractor.width = 64
        extractor.layers[0].norm.running_mean.normal_(0, 0.3)
    extractors[5].drop_last_relu()  # so it cannot be fused, and parts the others
    images = torch.randn(3, 3, 30, 30, dtype=torch.float64, device=device)
    stack = FrozenStack(extractors, dtype=dtype, memory_format=torch.channels_last, fold=True, fuse=True)
    found = [features for lane in range(2) for features in stack(images, lane=lane, lanes=2)]
    for features, extractor in zip(found, extractors, strict=True):
        expected = extractor(images).mean((2, 3))
        assert (features - expected).norm() / expected.norm() < tolerance
