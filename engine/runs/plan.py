"""`cpns train --plan`: estimates a run's stages, steps, operations, time and memory."""

import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from cpns.configs.identity import make_paths_absolute
from cpns.configs.schema import Config
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.memory.exemplars import Memory
from cpns.engine.methods.base import Method, Stage
from cpns.engine.methods.build import grow
from cpns.engine.runs.images import compare_images
from cpns.engine.runs.setup import Setup, set_up
from cpns.engine.runs.start import Start, require_known_origin, require_same_run
from cpns.engine.runs.start_from import require_shareable
from cpns.engine.runtime.ranks import Ranks, join_ranks
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.engine.training.bank import FeatureBank
from cpns.engine.training.flops import TaskFlops, count_run
from cpns.engine.training.forecast import StageWork, planned_work
from cpns.engine.training.passes import TimedPasses
from cpns.engine.training.stage_loop import run_stage
from cpns.engine.training.step import TrainStep
from cpns.engine.training.workload import check_workload, planned_memory
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.sampler import StageSampler
from cpns.pipelines.scan import scan_images
from cpns.pipelines.scenario import Scenario, Task

# Steps to pass over and steps to time. A GPU captures its step within the first, and works 16 steps ahead.
_STEPS = {"cpu": (3, 12), "cuda": (32, 32)}


@dataclass(frozen=True)
class Estimate:
    tasks: list[tuple[Task, list[tuple[StageWork, float]], float]]  # with seconds: by stage, and besides
    start_seconds: float  # compiling, and loading images that stay in memory
    peak_bytes: int
    device: str
    flops: dict[int, TaskFlops]  # by task; empty if the method cannot be counted
    solves: bool  # a closed-form head, whose solving is in neither the time nor the count


def estimate_run(config: Config) -> Estimate:
    """Time the first, the second and the last task, and interpolate a step's cost between the last two."""
    first = config.run.start_after if config.run.start_from else 0
    with join_ranks(config.runtime.device) as ranks, ExitStack() as stack:
        setup = _set_up_as_training_would(config, ranks, first)
        method, scenario, runtime = setup.method, setup.scenario, setup.runtime
        check_workload(config, method, scenario, runtime, first)
        timer = _Timer(config, scenario, method, runtime, setup.open_loader(scenario.train, stack))
        rates = timer.rates(work := planned_work(config, scenario))
    last = len(work) - 1

    def rate(task: int, column: int) -> float:
        ends = [0] if task == 0 else [1, last]
        return float(np.interp(task, ends, [rates[end][column] for end in ends]))

    tasks = []
    for task, stages in zip(scenario.tasks[first:], work[first:], strict=True):
        timed = [(stage, stage.rows * rate(task.index, 1 + at)) for at, stage in enumerate(stages)]
        tasks.append((task, timed, rate(task.index, 0)))
    if ranks.device.type == "cuda":
        peak = torch.cuda.max_memory_reserved()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    start = timer.loading + runtime.clock.read()["compile"]
    flops, device = count_run(config, scenario, first), runtime.summary()["device"]
    return Estimate(tasks, start, peak + timer.features_bytes, device, flops, method.keeps_features)


def _set_up_as_training_would(config: Config, ranks: Ranks, inherited_tasks: int) -> Setup:
    """Set up the run, and refuse it if it cannot go on in its folder, or start from `run.start_from`."""
    make_paths_absolute(config)
    folder, start = RunFolder(str(config.run.dir)), Start(inherited_tasks=inherited_tasks)
    if checkpoint := ranks.on_main(folder.read_checkpoint):
        require_known_origin(folder.path, checkpoint, config)
        start = replace(start, kind="resumed", checkpoint=checkpoint)
    elif config.run.start_from:
        folder = RunFolder(config.run.start_from)
        checkpoint = ranks.on_main(partial(finished_checkpoint, folder.path, config.run.start_after))
        start = replace(start, kind="shared", checkpoint=checkpoint)
    setup = set_up(config, ranks, start)
    if checkpoint is None:
        return setup
    if start.kind == "resumed":
        require_same_run(folder.path, checkpoint, config, setup.scenario)
    else:
        ranks.on_main(partial(require_shareable, checkpoint, setup))
    scan = ranks.on_main(partial(scan_images, setup.scenario, config.data.is_user_data))
    ranks.on_main(partial(compare_images, folder.path, setup.scenario, scan, checkpoint))
    return setup


@dataclass
class _Timer:
    config: Config
    scenario: Scenario
    method: Method
    runtime: Runtime
    loader: Loader
    loading: float = 0
    features_bytes: int = 0

    def __post_init__(self) -> None:
        self._read = FeatureReader(self.loader, self.runtime, self.config.eval.batch_size)
        self._passes = TimedPasses(self.config, self.method, self.scenario.train, self.loader, self._read)

    def after_step(self, *_: object) -> None:
        """Stand in for a monitor, and read no loss, since an untrained model's mean nothing."""

    def rates(self, work: list[list[StageWork]]) -> dict[int, list[float]]:
        """Return each timed task's seconds outside its stages, and then each stage's seconds for an image."""
        rates = {}
        for task, memory in planned_memory(self.config, self.method, self.scenario):
            grow(self.method, task, self.config.seed)
            self.runtime.place(self.method)
            if task.index == 0:
                for images in self.scenario.splits.values():
                    self.loading += self._seconds(lambda: self._features(images, 1, 1))  # noqa: B023
            stages = self.method.stages(task)
            if is_timed := task.index in (0, 1, len(work) - 1):
                pairs = zip(stages, work[task.index], strict=True)
                rates[task.index] = [self._stage(stage, task, planned) for stage, planned in pairs]
                passes = self._passes.seconds(stages, task, memory)
            self.method.finish(task)
            if is_timed:
                self.runtime.place(self.method.eval())
                rates[task.index].insert(0, passes + self._besides(task, memory))
        return rates

    def _stage(self, stage: Stage, task: Task, planned: StageWork) -> float:
        config, runtime, (skipped, timed) = self.config, self.runtime, _STEPS[self.runtime.device.type]
        size = min(config.train.batch_size, max(planned.images, 2 * runtime.ranks.world_size))
        ids = np.resize(np.random.default_rng(0).permutation(self.scenario.new_ids(task)), 4 * size)
        bank, renewing = None, 0.0
        if config.bank.views and stage.frozen:
            started, position = self._now(), {"seed": config.seed, "task": task.index}
            bank = FeatureBank(config.bank, self._read, stage.frozen, self.scenario.train, ids, **position)
            epochs = max(1, planned.rows / max(1, planned.images))
            views_an_epoch = 1 / config.bank.renew_every + config.bank.views / epochs
            renewing = (self._now() - started) / (config.bank.views * len(ids)) * views_an_epoch
            self.features_bytes = bank.features.nbytes * planned.images // len(ids)
        # One epoch, so that the bank is not renewed and every batch is full.
        sampler = StageSampler(
            np.resize(ids, 2 * (skipped + timed) * size),
            **{"seed": config.seed, "task": task.index, "stage": 0, "epochs": 1, "views": stage.views},
            batch_size=size,
            ranks=runtime.ranks.world_size,
        )
        step = TrainStep(
            self.method,
            stage,
            task,
            runtime,
            batch_size=config.train.batch_size,
            clip_norm=config.train.clip_norm,
            banked=bool(bank),
        )
        parts: dict[str, Any] = {"loader": self.loader, "images": self.scenario.train, "monitor": self}
        with (
            closing(step),
            closing(run_stage(stage, step, sampler, 0, runtime=runtime, bank=bank, **parts)) as steps,
        ):
            list(islice(steps, skipped))
            return self._seconds(lambda: list(islice(steps, timed))) / (timed * size) + renewing

    def _besides(self, task: Task, memory: Memory) -> float:
        """Time herding and evaluation. New images pass through every extractor, and old ones the newest."""
        scenario, extractors = self.scenario, len(self.method.classifier().extractors)
        count = 3 * self.config.eval.batch_size * self.runtime.ranks.world_size
        every, newest = (
            self._seconds(lambda: self._features(scenario.train, count, used)) / count  # noqa: B023
            for used in (extractors, 1)
        )
        old = int((scenario.test.labels < task.num_old).sum())
        new = len(scenario.test_ids(task)) - old
        if self.method.keeps_features:  # solving is left out
            new, old = new + len(scenario.new_ids(task)), 0
        if self.method.keeps_exemplars:
            new += len(memory.new_ids(task))
            old += len(memory.herding_ids(task)) - len(memory.new_ids(task))
        width = sum(extractor.width for extractor in self.method.classifier().extractors)
        self.features_bytes = max(
            self.features_bytes, (new + old) * width * (4 + self.runtime.dtype.itemsize)
        )
        return new * every + old * newest

    def _features(self, images: ImageSet, count: int, extractors: int) -> None:
        self._read(
            list(self.method.classifier().extractors)[-extractors:], images, np.arange(count) % len(images)
        )

    def _now(self) -> float:
        self.runtime.clock.read()  # which waits for a GPU
        return time.perf_counter()

    def _seconds(self, work: Callable[[], object]) -> float:
        started = self._now()
        work()
        return self._now() - started
