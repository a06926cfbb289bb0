"""The one pass of a task's images through a frozen backbone."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.configs.schema import TIMM_PREFIX, Config
from cpns.engine.closed_form.pending import find_pending
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.models.backbones import Extractor
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.storage.checkpoint import TrainState
from cpns.pipelines.progress import ProgressReporter
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")


class FeatureKeeper:
    """It moves the images that wait in `intake` into `store`, task by task."""

    def __init__(self, config: Config, scenario: Scenario, earlier: TrainState | None, ranks: Ranks) -> None:
        self.store, self._scenario = FeatureStore(earlier["features"] if earlier else None), scenario
        self.intake = ranks.on_main(
            lambda: find_pending(scenario, self.store.state(), config.data.is_user_data)
        )
        self._waits = np.ones(len(self.intake.ids), dtype=bool)
        model = config.model
        if not (model._target_ or (model.backbone.startswith(TIMM_PREFIX) and model.pretrained)):
            log.warning("The backbone is not pretrained, and this method leaves its weights as they are.")

    def read(
        self, task: Task, reader: FeatureReader, extractors: Sequence[Extractor]
    ) -> Generator[None, None, None]:
        """It yields after each round of batches. More images of old classes come with the first new task."""
        due = self._waits & (self.intake.labels < task.num_seen)
        self._waits &= ~due
        total = int(due.sum())
        log.info("task %d: %s images go through the backbone", task.index + 1, f"{total:,}")
        reporter = ProgressReporter(reader.runtime.ranks.is_main)
        with reporter.track(f"task {task.index + 1}", total, "images") as advance:
            for is_test, images in enumerate(self._scenario.splits.values()):
                rows = np.flatnonzero(due & (self.intake.is_test == is_test))
                with closing(reader.in_rounds(extractors, images, self.intake.ids[rows])) as rounds:
                    for values in rounds:
                        self._keep(values, rows[: len(values)])
                        rows = rows[len(values) :]
                        advance(len(values))
                        yield

    def _keep(self, values: torch.Tensor, rows: NDArray[np.intp]) -> None:
        if not values.isfinite().all():
            raise UserError("The backbone's features are not finite. Try runtime.precision=fp32.")
        columns = (self.intake.labels, self.intake.digests, self.intake.held_out)
        self.store.append(values, *(torch.from_numpy(column[rows]) for column in columns))
