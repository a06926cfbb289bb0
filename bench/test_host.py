"""The host's work in a step of the ImageNet command, for one rank of eight. The target is under 3 ms.

The engine's own code plans an epoch of the last task, reads its files, draws the crops and edits, feeds
DALI, cuts the chunks into steps, sets the rates, logs, and asks whether to save. Left out are the decoding,
the augmentation kernel, the frozen extractors and the step itself, with their launches. A view is one pixel.

The figure is CPU time, summed over all threads, so it is an upper bound on the time that holds the GIL.
"""

import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed as dist

from cpns.configs.compose import load_config
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.runs.data import make_loader
from cpns.engine.runtime.choices import resolve_runtime, steps_ahead
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.training.monitor import Monitor
from cpns.engine.training.saver import Saver
from cpns.engine.training.stage_loop import run_stage
from cpns.engine.training.step import TrainStep
from cpns.pipelines.index import ImageSet, PackedPaths
from cpns.pipelines.sampler import StageSampler
from photos import photos
from workloads import stage_workload

RANKS, IMAGES, ROUNDS = 8, 1_281_167, 5
TASK_IMAGES = IMAGES // 10 + 20_000  # the new classes and the exemplars
# The networks never run, so they may as well be quick to build.
SMALL_MODEL = ("model.backbone=convnet", "model.widths=[8,16]", "model.strides=[2,2]")


def graph_without_decoding(policy, views, *_):
    """It uses every input of the real graph, since DALI cannot be fed one that is unused."""
    from nvidia.dali import fn, types

    kinds = {"corner": types.INT32, "extent": types.INT32, "start": types.FLOAT, "end": types.FLOAT}
    inputs = {f"{name}{view}": kind for name, kind in kinds.items() for view in range(views)}
    numbers = [fn.external_source(name=name, dtype=kind, ndim=1) for name, kind in inputs.items()]
    encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
    joined = fn.cat(encoded[:3], *(fn.reinterpret(each, dtype=types.UINT8) for each in numbers))
    return fn.reshape(joined[: 3 * views], shape=[views, 1, 1, 3])


@pytest.fixture
def without_device_work(monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr("cpns.pipelines.loaders.dali.build_graph", graph_without_decoding)
    monkeypatch.setattr(
        "cpns.kernels.augment.api.augment_torch", lambda _, plan: torch.empty(len(plan), 1, 1, 3)
    )
    monkeypatch.setattr(FrozenStack, "__call__", lambda _, images, *__: [torch.empty(len(images), 1)])
    monkeypatch.setattr(TrainStep, "_step", lambda *_: None)


@pytest.fixture
def ranks():
    """The first of eight, in a group that has no other member."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Ranks(torch.device("cpu"), 0, RANKS)
    dist.destroy_process_group()


def imagenet_index(scratch):
    """As many rows as ImageNet has, over a few files that stay in the page cache."""
    files = [Path(path) for path in photos(scratch)]
    paths = PackedPaths.pack(files[0].parent, [[file.name for file in files]])
    rows = np.arange(IMAGES)
    return ImageSet(rows * 1000 // IMAGES, paths[rows % len(files)])


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("stage_index", range(3))
@pytest.mark.usefixtures("without_device_work")
def test_host_share_of_a_step(benchmark, ranks, tmp_path, stage_index):
    config = load_config(["+exp=imagenet1k_tagfex_cpns", "runtime.device=cpu", *SMALL_MODEL])
    runtime = resolve_runtime(config, ranks, lambda: 0)
    runtime.steps_ahead = partial(steps_ahead, config, Ranks(torch.device("cuda"), 0, RANKS))
    load, images = stage_workload(config, runtime, 10, stage=stage_index), imagenet_index(tmp_path)
    stage, step, size = load.stage, load.step, config.train.batch_size
    step.meter.add({f"term {number}": torch.zeros(()) for number in range(8)}, {})
    ids = np.random.default_rng(0).choice(IMAGES, TASK_IMAGES, replace=False)
    sizes = {"epochs": ROUNDS + 2, "views": stage.views, "batch_size": size, "ranks": RANKS}
    plan = StageSampler(ids, seed=config.seed, task=9, stage=stage_index, **sizes)
    with ExitStack() as stack:
        loader = stack.enter_context(closing(make_loader("dali", config, ranks)))
        saver = stack.enter_context(closing(Saver(print, config.run.save_every, ranks, StopSignals())))
        run = stack.enter_context(closing(Monitor(config.run, tmp_path, ranks, 0)))
        monitor = stack.enter_context(run.stage(9, stage_index, stage.name, plan, 0))
        parts = {"loader": loader, "images": images, "runtime": runtime, "monitor": monitor, "bank": None}
        steps = stack.enter_context(closing(run_stage(stage, step, plan, 0, **parts)))
        saver.begin_stage()

        def epoch():
            for _ in islice(steps, plan.steps_per_epoch):
                saver.is_due(lambda: monitor.read_losses(step), last=False)

        benchmark.pedantic(epoch, rounds=ROUNDS, warmup_rounds=1)
    assert run.steps_done == plan.steps_per_epoch * (1 if benchmark.disabled else ROUNDS + 1)
    if not benchmark.disabled:
        seconds = benchmark.stats["median"] / plan.steps_per_epoch
        benchmark.extra_info |= {"seconds": seconds, "items_per_second": size / seconds}
        print(f"{stage.name}: {1000 * seconds:.2f} ms of CPU time a step")
