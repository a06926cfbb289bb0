"""From a `Config` to the parts of a run, refusing at the start whatever cannot work."""

import inspect
import math
import os
import pkgutil
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpns.configs.schema import Config
from cpns.engine.exemplars import quota
from cpns.engine.methods.base import Method, Recipe, Stage
from cpns.engine.models.backbones import build_extractor
from cpns.engine.models.heads import linear
from cpns.engine.ranks import Ranks
from cpns.engine.runtime import Runtime, steps_ahead
from cpns.kernels.backend import resolve_backend
from cpns.pipelines.datasets import load_dataset
from cpns.pipelines.errors import UserError
from cpns.pipelines.loader import Loader, open_loader
from cpns.pipelines.plan import MIN_IMAGES_PER_RANK, Stream, generator
from cpns.pipelines.policy import Policy
from cpns.pipelines.scenario import Scenario, Task, build_scenario, class_order, split_into_tasks


def seed_weights(seed: int, *position: int) -> None:
    """Modules are drawn on the CPU from this seed, so they start alike on every rank and device."""
    torch.default_generator.manual_seed(int(generator(seed, Stream.WEIGHTS, *position).integers(2**63)))


def grow(method: Method, task: Task, seed: int) -> None:
    seed_weights(seed, task.index)
    method.grow(task)


def regrow(method: Method, tasks: list[Task], seed: int) -> None:
    """Give a fresh method the shape that it had after these tasks, ready for a checkpoint's weights."""
    for task in tasks:
        grow(method, task, seed)
        method.finish(task)


def make_scenario(config: Config, ranks: Ranks | None = None) -> Scenario:
    data, split = config.data, config.scenario
    root = Path(data.root or Path(os.environ.get("CPNS_DATA", "data")) / data.dataset)
    load, ranks = partial(load_dataset, data.dataset, root), ranks or Ranks(torch.device("cpu"))
    # Listing ImageNet is over a million calls to a file system that all ranks may share.
    listed_at, dataset = ranks.on_main(lambda: (root.absolute(), load()))
    if listed_at != root.absolute():  # this node keeps the data elsewhere
        dataset = load()
    order = class_order(dataset.class_names, split.order, split.order_seed, split.classes)
    tasks = split_into_tasks(len(order), split.base, split.increment)[: split.max_tasks]
    return build_scenario(dataset, order, tasks, data.validation)


def check_memory(config: Config, method: Method, scenario: Scenario) -> None:
    classes, needed = scenario.tasks[-1].num_seen, method.keeps_exemplars + bool(method.reserved_share)
    if quota(config.memory, classes) < needed:
        raise UserError(
            f"The memory is too small for {classes} classes. "
            f"Set memory.total to {needed * classes} or more, or memory.per_class to {needed} or more."
        )


def make_policy(config: Config) -> Policy:
    augment = config.augment
    return Policy(
        size=config.data.image_size,
        crop=augment.crop,
        padding=augment.padding,
        fill=augment.fill,
        min_area=augment.min_area,
        flip=augment.flip,
        brightness=augment.brightness,
        autoaugment=augment.autoaugment if augment.strong else "none",
        cutout=augment.cutout if augment.strong else 0,
        mean=tuple(augment.mean),
        std=tuple(augment.std),
    )


def make_method(config: Config, fetch_weights: bool = False) -> Method:
    seed_weights(config.seed)
    new_linear = linear if config.model.init == "published" else torch.nn.Linear
    recipe = Recipe(
        partial(build_extractor, config.model, fetch_weights),
        new_linear,
        config.train.first,
        config.train.later,
        own_rebalancing=config.train.rebalance == "published",
    )
    method = _instantiate("method", config.method, recipe)
    if config.plugin._target_:
        method = _instantiate("plugin", config.plugin, method)
    if config.bank.views and not method.accepts_bank:
        raise UserError(
            f"method={config.method.name} cannot use the feature bank: it has no frozen extractors, or its "
            "loss needs their features of the very same view. Set bank.views=0."
        )
    return method


def _instantiate(group: str, component: Any, first_argument: Any) -> Method:
    settings = {field.name: getattr(component, field.name) for field in fields(component)}
    del settings["name"]
    target = settings.pop("_target_")
    settings |= settings.pop("options", {})
    try:
        kind = pkgutil.resolve_name(target)
        # A checkpoint names its method, so nothing else may be called.
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise TypeError("it is no subclass of cpns.engine.methods.base.Method")
        inspect.signature(kind).bind(first_argument, **settings)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"Cannot build the {group} {target}: {error}") from error
    return kind(first_argument, **settings)


def make_loader(name: str, config: Config, ranks: Ranks) -> Loader:
    if config.train.batch_size < MIN_IMAGES_PER_RANK * ranks.count:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is the global batch, and each of the {ranks.count} "
            f"ranks needs {MIN_IMAGES_PER_RANK} images of it. Raise it, or use fewer ranks."
        )
    workers = config.data.workers
    if workers is None:
        workers = min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    # The last batch of an epoch may have taken in a short tail.
    largest_part = -(-(config.train.batch_size + config.train.min_tail) // ranks.count) + MIN_IMAGES_PER_RANK
    return open_loader(
        name,
        make_policy(config),
        ranks.device,
        max_batch=max(largest_part * max(1, steps_ahead(config, ranks, views=1)), config.eval.batch_size),
        workers=workers,
        backend=augment_backend(config, ranks.device),
    )


def augment_backend(config: Config, device: torch.device) -> str:
    """On a CPU the interpreter can check the loss kernel in a real run, but is too slow for images."""
    return resolve_backend(config.runtime.kernels, device) if device.type == "cuda" else "torch"


def scaled_epochs(config: Config, epochs: int) -> int:
    return max(1, round(epochs * config.train.epoch_scale))


def stage_epochs(config: Config, stage: Stage, images: int) -> int:
    for_min_steps = math.ceil(config.train.min_steps / max(1, images // config.train.batch_size))
    return scaled_epochs(config, max(stage.epochs, for_min_steps))


def task_sizes(config: Config, scenario: Scenario) -> list[int]:
    """The number of training images of each task, exemplars included."""
    counts = np.bincount(scenario.train.labels)
    return [
        int(counts[task.num_old : task.num_seen].sum())
        + int(counts[: task.num_old].clip(max=quota(config.memory, max(task.num_old, 1))).sum())
        for task in scenario.tasks
    ]


def estimate_steps(config: Config, scenario: Scenario, first_task: int = 0) -> int:
    """The host's own stages only: enough to tell whether compiling will pay."""
    total = 0
    for index, size in enumerate(task_sizes(config, scenario)[first_task:], first_task):
        epochs = scaled_epochs(config, (config.train.later if index else config.train.first).epochs)
        steps = epochs * -(-size // config.train.batch_size)
        total += min(steps, config.train.max_steps or steps)
    return total


def check_bank_size(config: Config, scenario: Scenario, runtime: Runtime) -> None:
    if not config.bank.views:
        return
    with torch.device("meta"):
        width = build_extractor(config.model).width
    features = max(size * frozen for frozen, size in enumerate(task_sizes(config, scenario)))
    gigabytes = features * config.bank.views * width * runtime.dtype.itemsize / 1e9
    if gigabytes > config.bank.max_gb:
        raise UserError(
            f"The feature bank would grow to {gigabytes:.3g} GB on each rank, and bank.max_gb is "
            f"{config.bank.max_gb:g}. Raise that, or lower bank.views."
        )
