"""How much a run will train and hold in memory, and the checks of that before it starts."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from cpns.configs.errors import UserError
from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import Ids, Memory, quota
from cpns.engine.methods.base import Method, Stage
from cpns.engine.models.backbones import build_extractor
from cpns.engine.runtime.runtime import Runtime
from cpns.pipelines.sampler import MIN_IMAGES_PER_RANK, StageSampler
from cpns.pipelines.scenario import Scenario, Task

_MOST_VALUES = 2**31 - 1


def stage_epochs(config: Config, stage: Stage, images: int) -> int:
    """Return a stage's epochs after `train.min_steps` and `train.epoch_scale`."""
    for_min_steps = math.ceil(config.train.min_steps / max(1, images // config.train.batch_size))
    return max(1, round(max(stage.epochs, for_min_steps) * config.train.epoch_scale))


def make_sampler(config: Config, task: Task, index: int, stage: Stage, ids: Ids, ranks: int) -> StageSampler:
    """Return the sampler of a task's `index`th stage, which trains on the images `ids`."""
    return StageSampler(
        ids,
        seed=config.seed,
        task=task.index,
        stage=index,
        epochs=stage_epochs(config, stage, len(ids)),
        views=stage.views,
        batch_size=config.train.batch_size,
        ranks=ranks,
        max_steps=config.train.max_steps,
        min_tail=config.train.min_tail,
    )


def planned_memory(config: Config, method: Method, scenario: Scenario) -> Iterator[tuple[Task, Memory]]:
    """Yield each task with a memory that holds as many images as the run's will while it trains that task."""
    memory = Memory(config.memory, method.reserved_share, scenario, config.seed)
    for task in scenario.tasks:
        memory.begin(task)
        yield task, memory
        if method.keeps_exemplars:
            memory.exemplars = memory.planned_exemplars(task)


def check_workload(
    config: Config, method: Method, scenario: Scenario, runtime: Runtime, finished: int
) -> None:
    """Refuse a memory, a batch, a feature bank or a task after the first `finished` that would fail later."""

    def task_sizes() -> list[int]:
        return [
            len(memory.stage_ids(task, "all")) for task, memory in planned_memory(config, method, scenario)
        ]

    _check_tasks(method, scenario.tasks[finished:])
    _check_memory(config, method, scenario)
    _check_batches(config, task_sizes, runtime.ranks.world_size)
    if config.bank.views:
        _check_bank(config, task_sizes(), runtime)


def _check_tasks(method: Method, tasks: Sequence[Task]) -> None:
    """Refuse a task that the method would train on without learning it."""
    for task in tasks:
        if method.needs_rival_classes and task.num_new == 1:
            raise UserError(
                f"Task {task.index + 1} has one class, and this method learns a class only against the "
                "others of its task. Give every task two classes or more, or use a method with exemplars."
            )


def _check_batches(config: Config, task_sizes: Callable[[], list[int]], world_size: int) -> None:
    """Refuse a batch that is too small for the ranks, or too large for the kernels."""
    if config.train.batch_size < MIN_IMAGES_PER_RANK * world_size:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is the global batch, and each of the "
            f"{world_size} ranks needs {MIN_IMAGES_PER_RANK} images of it. Raise it, or use fewer ranks."
        )
    # Kernels, PyTorch's too, index a batch with 32 bits. A training batch may hold two views.
    most = _MOST_VALUES // (3 * config.data.image_size**2)
    if (trained := 2 * config.train.batch_size // world_size) > most:
        trained = min(trained, 2 * max(task_sizes()) // world_size)
    for name, rows in (("train.batch_size", trained), ("eval.batch_size", config.eval.batch_size)):
        if rows > most:
            raise UserError(
                f"{name} gives a rank up to {rows:,} views at once, and at data.image_size="
                f"{config.data.image_size} the limit is {most:,}. Lower one of the two."
            )


def _check_memory(config: Config, method: Method, scenario: Scenario) -> None:
    classes, needed = scenario.tasks[-1].num_seen, method.keeps_exemplars + bool(method.reserved_share)
    if quota(config.memory, classes) < needed:
        raise UserError(
            f"The memory is too small for {classes} classes. "
            f"Set memory.total to {needed * classes} or more, or memory.per_class to {needed} or more."
        )


def _check_bank(config: Config, task_sizes: list[int], runtime: Runtime) -> None:
    with torch.random.fork_rng(devices=[]):
        width = build_extractor(config.model, config.data.image_size).width
    features = max(size * frozen for frozen, size in enumerate(task_sizes))
    gigabytes = features * config.bank.views * width * runtime.dtype.itemsize / 1e9
    if gigabytes > config.bank.max_gb:
        raise UserError(
            f"The feature bank would grow to {gigabytes:.3g} GB on each rank, and bank.max_gb is "
            f"{config.bank.max_gb:g}. Raise that, or lower bank.views."
        )
