"""From the settings to this rank's scenario and loader."""

import os
from functools import partial
from pathlib import Path

import torch

from cpns.configs.errors import UserError
from cpns.configs.schema import Config
from cpns.engine.runtime.choices import augment_backend, steps_ahead
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.augment.policy import make_policy
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.loaders.choice import open_loader
from cpns.pipelines.plan import MIN_IMAGES_PER_RANK
from cpns.pipelines.scenario import Scenario, build_scenario, class_order, split_into_tasks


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


def make_loader(name: str, config: Config, ranks: Ranks) -> Loader:
    if config.train.batch_size < MIN_IMAGES_PER_RANK * ranks.world_size:
        raise UserError(
            f"train.batch_size={config.train.batch_size} is the global batch, and each of the "
            f"{ranks.world_size} ranks needs {MIN_IMAGES_PER_RANK} images of it. "
            "Raise it, or use fewer ranks."
        )
    workers = config.data.workers
    if workers is None:
        workers = min(8, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    # The last batch of an epoch may have taken in a short tail.
    largest_part = (
        -(-(config.train.batch_size + config.train.min_tail) // ranks.world_size) + MIN_IMAGES_PER_RANK
    )
    return open_loader(
        name,
        make_policy(config),
        ranks.device,
        max_batch=max(largest_part * max(1, steps_ahead(config, ranks, views=1)), config.eval.batch_size),
        workers=workers,
        backend=augment_backend(config, ranks.device),
    )
