"""How much a run will train and hold, known before it starts."""

import math

import torch

from cpns.configs.errors import UserError
from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import quota
from cpns.engine.methods.base import Method, Stage
from cpns.engine.models.backbones import build_extractor
from cpns.engine.runtime.runtime import Runtime
from cpns.pipelines.sampler import MIN_IMAGES_PER_RANK
from cpns.pipelines.scenario import Scenario

_MOST_VALUES = 2**31 - 1


def scaled_epochs(config: Config, epochs: int) -> int:
    return max(1, round(epochs * config.train.epoch_scale))


def stage_epochs(config: Config, stage: Stage, images: int) -> int:
    for_min_steps = math.ceil(config.train.min_steps / max(1, images // config.train.batch_size))
    return scaled_epochs(config, max(stage.epochs, for_min_steps))


def task_sizes(config: Config, scenario: Scenario) -> list[int]:
    """The number of training images of each task, exemplars included."""
    counts = scenario.counts()[0]
    return [
        int(counts[task.num_old : task.num_seen].sum())
        + int(counts[: task.num_old].clip(max=quota(config.memory, max(task.num_old, 1))).sum())
        for task in scenario.tasks
    ]


def check_batches(config: Config, scenario: Scenario, world_size: int) -> None:
    """Refuse a batch that is too small for the ranks, or too large for the kernels."""
    if config.train.batch_size < MIN_IMAGES_PER_RANK * world_size:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is the global batch, and each of the "
            f"{world_size} ranks needs {MIN_IMAGES_PER_RANK} images of it. Raise it, or use fewer ranks."
        )
    # Kernels, PyTorch's too, index a batch with 32 bits. A training batch may hold two views.
    most = _MOST_VALUES // (3 * config.data.image_size**2)
    trained = 2 * min(config.train.batch_size, max(task_sizes(config, scenario))) // world_size
    for name, rows in (("train.batch_size", trained), ("eval.batch_size", config.eval.batch_size)):
        if rows > most:
            raise UserError(
                f"{name} gives a rank up to {rows:,} views at once, and at data.image_size="
                f"{config.data.image_size} the limit is {most:,}. Lower one of the two."
            )


def check_memory(config: Config, method: Method, scenario: Scenario) -> None:
    classes, needed = scenario.tasks[-1].num_seen, method.keeps_exemplars + bool(method.reserved_share)
    if quota(config.memory, classes) < needed:
        raise UserError(
            f"The memory is too small for {classes} classes. "
            f"Set memory.total to {needed * classes} or more, or memory.per_class to {needed} or more."
        )


def check_bank_size(config: Config, scenario: Scenario, runtime: Runtime) -> None:
    if not config.bank.views:
        return
    with torch.random.fork_rng(devices=[]):
        width = build_extractor(config.model, config.data.image_size).width
    features = max(size * frozen for frozen, size in enumerate(task_sizes(config, scenario)))
    gigabytes = features * config.bank.views * width * runtime.dtype.itemsize / 1e9
    if gigabytes > config.bank.max_gb:
        raise UserError(
            f"The feature bank would grow to {gigabytes:.3g} GB on each rank, and bank.max_gb is "
            f"{config.bank.max_gb:g}. Raise that, or lower bank.views."
        )
