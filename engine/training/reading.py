"""The one pass of a task's images through a frozen backbone."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
import torch
from tqdm import tqdm

from cpns.configs.errors import UserError
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.memory.features import FeatureStore
from cpns.engine.memory.intake import Intake
from cpns.engine.models.backbones import Extractor
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")


class FeatureKeeper:
    """It moves the images that wait in `intake` into `store`, task by task."""

    def __init__(self, scenario: Scenario, store: FeatureStore, intake: Intake) -> None:
        self.store, self._scenario, self._intake = store, scenario, intake
        self._waits = np.ones(len(intake.ids), dtype=bool)

    def read(
        self, task: Task, reader: FeatureReader, extractors: Sequence[Extractor]
    ) -> Generator[None, None, None]:
        """It yields after each round of batches. More images of old classes come with the first new task."""
        intake = self._intake
        due = self._waits & (intake.labels < task.num_seen)
        self._waits &= ~due
        log.info("task %d: %s images go through the backbone", task.index + 1, f"{due.sum():,}")
        quiet = None if reader.runtime.ranks.is_main else True
        with tqdm(total=int(due.sum()), unit="image", leave=False, disable=quiet) as bar:
            for is_test, images in enumerate(self._scenario.splits.values()):
                rows = np.flatnonzero(due & (intake.is_test == is_test))
                with closing(reader.in_rounds(extractors, images, intake.ids[rows])) as rounds:
                    for values in rounds:
                        if not values.isfinite().all():
                            raise UserError(
                                "The backbone's features are not finite. Try runtime.precision=fp32."
                            )
                        read, rows = rows[: len(values)], rows[len(values) :]
                        columns = (intake.labels, intake.digests, intake.held_out)
                        self.store.append(values, *(torch.from_numpy(column[read]) for column in columns))
                        bar.update(len(values))
                        yield
