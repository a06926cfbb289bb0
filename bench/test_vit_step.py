"""A whole training step of L2P and of EASE on ViT-B/16 and one fixed batch, in the tenth task."""

from contextlib import closing

import pytest

from cpns.configs.compose import load_config
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import Ranks
from workloads import DEVICE, ON_GPU, REHEARSAL, stage_workload

_STEPS_OF_A_PUBLISHED_RUN = 15_000
_TASK = 10


@pytest.mark.parametrize("path", ["plain", "fast"])
@pytest.mark.parametrize("method", ["l2p", "ease"])
def test_step_on_a_vit(measure, method, path):
    small = ["model.backbone=timm/test_vit", "data.image_size=32"] if REHEARSAL else []
    batch = [] if ON_GPU else ["train.batch_size=4"]
    config = load_config([f"+exp=cifar100_{method}", f"runtime={path}", *small, *batch])
    runtime = resolve_runtime(config, Ranks(DEVICE), lambda: _STEPS_OF_A_PUBLISHED_RUN)
    load, size = stage_workload(config, runtime, _TASK), config.scenario.increment
    labels = (_TASK - 1) * size + load.labels % size  # these methods see the task's own classes only
    with closing(load.step):
        measure(lambda: load.step(load.images, labels), items=len(labels), runtime=runtime)
    load.step.meter.read(1, "the benchmark")  # raises if what was timed was not finite
