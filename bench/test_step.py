"""A whole training step on ResNet-18 and one fixed batch, with its frozen extractors and its optimiser."""

from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from cpns.engine.methods import build
from cpns.engine.models.backbones import ConvNorm, Extractor, build_extractor
from cpns.engine.runtime.compiled import CompiledForward
from cpns.engine.training.prefetch import to_device
from workloads import (
    BATCH,
    CLASSES,
    DEVICE,
    configure,
    forward_flops,
    random_images,
    replayed,
    stage_workload,
)

ROWS = BATCH["cifar100"]


def measure_step(measure, dataset, task, *overrides):
    config, runtime = configure(dataset, *overrides)
    load = stage_workload(config, runtime, task)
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


@pytest.mark.skipif(DEVICE.type != "cuda", reason="a CPU keeps the 7 × 7 stem")
@pytest.mark.parametrize("stem", ["blocked", "whole"])
def test_trained_extractor_at_imagenet_shape(measure, monkeypatch, stem):
    if stem == "whole":
        monkeypatch.setattr(ConvNorm, "forward", lambda self, x: self.norm(self.conv(x)))
    config, runtime = configure("imagenet1k")
    extractor, forward, rows = build_extractor(config.model), CompiledForward(), 2 * BATCH["imagenet1k"]
    runtime.place(extractor)
    images = random_images(config, rows)

    def work():
        with runtime.autocast():
            loss = forward(extractor, images).float().mean()
        torch.autograd.grad(loss, list(extractor.parameters()))

    measure(replayed(work), items=rows, flops=3 * rows * forward_flops(config), runtime=runtime, profile=True)


@pytest.mark.parametrize("plugin", ["none", "cpns"])
def test_heads_alone_at_the_tenth_task(measure, plugin, monkeypatch):
    """DER on extractors that do next to nothing. The difference is what CPNS adds, free of a step's noise."""
    stand_in = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 512), nn.Unflatten(1, (512, 1, 1))]
    monkeypatch.setattr(build, "build_extractor", lambda *_: Extractor(stand_in, 512))
    config, runtime = configure("cifar100", f"plugin={plugin}", "runtime.compile=false")
    load = stage_workload(config, runtime, 10)
    measure(lambda: [load.step(load.images, load.labels) for _ in range(10)], items=ROWS, steps=10)


def test_der_at_the_tenth_task_with_the_bank(measure):
    """Filling and renewing the bank are counted: one frozen pass for as many steps as in a real task."""
    config, runtime = configure("cifar100", "bank.views=4")
    load, epochs = stage_workload(config, runtime, 10, banked=True), config.train.later.epochs
    steps = epochs // (config.bank.views + epochs // config.bank.renew_every)
    stack = runtime.freeze(load.stage.frozen)
    bank = torch.rand(config.bank.views * 7000, stack.width, device=DEVICE, dtype=runtime.dtype)

    def work():
        bank[:ROWS] = torch.cat(stack(load.images), dim=1)
        for _ in range(steps):
            load.step(
                load.images, load.labels, bank[to_device(np.random.randint(len(bank), size=ROWS), DEVICE)]
            )

    measure(work, items=ROWS, steps=steps, runtime=runtime)
