from importlib.util import find_spec

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR

from cpns.configs.schema import Schedule
from cpns.engine.training.optimizers import Optimizers, learning_rate


@pytest.mark.parametrize(
    ("decay", "steps_per_tick", "scheduler"),
    [
        ("step", 3, lambda optimizer: MultiStepLR(optimizer, [6, 8])),
        ("cosine", 3, lambda optimizer: CosineAnnealingLR(optimizer, 10)),
        ("cosine_by_step", 1, lambda optimizer: CosineAnnealingLR(optimizer, 30)),
    ],
)
def test_rates_follow_pytorchs_schedulers(decay, steps_per_tick, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    theirs = scheduler(optimizer)
    for step in range(30):
        assert learning_rate(Schedule(10, 0.1, 0, decay, [6, 8]), step / 3) == pytest.approx(
            theirs.get_last_lr()[0]
        )
        if (step + 1) % steps_per_tick == 0:
            optimizer.step()
            theirs.step()


def test_a_resized_schedule_keeps_its_proportions():
    schedule = Schedule(170, 0.1, 0, milestones=[80, 120, 150])
    assert schedule.resized(17).milestones == [8, 12, 15]
    assert learning_rate(schedule.resized(1), 0) == 0.1


def descend(kind, device, slopes, *, clip_norm=None, scale_loss=False):
    weight = torch.nn.Parameter(torch.ones(1, device=device))
    settings = {
        "kind": kind,
        "device": torch.device(device),
        "clip_norm": clip_norm,
        "scale_loss": scale_loss,
    }
    optimizers = Optimizers([([weight], Schedule(9, 0.1, 0.5))], capturable=False, **settings)
    for slope in slopes:
        optimizers.zero_grad()
        optimizers.backward_and_step((weight * slope).sum())
    return weight.item()


NEEDS_APEX = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("amp_C"), reason="needs NVIDIA's apex")]


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("plain", "cpu"),
        ("fused", "cpu"),
        pytest.param("fused", "cuda", marks=pytest.mark.gpu),
        pytest.param("apex", "cuda", marks=NEEDS_APEX),
    ],
)
def test_sgd_on_paper(kind, device):
    # v = 2 + 0.5, w = 0.75; then v = 0.9 · 2.5 + 1 + 0.375, w = 0.3875.
    assert descend(kind, device, [2, 1]) == pytest.approx(0.3875)
    assert descend(kind, device, [50, 1], clip_norm=2, scale_loss=True) == pytest.approx(0.3875)
    assert descend(kind, device, [torch.inf, 2, 1], scale_loss=True) == pytest.approx(0.3875)
