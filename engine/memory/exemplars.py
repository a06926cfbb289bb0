"""The exemplar memory, and the training images that each stage gets from it and from the new classes."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.configs.schema import MemorySettings
from cpns.engine.memory.herding import herd, prototypes
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.sampler import Stream, generator
from cpns.pipelines.scenario import Scenario, Task

Ids = NDArray[np.int64]  # rows of the training set
_NONE: Ids = np.empty(0, np.int64)


class StoredMemory(TypedDict):
    """Each class's images, as positions among those it began with, so that a removed file shifts none."""

    exemplars: list[Tensor]
    reserved: list[Tensor]


def quota(budget: MemorySettings, num_classes: int) -> int:
    return budget.per_class if budget.per_class is not None else (budget.total or 0) // num_classes


class Memory:
    """Holds each class's exemplars, best first, and its reserved images. The two share the class's quota.

    A list stays empty for a method that keeps no such images.
    """

    def __init__(self, budget: MemorySettings, reserved_share: float, scenario: Scenario, seed: int) -> None:
        self._budget, self._reserved_share, self._seed = budget, reserved_share, seed
        # An old class has no image at all when `cpns add` goes on from a method without a memory.
        self._members = defaultdict(lambda: _NONE, scenario.train.rows_by_label())
        self._removed = scenario.removed
        self.exemplars: list[Ids] = []
        self.reserved: list[Ids] = []

    def begin(self, task: Task) -> None:
        """Cut the reserved images to one size, and reserve some of each new class, never all."""
        if not self._reserved_share:
            return
        count = self._reserved_count(task)
        self.reserved = [ids[:count] for ids in self.reserved[: task.num_old]]
        for label in range(task.num_old, task.num_seen):
            shuffled = generator(self._seed, Stream.RESERVED, label).permutation(self._members[label])
            self.reserved.append(shuffled[1 : 1 + count])

    def new_ids(self, task: Task) -> Ids:
        return np.sort(np.concatenate(self._new_classes(task)))

    def stage_ids(self, task: Task, data: str) -> Ids:
        """Return the training images of a stage on this kind of `Stage.data`."""
        if data == "seen":
            return np.sort(np.concatenate([self._members[label] for label in range(task.num_seen)]))
        if data == "reserved":
            return np.concatenate([_NONE, *self.reserved])
        return np.concatenate([self.new_ids(task), *(self.exemplars if data == "all" else [])])

    def herding_ids(self, task: Task) -> Ids:
        """Return the images that `update` embeds: the old exemplars that stay, and the new classes."""
        return np.sort(np.concatenate([*self._trimmed(task, self.exemplars), self.new_ids(task)]))

    def update(self, task: Task, embed: Callable[[Ids], Tensor], ranks: Ranks) -> Tensor:
        """Cut the old classes' lists, herd the new classes, and return the prototypes of all."""
        ids = self.herding_ids(task)
        features, chosen = embed(ids), []
        if ranks.is_main:
            members = [np.searchsorted(ids, rows) for rows in self._new_classes(task)]
            chosen = [ids[rows] for rows in herd(features, members, self._exemplar_count(task))]
        self.exemplars = self._trimmed(task, self.exemplars) + ranks.broadcast_object(chosen)
        return prototypes(embed(np.concatenate(self.exemplars)), list(map(len, self.exemplars)))

    def planned_exemplars(self, task: Task) -> list[Ids]:
        """Return as many exemplars of each class as `update` would keep, for a forecast of the run."""
        return self._trimmed(task, [*self.exemplars, *self._new_classes(task)])

    def state(self) -> StoredMemory:
        def positions(lists: list[Ids]) -> list[Tensor]:
            places = (self._places(c)[np.searchsorted(self._members[c], ids)] for c, ids in enumerate(lists))
            return list(map(torch.from_numpy, places))

        return StoredMemory(exemplars=positions(self.exemplars), reserved=positions(self.reserved))

    def load(self, state: StoredMemory) -> None:
        def rows(label: int, at: Ids) -> Ids:
            places = self._places(label)
            return self._members[label][np.searchsorted(places, at[np.isin(at, places)])]

        self.exemplars, self.reserved = (
            [rows(label, at.numpy()) for label, at in enumerate(lists)]
            for lists in (state["exemplars"], state["reserved"])
        )

    def _places(self, label: int) -> Ids:
        """Return the position of each of a class's images among those that it began with."""
        removed = self._removed.get(label, [])
        return np.delete(np.arange(len(self._members[label]) + len(removed)), removed)

    def _reserved_count(self, task: Task) -> int:
        share, places = self._reserved_share, quota(self._budget, task.num_seen)
        return min(max(1, round(share * places)), places - 1) if share else 0

    def _exemplar_count(self, task: Task) -> int:
        return quota(self._budget, task.num_seen) - self._reserved_count(task)

    def _trimmed(self, task: Task, lists: list[Ids]) -> list[Ids]:
        count = self._exemplar_count(task)
        return [ids[:count] for ids in lists]

    def _new_classes(self, task: Task) -> list[Ids]:
        labels = range(task.num_old, task.num_seen)
        if not self._reserved_share:
            return [self._members[label] for label in labels]
        return [np.setdiff1d(self._members[label], self.reserved[label]) for label in labels]
