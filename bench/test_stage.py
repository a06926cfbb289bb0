"""Steps as a run takes them: planned, fed by the loader, prepared ahead and replayed."""

from contextlib import closing, contextmanager
from itertools import islice
from time import perf_counter
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch import distributed as dist

from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.runs.data import make_loader
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.training.saver import Saver
from cpns.engine.training.stage_loop import run_stage
from cpns.kernels.augment.api import augment
from cpns.pipelines.augment.draws import draw_params
from cpns.pipelines.augment.policy import make_policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.sampler import StageSampler
from photos import photos
from workloads import CLASSES, DEVICE, ON_GPU, configure, stage_workload

RANKS, IMAGES = 8, 2**17


def training_set(config, task, scratch):
    labels = np.random.default_rng(0).integers(task * CLASSES[config.data.dataset] // 10, size=IMAGES)
    if config.augment.crop == "pad":
        pixels = np.random.default_rng(1).integers(256, size=(2**14, 32, 32, 3), dtype=np.uint8)
        return ImageSet(labels[: len(pixels)], pixels=pixels)
    pytest.importorskip("nvidia.dali")
    paths = photos(scratch)
    return ImageSet(labels, [paths[row % len(paths)] for row in range(IMAGES)])


def opened_loader(config, ranks):
    return closing(make_loader("resident" if config.augment.crop == "pad" else "dali", config, ranks))


def measure_stage(measure, config, runtime, task, stage_index, scratch, steps, profile=False):
    """`steps` is a whole number of chunks. The losses are read after so many, as a run reads them."""
    images, load = (
        training_set(config, task, scratch),
        stage_workload(config, runtime, task, stage=stage_index),
    )
    sizes = {
        "views": load.stage.views,
        "batch_size": config.train.batch_size,
        "ranks": runtime.ranks.world_size,
    }
    plan, steps = (
        StageSampler(np.arange(len(images)), seed=1, task=0, stage=0, epochs=100, **sizes),
        steps if ON_GPU else 2,
    )
    monitor = Mock(after_step=lambda *_: None)
    with opened_loader(config, runtime.ranks) as loader, closing(load.step):
        parts = {"loader": loader, "images": images, "runtime": runtime, "monitor": monitor, "bank": None}
        with closing(run_stage(load.stage, load.step, plan, 0, **parts)) as taken:

            def work():
                assert len(list(islice(taken, steps))) == steps
                load.step.meter.read(steps, "the benchmark")  # raises if what was timed was not finite

            flops = load.flops // runtime.ranks.world_size
            measure(
                work,
                items=config.train.batch_size,
                steps=steps,
                flops=flops,
                runtime=runtime,
                profile=profile,
            )
    return load


@pytest.mark.parametrize(
    ("dataset", "method", "task", "setting"),
    [
        *(("imagenet1k", "tagfex", 10, setting) for setting in ("plugin=cpns", "runtime.steps_ahead=0")),
        *(
            ("cifar100", method, 10, setting)
            for method in ("der", "tagfex")
            for setting in ("plugin=none", "plugin=cpns", "runtime.steps_ahead=0")
        ),
    ],
)
def test_one_gpu(measure, tmp_path, dataset, method, task, setting):
    large = dataset == "imagenet1k"
    config, runtime = configure(dataset, f"method={method}", *(["plugin=cpns"] * large), setting)
    measure_stage(
        measure, config, runtime, task, -1, tmp_path, 8 if large else 48, profile=large and task == 10
    )


@contextmanager
def one_of_eight_ranks():
    """DDP and the gathers run as on eight GPUs, in a group that has no other member."""
    backend, options = ("cpu:gloo,cuda:nccl", {"device_id": DEVICE}) if ON_GPU else ("gloo", {})
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)
    try:
        yield Ranks(DEVICE, 0, RANKS)
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks():
    with one_of_eight_ranks() as joined:
        yield joined


def share_of_the_command(ranks, *overrides):
    config, runtime = configure("imagenet1k", "method=tagfex", "plugin=cpns", *overrides, ranks=ranks)
    config.train.batch_size = max(config.train.batch_size, 2 * RANKS)
    return config, runtime


@pytest.mark.parametrize(
    ("task", "stage"), [*((task, stage) for task in (10, 2) for stage in (2, 1, 0)), (1, 0)]
)
def test_share(measure, benchmark, tmp_path, ranks, task, stage):
    config, runtime = share_of_the_command(ranks)
    load = measure_stage(
        measure, config, runtime, task, stage, tmp_path, 48, profile=(task, stage) == (10, 2)
    )
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective, closing(load.step):
        load.step(load.images[: len(load.images) // RANKS], load.labels)
    trained = torch.nn.ModuleList(module for group in load.stage.groups for module in group.modules)
    benchmark.extra_info |= {
        "stage": load.stage.name,
        "gradient_bytes": sum(parameter.nbytes for parameter in trained.parameters()),
        "gathered_bytes": [call.args[0].nbytes for call in collective.call_args_list],
    }


@pytest.mark.parametrize("setting", ["steps_ahead=0", "cuda_graph=false", "overlap_trained=false"])
def test_share_with(measure, tmp_path, ranks, setting):
    measure_stage(measure, *share_of_the_command(ranks, f"runtime.{setting}"), 10, -1, tmp_path, 16)


def test_share_of_the_work_between_stages(measure, benchmark, tmp_path, ranks):
    """Features of ten extractors, as herding and evaluation read them, and the wait for a checkpoint."""
    config, runtime = share_of_the_command(ranks)
    load, images = stage_workload(config, runtime, 10), training_set(config, 10, tmp_path)
    config.eval.batch_size = config.train.batch_size
    ids = np.arange(8 * RANKS * config.eval.batch_size)
    with opened_loader(config, ranks) as loader, closing(load.step):
        read, extractors = (
            FeatureReader(loader, runtime, config.eval.batch_size),
            load.method.classifier().extractors,
        )
        measure(lambda: read(extractors, images, ids), items=len(ids))
        with closing(Saver(lambda _: None, 0, ranks, StopSignals())) as saver:
            start = perf_counter()
            state = {"model": load.method.state_dict(), "optimizers": load.step.optimizers.state()}
            saver.save(state | {"history": []})
            benchmark.extra_info["save_seconds"] = perf_counter() - start


@pytest.mark.parametrize("views", [32, 256])
def test_augment_at_imagenets_size(measure, views):
    policy = make_policy(configure("imagenet1k", "method=tagfex")[0])
    pixels = torch.randint(256, (views, policy.size, policy.size, 3), dtype=torch.uint8, device=DEVICE)
    params = draw_params(policy, np.arange(views, dtype=np.uint64))
    measure(lambda: augment(pixels, np.arange(views), params, policy.mean, policy.std), items=views)
