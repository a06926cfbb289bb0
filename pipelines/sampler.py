"""The sampler: which images, in which augmented views, make up each step.

Everything here is a function of its arguments. No generator carries over from one epoch to the next, so
a run can start at any step, and every rank derives the same global batch without talking to the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

# BatchNorm cannot train on one row, and a batch is never padded: that would corrupt its statistics.
MIN_IMAGES_PER_RANK = 2


class Stream(IntEnum):
    """The uses of a run's seed. Each has a separate random stream, so that none disturbs another."""

    WEIGHTS = 1
    BATCHES = 2
    BANK = 3
    VALIDATION = 4
    RESERVED = 5


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return the random generator for one use of the seed, at a position such as (task, stage, epoch)."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def draw_view_seeds(random: np.random.Generator, views: int, images: int) -> NDArray[np.uint64]:
    return random.integers(2**64, size=(views, images), dtype=np.uint64)


def rank_slice(size: int, rank: int, ranks: int) -> slice:
    """Return a rank's slice of a global batch. The slices differ in length by at most one."""
    return slice(size * rank // ranks, size * (rank + 1) // ranks)


@dataclass(frozen=True)
class GlobalBatch:
    """The images of one step on all ranks together, with a seed for each of their views."""

    epoch: int
    ids: NDArray[np.int64]  # [b]
    view_seeds: NDArray[np.uint64]  # [views, b]


class StageSampler:
    """Yields a stage's batches. Every epoch is one uniform shuffle of `ids`, cut into batches."""

    def __init__(
        self,
        ids: NDArray[np.int64],
        *,
        seed: int,
        task: int,
        stage: int,
        epochs: int,
        views: int,
        batch_size: int,
        ranks: int,
        max_steps: int | None = None,
        min_tail: int = 0,
    ) -> None:
        smallest_batch = MIN_IMAGES_PER_RANK * ranks
        # A stage with too few images to go round shows each of them several times, in different views.
        self._ids = np.tile(ids, -(-smallest_batch // len(ids)))
        self._seed, self._task, self._stage = seed, task, stage
        self.views, self.batch_size, self.images = views, batch_size, len(self._ids)
        self._distinct, self._min_tail = len(ids), min_tail
        self.steps_per_epoch = self.steps_per_epoch_on(ranks)
        self._edges = [*range(0, self.steps_per_epoch * batch_size, batch_size), len(self._ids)]
        self.steps = min(epochs * self.steps_per_epoch, max_steps or epochs * self.steps_per_epoch)

    def steps_per_epoch_on(self, ranks: int) -> int:
        """Return the number of batches in an epoch. A last one that is too small joins the one before it."""
        smallest_tail = max(MIN_IMAGES_PER_RANK * ranks, min(self._min_tail, self.batch_size))
        return 1 + max(0, self._distinct - smallest_tail) // self.batch_size

    def epochs_before(self, step: int) -> float:
        """Return the fractional number of epochs before `step`, for the learning rate.

        It counts as a single rank would, so that a batch has the same learning rate on any number of ranks.
        """
        epoch, index = divmod(step, self.steps_per_epoch)
        on_one = self.steps_per_epoch_on(1)
        return (epoch * on_one + index) / on_one

    def step_at(self, step: int, steps_per_epoch: int) -> int:
        """Convert a step of a stage whose epochs had another length into the step to resume from.

        If only a tail was left that is now part of the batch before it, that batch is trained again.
        """
        epoch, index = divmod(step, steps_per_epoch)
        return min(epoch * self.steps_per_epoch + min(index, self.steps_per_epoch - 1), self.steps - 1)

    def __iter__(self) -> Iterator[GlobalBatch]:
        return self.starting_at(0)

    def starting_at(self, first_step: int) -> Iterator[GlobalBatch]:
        for step in range(first_step, self.steps):
            epoch, index = divmod(step, self.steps_per_epoch)
            if index == 0 or step == first_step:
                random = generator(self._seed, Stream.BATCHES, self._task, self._stage, epoch)
                order = random.permutation(self._ids)
                view_seeds = draw_view_seeds(random, self.views, len(order))
            part = slice(self._edges[index], self._edges[index + 1])
            yield GlobalBatch(epoch, order[part], view_seeds[:, part])


@dataclass(frozen=True)
class Request:
    """A batch that a loader is asked for. Each view depends only on its image and its seed."""

    ids: NDArray[np.int64]  # [b]: rows of the ImageSet, b >= 1
    view_seeds: NDArray[np.uint64] | None  # [views, b]; None for one view by the evaluation transform

    @property
    def views(self) -> int:
        return 1 if self.view_seeds is None else len(self.view_seeds)
