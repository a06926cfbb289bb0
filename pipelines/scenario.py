"""A dataset cut into tasks. From here on, a label is a position in the class order."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import yaml
from numpy.typing import NDArray

from cpns.configs.errors import UserError, did_you_mean
from cpns.pipelines.index import Conversion, Dataset, Fit, ImageSet, name_list, nfc
from cpns.pipelines.sampler import Stream, generator

MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Task:
    """Task `index` adds the labels from `num_old` up to `num_seen`."""

    index: int
    num_old: int
    num_seen: int

    @property
    def num_new(self) -> int:
        return self.num_seen - self.num_old


@dataclass(frozen=True)
class Scenario:
    """The images and class names of a run, in the order in which its tasks learn them."""

    class_names: list[str]
    tasks: list[Task]
    train: ImageSet
    test: ImageSet
    # By class: the places, among the training images that the run began with, of those removed as unreadable.
    removed: dict[int, list[int]] = field(default_factory=dict)
    has_test_split: bool = True  # False if `test` was held out of `train`
    test_name: str = "test"  # "val" for the user's validation split, "validation" under `data.validation`
    partial_benchmark: bool = False  # it bears a benchmark's name, and has other numbers of images
    unpacked_classes: int = 0  # the images of the first so many come from another run's `images.zip`
    featured_classes: int = 0  # the first so many are known by another run's features, and need no image

    @property
    def splits(self) -> dict[str, ImageSet]:
        return {"train": self.train, "test": self.test}

    @property
    def evaluated_on(self) -> str:
        """What the scores are measured on: "test", "val", "validation" or "held-out"."""
        return self.test_name if self.has_test_split else "held-out"

    def converted(self, conversion: Conversion, fit: Fit | None = None) -> Self:
        """Return the scenario with another way of turning its files into pictures."""
        train, test = (replace(images, conversion=conversion, fit=fit) for images in self.splits.values())
        return replace(self, train=train, test=test)

    def counts(self) -> NDArray[np.int64]:
        """Return the number of training and of test images in each class, [2, classes]."""
        classes = len(self.class_names)
        return np.stack([np.bincount(images.labels, minlength=classes) for images in self.splits.values()])

    def require_test_images(self, tested: NDArray[np.int64] | None = None) -> None:
        """Raise a UserError if a task has no test image. `tested` overrides their number by class."""
        if tested is None:
            tested = self.counts()[1] + (np.arange(len(self.class_names)) < self.featured_classes)
        for task in self.tasks:
            if not tested[task.num_old : task.num_seen].any():
                names = name_list(self.class_names[task.num_old : task.num_seen])
                raise UserError(
                    f"Task {task.index + 1} ({names}) has no test image. Add some, or without a test split, "
                    "give a class 2 different images or more."
                )

    def new_ids(self, task: Task) -> NDArray[np.int64]:
        """Return the rows of the training images of the task's new classes."""
        return np.flatnonzero((self.train.labels >= task.num_old) & (self.train.labels < task.num_seen))

    def test_ids(self, task: Task) -> NDArray[np.int64]:
        """Return the rows of the test images of every class seen by the end of the task."""
        return np.flatnonzero(self.test.labels < task.num_seen)


def class_order(names: Sequence[str], order: str, seed: int, classes: Sequence[str] | None) -> list[int]:
    """Return the dataset's index of the class that gets each label. `order` is shuffled, native or a file."""
    if classes is not None:
        return _indices_by_name(names, classes)
    if order == "native":
        return list(range(len(names)))
    if order == "shuffled":
        # The literature's orders come from NumPy's legacy generator; `default_rng` gives others.
        return np.random.RandomState(seed).permutation(len(names)).tolist()
    return _read_order(Path(os.path.expanduser(order)), len(names))


def _read_order(path: Path, num_classes: int) -> list[int]:
    """Read a class order in TagFex's format: a YAML file whose `class_order` lists native indices."""
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"scenario.order must be shuffled, native or a YAML file: {error}") from error
    order = content.get("class_order") if isinstance(content, dict) else None
    numbers = order if isinstance(order, list) and all(type(index) is int for index in order) else []
    if sorted(numbers) != list(range(num_classes)):
        raise UserError(f"{path} needs a list `class_order` with each of 0 to {num_classes - 1} once.")
    return numbers


def _indices_by_name(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    index_of = {nfc(name): index for index, name in enumerate(names)}
    wanted = [nfc(name) for name in wanted]
    for name, count in Counter(wanted).items():
        if count > 1:
            raise UserError(f"scenario.classes names {name!r} {count} times. Name each class once.")
        if name not in index_of:
            hint = did_you_mean(name, names) or f" It has {name_list(list(map(repr, names)))}."
            raise UserError(f"scenario.classes names {name!r}, which the dataset lacks.{hint}")
    return [index_of[name] for name in wanted]


def split_into_tasks(num_classes: int, base: int | None, increment: int | Sequence[int]) -> list[Task]:
    """Cut the classes into tasks. One increment repeats, and a list gives each later task its size."""
    if isinstance(increment, int):
        edges = [0, *range(base or increment, num_classes, increment), num_classes]
        needed = base or 0
    else:
        edges = np.cumsum([0, *([base] if base else []), *increment]).tolist()
        needed = edges[-1]
    if needed > num_classes:
        raise UserError(
            f"scenario.base and scenario.increment ask for {needed} classes, and there are {num_classes}."
        )
    if edges[-1] > MOST_CLASSES:
        raise UserError(f"A run can learn up to {MOST_CLASSES:,} classes, and these are {edges[-1]:,}.")
    if len(edges) < 2 or edges[1] < 2:
        raise UserError("The first task needs at least 2 classes. Raise scenario.base, or add classes.")
    return [Task(index, edges[index], edges[index + 1]) for index in range(len(edges) - 1)]


def build_scenario(dataset: Dataset, order: list[int], tasks: list[Task], validation: float = 0) -> Scenario:
    """Relabel a dataset in the class order, and drop the classes that no task learns.

    With `validation` > 0, that fraction of each class's training images replaces the test images.
    """
    train, test = _hold_out(dataset, validation) if validation else (dataset.train, dataset.test)
    order = order[: tasks[-1].num_seen]
    label_of = np.full(len(dataset.class_names), -1)
    label_of[order] = np.arange(len(order))

    def relabel(images: ImageSet) -> ImageSet:
        selected = images.select(np.flatnonzero(label_of[images.labels] >= 0))
        return replace(selected, labels=label_of[selected.labels])

    names, is_given = [dataset.class_names[i] for i in order], dataset.has_test_split or bool(validation)
    name = "validation" if validation else dataset.test_name
    scenario = Scenario(names, tasks, relabel(train), relabel(test), has_test_split=is_given, test_name=name)
    scenario.require_test_images()
    return scenario


def _hold_out(dataset: Dataset, fraction: float) -> tuple[ImageSet, ImageSet]:
    """Split off validation images. The run's seed is not used, so all runs are scored on the same ones."""
    images, held = dataset.train, np.zeros(len(dataset.train), dtype=bool)
    originals = np.arange(len(images)) if dataset.originals is None else dataset.originals
    for label, members in images.distinct_rows(originals).items():
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        held[generator(0, Stream.VALIDATION, label).choice(members, count, replace=False)] = True
    return images.partition(np.isin(originals, originals[held]))
