"""A whole training step on ResNet-18, optimiser included."""

from contextlib import closing
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from cpns.engine import assembly
from cpns.engine.models.backbones import Extractor
from cpns.engine.stage_loop import to_device
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loader import Request
from cpns.pipelines.plan import draw_view_seeds
from workloads import BATCH, CLASSES, DEVICE, configure, last_stage

ROWS = BATCH["cifar100"]


def measure_step(measure, dataset, task, *overrides):
    config, runtime = configure(dataset, *overrides)
    load = last_stage(config, runtime, task)
    with closing(load.step):
        measure(
            lambda: load.step(load.images, load.labels),
            items=BATCH[dataset],
            flops=load.flops,
            runtime=runtime,
        )
    load.step.meter.read(1, "the benchmark")  # raises if what was timed was not finite


@pytest.mark.parametrize("path", ["plain", "fast"])
@pytest.mark.parametrize("plugin", ["none", "cpns"])
@pytest.mark.parametrize("task", [2, 10], ids=["second", "tenth"])
@pytest.mark.parametrize("method", ["der", "tagfex"])
@pytest.mark.parametrize("dataset", CLASSES)
def test_step(measure, dataset, method, task, plugin, path):
    measure_step(measure, dataset, task, f"method={method}", f"plugin={plugin}", f"runtime={path}")


@pytest.mark.skipif(DEVICE.type != "cuda", reason="these settings act on a GPU only")
@pytest.mark.parametrize(
    "setting",
    ["cuda_graph=false", "frozen_streams=0", "fuse_frozen=false", "overlap_trained=false"],
)
def test_tagfex_at_the_tenth_task_with(measure, setting):
    measure_step(measure, "cifar100", 10, "method=tagfex", f"runtime.{setting}")


@pytest.mark.parametrize("plugin", ["none", "cpns"])
def test_heads_alone_at_the_tenth_task(measure, plugin, monkeypatch):
    """DER on extractors that do next to nothing. The difference is what CPNS adds, free of a step's noise."""
    stand_in = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 512), nn.Unflatten(1, (512, 1, 1))]
    monkeypatch.setattr(assembly, "build_extractor", lambda *_: Extractor(stand_in, 512))
    config, runtime = configure("cifar100", f"plugin={plugin}", "runtime.compile=false")
    load = last_stage(config, runtime, 10)
    measure(lambda: [load.step(load.images, load.labels) for _ in range(10)], items=ROWS, steps=10)


def test_der_at_the_tenth_task_with_the_bank(measure):
    """Filling and renewing the bank are counted: one frozen pass for as many steps as in a real task."""
    config, runtime = configure("cifar100", "bank.views=4")
    load, epochs = last_stage(config, runtime, 10, banked=True), config.train.later.epochs
    steps = epochs // (config.bank.views + epochs // config.bank.renew_every)
    stack = runtime.freeze(load.stage.frozen)
    bank = torch.rand(config.bank.views * 7000, 9 * 512, device=DEVICE, dtype=runtime.dtype)

    def work():
        bank[:ROWS] = torch.cat(stack(load.images), dim=1)
        for _ in range(steps):
            load.step(
                load.images, load.labels, bank[to_device(np.random.randint(len(bank), size=ROWS), DEVICE)]
            )

    measure(work, items=ROWS, steps=steps, runtime=runtime)


@pytest.mark.parametrize("method", ["der", "tagfex"])
def test_second_task_fed_by_the_loader(measure, method):
    """Its excess over the same step on one fixed batch is the time that a step waits for data."""
    config, runtime = configure("cifar100", f"method={method}")
    load, random = last_stage(config, runtime, 2), np.random.default_rng(0)
    images = ImageSet(
        random.integers(20, size=7000), pixels=random.integers(256, size=(7000, 32, 32, 3), dtype=np.uint8)
    )
    views = load.stage.views
    requests = (
        Request(random.integers(7000, size=ROWS), draw_view_seeds(random, views, ROWS)) for _ in count()
    )
    with closing(assembly.make_loader("resident", config, runtime.ranks)) as loader:
        batches = loader.batches(images, requests)
        measure(
            lambda: load.step(next(batches), to_device(images.labels[:ROWS], DEVICE)),
            items=ROWS,
            runtime=runtime,
        )
