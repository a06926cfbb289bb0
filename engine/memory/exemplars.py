"""The exemplar memory, and the training images that each stage gets from it and from the new classes."""

from collections import defaultdict
from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.schema import MemorySettings
from cpns.engine.memory.herding import herd, prototypes
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.sampler import Stream, generator
from cpns.pipelines.scenario import Scenario, Task

Ids = NDArray[np.int64]  # rows of the training set
Choose = Callable[[int, Tensor, int], Tensor | None]  # as `Method.choose_exemplars`
_NONE: Ids = np.empty(0, np.int64)


class StoredMemory(TypedDict):
    """Each class's images, as positions among those it began with, so that a removed file shifts none."""

    exemplars: list[Tensor]
    reserved: list[Tensor]
    balanced: NotRequired[list[Tensor]]  # only inside a task, once it has chosen a balanced set


def quota(budget: MemorySettings, num_classes: int) -> int:
    return budget.per_class if budget.per_class is not None else (budget.total or 0) // num_classes


def own_choice(choose: Choose, label: int, features: Tensor, count: int) -> Ids | None:
    """Return the rows that a method keeps of a class, checked and cut to `count`. None asks for herding."""
    count = min(count, len(features))
    with torch.no_grad():
        if (choice := choose(label, features, count)) is None:
            return None
    rows = torch.as_tensor(choice).cpu()
    is_index = rows.ndim == 1 and rows.dtype in (torch.int32, torch.int64)
    if not is_index or len({row for row in rows[:count].tolist() if 0 <= row < len(features)}) < count:
        raise UserError(
            f"choose_exemplars must return {count} or more different integers from 0 to {len(features) - 1}, "
            f"and returned {rows.flatten()[:10].tolist()} (shape {list(rows.shape)}) for class {label}."
        )
    return rows[:count].long().numpy()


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
        self._balanced: list[Ids] = []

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
        if data == "exemplars":
            return np.concatenate([_NONE, *self.exemplars])
        if data == "balanced":  # until `balance` has chosen, a set of the right size
            count = self._balanced_count(task)
            planned = [*self.exemplars, *(ids[:count] for ids in self._new_classes(task))]
            return np.concatenate(self._balanced or planned)
        return np.concatenate([self.new_ids(task), *(self.exemplars if data == "all" else [])])

    def herding_ids(self, task: Task) -> Ids:
        """Return the images that `update` embeds: the old exemplars that stay, and the new classes."""
        return np.sort(np.concatenate([*self._trimmed(task, self.exemplars), self.new_ids(task)]))

    def balance(self, task: Task, embed: Callable[[Ids], Tensor], ranks: Ranks, choose: Choose) -> None:
        """Choose the "balanced" set: the exemplars, and as many images of each new class."""
        self._balanced = self.exemplars + self._chosen(task, embed, ranks, choose, self._balanced_count(task))

    def update(
        self, task: Task, embed: Callable[[Ids], Tensor], ranks: Ranks, choose: Choose = lambda *_: None
    ) -> Tensor:
        """Cut the old classes' lists, choose the new classes' exemplars, and return the prototypes of all."""
        chosen = self._chosen(task, embed, ranks, choose, self._exemplar_count(task))
        self.exemplars, self._balanced = self._trimmed(task, self.exemplars) + chosen, []
        return prototypes(embed(np.concatenate(self.exemplars)), list(map(len, self.exemplars)))

    def planned_exemplars(self, task: Task) -> list[Ids]:
        """Return as many exemplars of each class as `update` would keep, for a forecast of the run."""
        return self._trimmed(task, [*self.exemplars, *self._new_classes(task)])

    def state(self) -> StoredMemory:
        def positions(lists: list[Ids]) -> list[Tensor]:
            places = (self._places(c)[np.searchsorted(self._members[c], ids)] for c, ids in enumerate(lists))
            return list(map(torch.from_numpy, places))

        state = StoredMemory(exemplars=positions(self.exemplars), reserved=positions(self.reserved))
        if self._balanced:
            state["balanced"] = positions(self._balanced)
        return state

    def load(self, state: StoredMemory) -> None:
        def rows(label: int, at: Ids) -> Ids:
            places = self._places(label)
            return self._members[label][np.searchsorted(places, at[np.isin(at, places)])]

        self.exemplars, self.reserved, self._balanced = (
            [rows(label, at.numpy()) for label, at in enumerate(lists)]
            for lists in (state["exemplars"], state["reserved"], state.get("balanced", []))
        )

    def _chosen(
        self, task: Task, embed: Callable[[Ids], Tensor], ranks: Ranks, choose: Choose, count: int
    ) -> list[Ids]:
        """Return up to `count` images of each new class, best first. What `choose` leaves open is herded."""
        ids = self.herding_ids(task)
        features = embed(ids)

        def pick() -> list[Ids]:
            members = dict(
                enumerate((np.searchsorted(ids, at) for at in self._new_classes(task)), task.num_old)
            )
            picked = {}
            for label, rows in members.items():
                own = own_choice(choose, label, features[torch.from_numpy(rows)], count)
                if own is not None:
                    picked[label] = rows[own]
            left = [label for label in members if label not in picked]
            picked |= dict(zip(left, herd(features, [members[label] for label in left], count), strict=True))
            return [ids[picked[label]] for label in members]

        return ranks.on_main(pick)

    def _places(self, label: int) -> Ids:
        """Return the position of each of a class's images among those that it began with."""
        removed = self._removed.get(label, [])
        return np.delete(np.arange(len(self._members[label]) + len(removed)), removed)

    def _reserved_count(self, task: Task) -> int:
        share, places = self._reserved_share, quota(self._budget, task.num_seen)
        return min(max(1, round(share * places)), places - 1) if share else 0

    def _exemplar_count(self, task: Task) -> int:
        return quota(self._budget, task.num_seen) - self._reserved_count(task)

    def _balanced_count(self, task: Task) -> int:
        return max(map(len, self.exemplars), default=0) or self._exemplar_count(task)

    def _trimmed(self, task: Task, lists: list[Ids]) -> list[Ids]:
        count = self._exemplar_count(task)
        return [ids[:count] for ids in lists]

    def _new_classes(self, task: Task) -> list[Ids]:
        labels = range(task.num_old, task.num_seen)
        if not self._reserved_share:
            return [self._members[label] for label in labels]
        return [np.setdiff1d(self._members[label], self.reserved[label]) for label in labels]
