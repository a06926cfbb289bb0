import pytest
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cpns.configs.schema import ModelSettings
from cpns.engine.models.backbones import ZeroPadShortcut, build_extractor, pool
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.models.heads import align_weights, linear


def extractor(backbone, stem="small"):
    return build_extractor(
        ModelSettings(backbone, stem, [32, 64, 64, 128, 128], [2, 2, 1, 2, 1], "published")
    )


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                nn.init.normal_(tensor, std=0.2)
    return model


@pytest.mark.parametrize(
    ("backbone", "stem", "size", "parameters", "last_map", "gmac"),
    [
        ("resnet18", "small", 32, 11_168_832, (512, 4, 4), 0.555),
        ("resnet18", "standard", 224, 11_176_512, (512, 7, 7), 1.81),
        ("resnet18", "fine", 224, 11_168_832, (512, 14, 14), 6.87),
        ("resnet32", "small", 32, 463_504, (64, 8, 8), 0.069),
        ("convnet", "small", 32, 278_176, (128, 4, 4), 0.0073),
    ],
)
def test_backbones_have_their_published_sizes(backbone, stem, size, parameters, last_map, gmac):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = extractor(backbone, stem)
        assert model(torch.empty(2, 3, size, size)).shape[1:] == last_map
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert counter.get_total_flops() / 4e9 == pytest.approx(gmac, rel=0.005)


def test_resnet18_computes_what_torchvisions_does():
    theirs, ours = (
        with_statistics(torchvision.models.resnet18()).eval(),
        extractor("resnet18", "standard").eval(),
    )
    theirs.fc = nn.Identity()
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(pool(ours(images)), theirs(images))


def test_resnet32s_shortcut_keeps_even_pixels_and_appends_zeros():
    assert ZeroPadShortcut()(torch.arange(16.0).view(1, 1, 4, 4)).tolist() == [
        [[[0, 2], [8, 10]], [[0, 0], [0, 0]]]
    ]


@pytest.mark.parametrize("backbone", ["resnet18", "resnet32", "convnet"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_the_frozen_stack_gives_eval_mode_features_without_batchnorm(backbone, dtype, tolerance):
    torch.manual_seed(0)
    model, images = with_statistics(extractor(backbone)), torch.randn(2, 3, 8, 8)
    stack = FrozenStack([model], dtype=dtype, memory_format=torch.channels_last, fold=True)

    def forward(copy, x):
        assert not any(isinstance(module, nn.BatchNorm2d) for module in copy.modules())
        assert x.is_contiguous(memory_format=torch.channels_last)
        return copy(x)

    (features,) = stack(images, forward)
    assert model.training
    expected = pool(model.double().eval()(images.double()))
    assert features.dtype == dtype
    assert (features - expected).norm() / expected.norm() < tolerance


def test_convolutions_start_normal_by_fan_out():
    torch.manual_seed(0)
    widening = extractor("convnet").layers[6].conv  # 64 to 128 channels
    assert widening.weight.std().item() == pytest.approx((2 / (9 * 128)) ** 0.5, rel=0.02)


def test_heads_start_uniform_with_zero_bias():
    torch.manual_seed(0)
    head = linear(300, 100)
    assert 0.099 < head.weight.abs().max() <= 0.1
    assert not head.bias.any()


def test_weight_aligning_on_paper():
    head = nn.Linear(2, 4)
    head.load_state_dict({"weight": torch.tensor([[3.0, 4], [0, 1], [6, 8], [0, -2]]), "bias": torch.ones(4)})
    align_weights(head, num_old=2)  # mean lengths 3 and 6
    assert head.weight.tolist() == [[3, 4], [0, 1], [3, 4], [0, -1]]
    assert head.bias.tolist() == [1, 1, 1, 1]
