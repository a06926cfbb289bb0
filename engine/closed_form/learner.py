"""Learning in closed form: each image goes through the frozen backbone once, and the head is solved."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.configs.schema import TIMM_PREFIX
from cpns.engine.closed_form.fitting import fit_head, near_copy_groups, score_head, weigh_evidence
from cpns.engine.closed_form.listing import Listing
from cpns.engine.closed_form.pending import find_pending
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.evaluation.metrics import Scores
from cpns.engine.methods.probe import trained_modules
from cpns.engine.models.backbones import Extractor
from cpns.engine.storage.checkpoint import Progress, StagePosition, TrainState
from cpns.engine.training.flop_counter import flop_counter
from cpns.engine.training.learner import Learner, Save, TrainContext
from cpns.pipelines.progress import ProgressReporter
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")


class ClosedFormLearner(Learner):
    """Stores the features of each task's images, and lets `Method.fit` solve the head from all of them."""

    def __init__(self, context: TrainContext, state: TrainState | None) -> None:
        super().__init__(context, state)
        self.store = FeatureStore(state["features"] if state else None)
        scenario = context.scenario
        if not context.method.can_cross_validate():  # the fifth that its stages never see stays held out
            scenario = replace(scenario, has_test_split=True)
        self._pending = context.runtime.ranks.on_main(
            lambda: find_pending(scenario, self.store.state(), context.config.data)
        )
        self.store.update(cross_validated=self._pending.cross_validated)
        self._unread, self._outdated = self._pending.images, self._pending.outdated
        history = state["history"] if state else []
        self._recorded_flops = sum(record.get("flops", {}).get("features", 0) for record in history)

    def learn(self, task: Task, progress: Progress | None, save: Save) -> None:
        context, clock = self.context, self.context.runtime.clock
        self._check_backbone(task)
        with clock.part("features"):
            self._read_images(task, save)
        with clock.part("solving"):
            # One rank decides, since rounding could put a pair on either side of a threshold.
            self.store.update(groups=context.runtime.ranks.on_main(lambda: near_copy_groups(self.store)))
            with flop_counter() as counter:
                self._chosen = fit_head(context.method, self.store, context.runtime.device)
        self._solving_flops = counter.get_total_flops()

    def finish(self, task: Task) -> dict[str, Any]:
        context = self.context
        with context.runtime.clock.part("evaluation"):
            tasks = context.scenario.tasks[: task.index + 1]
            self._scores = score_head(context.method, self.store, tasks, context.runtime.device)
        record = {"chosen": self._chosen, "evidence": weigh_evidence(self.store, self._scores["top1"])}
        if not (planned := context.flops.get(task.index)):
            return record
        # The forecast cannot know of copies, which are not read, or of more photos of old classes, which are.
        features = max(0, planned.image * len(self.store.state()["labels"]) - self._recorded_flops)
        self._recorded_flops += features
        return record | {"flops": planned.parts | {"features": features, "solving": self._solving_flops}}

    def scores(self, task: Task) -> dict[str, Scores]:
        return {"head": self._scores}

    def state(self) -> dict[str, Any]:
        return {"features": self.store.state()}

    def image_counts(self) -> NDArray[np.int64]:
        learnt, tested = self._pending.counts
        return np.stack([learnt, np.zeros_like(tested) if self._pending.cross_validated else tested])

    def _check_backbone(self, task: Task) -> None:
        """Stored features are valid only while the backbone stays as the first task left it."""
        method, model = self.context.method, self.context.config.model
        trained = {weight for stage in method.stages(task) for weight in trained_modules(stage).parameters()}
        is_trained = any(not trained.isdisjoint(each.parameters()) for each in method.classifier().extractors)
        if is_trained and task.index:
            raise UserError(
                f"{type(method).__name__} trains its backbone in task {task.index + 1}, so the stored "
                "features no longer fit it. Train the backbone in the first task only."
            )
        is_pretrained = model._target_ or (model.backbone.startswith(TIMM_PREFIX) and model.pretrained)
        if not (task.index or is_trained or is_pretrained):
            log.warning("The backbone is not pretrained, and this method leaves its weights as they are.")

    def _read_images(self, task: Task, save: Save) -> None:
        """Store the features of the task's images, and of any more images of old classes."""
        context, is_due = self.context, self._unread.labels < task.num_seen
        due, self._unread = self._unread.select(is_due), self._unread.select(~is_due)
        due = self._restore_known(due)
        log.info("task %d: %s images go through the backbone", task.index + 1, f"{len(due):,}")
        extractors = context.method.classifier().extractors
        reporter = ProgressReporter(context.runtime.ranks.is_main)
        context.saver.begin_stage()
        with (
            reporter.track(f"task {task.index + 1}", len(due), "images") as advance,
            closing(
                read_into(self.store, due, context.scenario, context.read_features, extractors)
            ) as rounds,
        ):
            for count in rounds:
                advance(count)
                if context.saver.is_due(lambda: None, last=False):
                    save(StagePosition())

    def _restore_known(self, due: Listing) -> Listing:
        """Store known images again, under their new label, and return those that have no features yet."""
        state = self.store.state()
        rows, outdated = due.rows_in(state), np.zeros(len(state["labels"]), bool)
        outdated[: len(self._outdated)] = self._outdated
        # An image that goes to a later task's class stays until then, for the sake of its features.
        gone = outdated & ~np.isin(state["digests"].numpy(), self._unread.digests)
        self.store, self._outdated = self.store.selected(torch.from_numpy(~gone)), outdated[~gone]
        self.store.append(state["values"][rows[rows >= 0]], due.select(rows >= 0).columns())
        return due.select(rows < 0)


def read_into(
    store: FeatureStore,
    images: Listing,
    scenario: Scenario,
    read: FeatureReader,
    extractors: Sequence[Extractor],
) -> Generator[int, None, None]:
    """Pass the images through the backbone and store them. Yield how many, after each round."""
    for is_test, source in enumerate(scenario.splits.values()):
        part, done = images.select(images.is_test == is_test), 0
        with closing(read.in_rounds(extractors, source, part.ids)) as rounds:
            for features in rounds:
                if not features.isfinite().all():
                    raise UserError("The backbone's features are not finite. Try runtime.precision=fp32.")
                store.append(features, part.select(np.arange(done, done + len(features))).columns())
                done += len(features)
                yield len(features)
