"""The shapes that are measured, and the engine's parts built at those shapes from random data."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from cpns.configs.compose import load_config
from cpns.configs.schema import Config
from cpns.engine.methods.base import Method, Stage
from cpns.engine.methods.build import make_method, regrow
from cpns.engine.models.backbones import Extractor, build_extractor
from cpns.engine.runtime.capture import CapturedStep
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.clock import Clock
from cpns.engine.runtime.compiled import CompiledForward
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.training.step import TrainStep
from cpns.pipelines.scenario import split_into_tasks
from evidence import REHEARSAL_VARIABLE

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
CLASSES = {"cifar100": 100, "imagenet1k": 1000}
# The papers' batch of 128 would take a small CPU minutes for a step.
BATCH = dict.fromkeys(CLASSES, 128) if ON_GPU else {"cifar100": 32, "imagenet1k": 4}
if "CPNS_BENCH_BATCH" in os.environ:
    BATCH = dict.fromkeys(CLASSES, int(os.environ["CPNS_BENCH_BATCH"]))
REHEARSAL: list[str] = []
if REHEARSAL_VARIABLE in os.environ:
    REHEARSAL = ["model.backbone=convnet", "model.widths=[8,16]", "model.strides=[2,2]", "data.image_size=32"]
_STEPS_OF_A_PUBLISHED_RUN = 92_150  # CIFAR-100 10-10; `auto` decides by the length of the run


def synchronise() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def replayed(work: Callable[[], Any]) -> Callable[[], Any]:
    """On a GPU, `work` as a CUDA graph."""
    if not ON_GPU:
        return work
    captured = CapturedStep(work, torch.cuda.Stream(), 3, Clock(DEVICE))
    for _ in range(4):
        captured()
    return captured


def configure(dataset: str, *overrides: str, ranks: Ranks | None = None) -> tuple[Config, Runtime]:
    config = load_config([f"+exp={dataset}_der", *overrides, *REHEARSAL])
    config.train.batch_size = BATCH[dataset]
    runtime = resolve_runtime(config, ranks or Ranks(DEVICE), lambda: _STEPS_OF_A_PUBLISHED_RUN)
    if runtime.compile:
        runtime._compiled = _compiled_for(dataset, config.method.name)
    return config, runtime


@cache
def _compiled_for(dataset: str, method: str) -> CompiledForward:
    """Benchmarks at one shape share their graphs, as the tasks of a run do."""
    return CompiledForward()


def random_images(config: Config, rows: int) -> Tensor:
    size = config.data.image_size
    return torch.randn(rows, 3, size, size, device=DEVICE).contiguous(memory_format=torch.channels_last)


def forward_flops(config: Config) -> int:
    """Of one extractor on one image."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_extractor(config.model).eval()(
            torch.empty(1, 3, config.data.image_size, config.data.image_size)
        )
    return counter.get_total_flops()


@cache
def peak_flops(dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matrix product or a large convolution, whichever is faster.

    On some CPUs PyTorch's product reaches less than half of its convolution's rate.
    """
    side, images = (8192, 1024) if ON_GPU else (2048, 32)
    matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
    maps, filters = (
        torch.randn(count, size, size, 256, device=DEVICE, dtype=dtype).permute(0, 3, 1, 2)
        for count, size in ((images, 18), (256, 3))
    )
    product = 2 * side**3 / _least_seconds(lambda: matrix @ matrix)
    convolution = 2 * images * 16**2 * filters.numel() / _least_seconds(lambda: F.conv2d(maps, filters))
    return max(product, convolution)


def _least_seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(8):
        synchronise()
        start = perf_counter()
        work()
        synchronise()
        times.append(perf_counter() - start)
    return min(times)


@dataclass
class StepWorkload:
    method: Method
    step: TrainStep
    stage: Stage
    images: Tensor
    labels: Tensor
    flops: int  # of the extractors alone, with a backward pass counted as two forward passes


def stage_workload(
    config: Config, runtime: Runtime, task_number: int, banked: bool = False, stage: int = -1
) -> StepWorkload:
    tasks = split_into_tasks(CLASSES[config.data.dataset], None, config.scenario.increment)[:task_number]
    # Random labels at the real rate could overflow, and subnormal or infinite numbers change timings.
    config.train.first.lr = config.train.later.lr = 1e-4
    method = make_method(config)
    regrow(method, tasks[:-1], config.seed)
    method.grow(tasks[-1])
    runtime.place(method)
    chosen, size = method.stages(tasks[-1])[stage], config.train.batch_size
    step = TrainStep(method, chosen, tasks[-1], runtime, batch_size=size, banked=banked)
    trained = sum(isinstance(module, Extractor) for module in nn.ModuleList(chosen.groups[0].modules))
    passes = 3 * trained + len(chosen.teachers) + (0 if banked else len(chosen.frozen))
    rows, labels = size * chosen.views, torch.randint(tasks[-1].num_seen, (size,), device=DEVICE)
    flops = passes * rows * forward_flops(config)
    return StepWorkload(method, step, chosen, random_images(config, rows), labels, flops)
