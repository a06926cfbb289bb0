import numpy as np
import pytest
import torch

from cpns.configs.errors import UserError
from cpns.configs.schema import Schedule
from cpns.engine.training.optimizers import Optimizers
from support import tiny_config

RATE, DECAY, MOMENTUM = 0.1, 0.01, 0.9
SHAPES = [(8, 4, 3, 3), (16, 3, 1, 1), (5, 7), (5,)]  # wide filters, tall ones, a head and its bias
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape) for shape in SHAPES]


def by_svd(weight, slopes):
    """In float64, with the polynomial on the singular values themselves."""
    momentum, length = 0, np.linalg.norm(weight)
    for slope in slopes:
        if weight.ndim < 4:
            momentum = MOMENTUM * momentum + slope + DECAY * weight
            weight = weight - RATE * momentum
            continue
        momentum = MOMENTUM * momentum + slope
        left, s, right = np.linalg.svd((slope + MOMENTUM * momentum).reshape(len(weight), -1), False)
        s /= np.linalg.norm(s)
        for _ in range(3):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        weight = weight - RATE * length / len(weight) ** 0.5 * (left * s @ right).reshape(weight.shape)
        weight *= length / np.linalg.norm(weight)
    return weight


def descend(steps, device="cpu", kind="fused", layout=torch.channels_last, **options):
    weights = [torch.tensor(each, dtype=torch.float32, device=device) for each in draw(0)]
    weights = [torch.nn.Parameter(w.contiguous(memory_format=layout) if w.ndim == 4 else w) for w in weights]
    options = {"clip_norm": None, "scale_loss": False, "capturable": False} | options
    schedule = Schedule(9, RATE, DECAY, optimizer="muon")
    optimizers = Optimizers([(weights, schedule)], kind=kind, device=torch.device(device), **options)
    for slopes in steps:
        optimizers.zero_grad()
        optimizers.backward_and_step(
            sum((w * w.new_tensor(s)).sum() for w, s in zip(weights, slopes, strict=True))
        )
    return [weight.detach().cpu().numpy() for weight in weights]


def assert_descended(found, steps, tolerance=1e-4):
    for weight, start, *slopes in zip(found, draw(0), *steps, strict=True):
        expected = by_svd(start, slopes)
        assert np.linalg.norm(weight - expected) < tolerance * np.linalg.norm(expected - start)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize(("kind", "bf16"), [("plain", False), ("fused", False), ("fused", True)])
def test_filters_turn_as_the_svd_says_and_the_rest_follows_sgd(device, layout, kind, bf16):
    steps = [draw(seed) for seed in (1, 2, 3)]
    assert_descended(descend(steps, device, kind, layout, bf16=bf16), steps, 0.06 if bf16 else 1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clip_norm", [None, 1e6])
@pytest.mark.parametrize("kind", ["plain", "fused"])
def test_a_step_that_overflows_leaves_no_trace(device, kind, clip_norm):
    steps, spoilt = [draw(1), draw(2)], draw(3)
    spoilt[0][0, 0, 0, 0] = np.inf
    found = descend([spoilt, steps[0], spoilt, steps[1]], device, kind, scale_loss=True, clip_norm=clip_norm)
    assert_descended(found, steps)


def test_filters_without_a_gradient_stay():
    found = descend([[np.zeros(shape) for shape in SHAPES]])
    np.testing.assert_allclose(found[0], draw(0)[0], rtol=1e-6)


def test_a_backbone_that_may_lack_batchnorm_is_refused():
    with pytest.raises(UserError, match=r"train.later.optimizer=muon needs a BatchNorm .* use sgd or adam"):
        tiny_config("train.later.optimizer=muon", "model.backbone=timm/convnext_atto")
