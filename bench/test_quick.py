"""A step of `cifar100_quick`, with its augmentation, bank and optimiser, against the CPU's peak."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cpns.configs.compose import load_config
from cpns.engine.runs.data import make_loader
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.index import ImageSet
from cpns.pipelines.sampler import Request
from workloads import DEVICE, ON_GPU, stage_workload

# A narrower network with strides, for comparison.
UNTUNED = "cifar100_strong method=der model.backbone=convnet model.widths=[32,64,128,128,256,256] "
UNTUNED += "model.strides=[1,2,2,1,2,1] augment.cutout=8 train.batch_size=128"


def winograd_flops(images, results):
    """Count the kernel's products between maps of these shapes, and leave out its transforms."""
    count, inputs, height, width = images
    return 2 * 36 * count * math.ceil(height / 4) * math.ceil(width / 4) * inputs * results[1]


KERNELS = {
    torch.ops.cpns.winograd_convolve: lambda images, _, out_shape: winograd_flops(images, out_shape),
    torch.ops.cpns.winograd_correlate: lambda images, gradient, out_shape: winograd_flops(images, gradient),
}


@pytest.mark.skipif(ON_GPU, reason="the FLOP counter cannot see into a captured step")
@pytest.mark.parametrize("winograd", [False, True], ids=["direct", "winograd"])
@pytest.mark.parametrize("preset", ["cifar100_quick", UNTUNED], ids=["quick", "untuned"])
def test_step_at_the_tenth_task(measure, preset, winograd):
    """The share of peak counts the operations that are really made, of which Winograd's step has fewer."""
    config = load_config([*f"+exp={preset}".split(), f"runtime.winograd={winograd}"])
    ranks, random = Ranks(DEVICE), np.random.default_rng(0)
    runtime = resolve_runtime(config, ranks, lambda: 0)
    load, size = stage_workload(config, runtime, 10, banked=True), config.train.batch_size
    images = ImageSet(
        np.zeros(size, np.int64), pixels=random.integers(256, size=(size, 32, 32, 3), dtype=np.uint8)
    )
    bank = torch.rand(7000, sum(extractor.width for extractor in load.stage.frozen), dtype=runtime.dtype)
    with closing(make_loader("resident", config, ranks)) as loader, closing(load.step):

        def step():
            seeds = random.integers(2**63, size=(1, size), dtype=np.uint64)
            (pixels,) = loader.batches(images, [Request(np.arange(size), seeds)])
            load.step(pixels, load.labels, bank[torch.randint(len(bank), (size,))])

        with FlopCounterMode(display=False, custom_mapping=KERNELS) as counter:
            step()
        flops = counter.get_total_flops()
        measure(lambda: [step() for _ in range(4)], items=size, steps=4, flops=flops, runtime=runtime)
