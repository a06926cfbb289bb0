"""Builds a run's scenario and loader from its settings."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.datasets import DATASETS, dataset_root
from cpns.configs.errors import UserError
from cpns.configs.schema import Config
from cpns.engine.runs.listing import load_on_ranks
from cpns.engine.runtime.choices import augment_backend, steps_ahead
from cpns.engine.runtime.launcher import read_placement
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.augment.policy import make_conversion, make_policy
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.datasets.custom import load_custom
from cpns.pipelines.index import Dataset, name_list
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.loaders.choice import open_loader
from cpns.pipelines.sampler import MIN_IMAGES_PER_RANK
from cpns.pipelines.scenario import Scenario, build_scenario, class_order, split_into_tasks

log = logging.getLogger("cpns")


def make_scenario(config: Config, ranks: Ranks | None = None, is_new: bool = False) -> Scenario:
    data, split = config.data, config.scenario
    root = dataset_root(data.dataset, data.root)
    load, ranks = partial(load_dataset, data.dataset, root, data), ranks or Ranks(torch.device("cpu"))
    if data._target_:
        load = partial(load_custom, root.absolute(), data._target_, data.options, data.layout == "legacy")
    dataset = load_on_ranks(load, root, ranks)
    if is_new:  # a run that has begun may have lost files that it could not read
        require_listed_files(dataset, root)
    is_partial = _is_partial_benchmark(data.dataset, dataset, root, is_new)
    order = class_order(dataset.class_names, split.order, split.order_seed, split.classes)
    tasks = split_into_tasks(len(order), split.base, split.increment)[: split.max_tasks]
    return replace(build_scenario(dataset, order, tasks, data.validation), partial_benchmark=is_partial)


def require_listed_files(dataset: Dataset, root: Path) -> None:
    """Refuse a public dataset that lacks some of the images in its own lists."""
    if dataset.missing:
        raise UserError(
            f"{root} lists {len(dataset.missing):,} images that it lacks: {name_list(dataset.missing)}. "
            "Unpack the dataset again, or take them out of its lists."
        )


def convert_for_model(scenario: Scenario, config: Config, any_size: bool = False) -> Scenario:
    """Give the images their conversion to RGB and, for a model of one small size, `predict`'s view."""
    is_cut = config.augment.crop == "pad" and (config.data.is_user_data or any_size)
    fit = make_policy(config).evaluation.fit if is_cut else None
    return scenario.converted(make_conversion(config), fit)


def _is_partial_benchmark(name: str, dataset: Dataset, root: Path, is_new: bool) -> bool:
    """Return whether a benchmark has other numbers of images than published. Refuse other classes."""
    if (official := DATASETS[name].official) is None:
        return False
    classes, train, test = len(dataset.class_names), len(dataset.train), len(dataset.test)
    if is_new and classes != official.classes:
        raise UserError(
            f"{root} has {classes} classes, so it is not {name}, which has {official.classes}. "
            "To use this recipe on other images, add data.dataset=folder. "
            "For photos, dataset=folder also brings their size and crops."
        )
    is_partial = (classes, train, test) != (official.classes, official.train or train, official.test)
    if is_partial:
        log.warning(
            "%s has %s training and %s test images, which is not the whole of %s as published. "
            "Its results will bear that name, and are not comparable with the papers'.",
            *(root, f"{train:,}", f"{test:,}", name),
        )
    return is_partial


def log_classes(scenario: Scenario, counts: NDArray[np.int64], learns_all: bool) -> None:
    """Log how many images of each class the run learns and tests on, which `counts` has as [2, classes]."""
    names = [name if name.isprintable() else repr(name) for name in scenario.class_names]
    if not counts[1].any():
        listed = ", ".join(f"{name} ({count})" for name, count in zip(names, counts[0], strict=True))
        log.info("%d classes, with their images, all of which are learnt: %s", len(names), listed)
        return
    if not (scenario.has_test_split or learns_all):
        log.info("The data has no test split, so a fifth of each class is held out.")
    if untested := [name for name, count in zip(names, counts[1], strict=True) if not count]:
        log.warning("There is no test image of %s, so accuracy leaves that out.", name_list(untested))
    listed = ", ".join(f"{name} ({train} + {test})" for name, train, test in zip(names, *counts, strict=True))
    log.info("%d classes, with their training and test images: %s", len(names), listed)


def make_loader(name: str, config: Config, ranks: Ranks, augment_kernel: str | None = None) -> Loader:
    workers = config.data.workers
    if workers is None:
        workers = min(8, (os.cpu_count() or 1) // read_placement().local_world_size)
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
        backend=augment_kernel or augment_backend(config, ranks.device),
    )
