"""Learning in closed form: each image goes through the frozen backbone once, and the head is solved."""

import logging
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.configs.schema import TIMM_PREFIX
from cpns.engine.closed_form.pending import find_pending
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.metrics import Scores, score
from cpns.engine.methods.probe import trained_modules
from cpns.engine.storage.checkpoint import Progress, StagePosition, TrainState
from cpns.engine.training.flop_counter import flop_counter
from cpns.engine.training.learner import Learner, Save, TrainContext
from cpns.pipelines.progress import ProgressReporter
from cpns.pipelines.scenario import Task

log = logging.getLogger("cpns")


class ClosedFormLearner(Learner):
    """Stores the features of each task's images, and lets `Method.fit` solve the head from all of them."""

    def __init__(self, context: TrainContext, state: TrainState | None) -> None:
        super().__init__(context, state)
        self.store = FeatureStore(state["features"] if state else None)
        self._pending = context.runtime.ranks.on_main(
            lambda: find_pending(context.scenario, self.store.state(), context.config.data.is_user_data)
        )
        self._unread = np.ones(len(self._pending.ids), dtype=bool)
        history = state["history"] if state else []
        self._recorded_flops = sum(record.get("flops", {}).get("features", 0) for record in history)

    def learn(self, task: Task, progress: Progress | None, save: Save) -> None:
        context, clock = self.context, self.context.runtime.clock
        self._check_backbone(task)
        with clock.part("features"):
            self._read_images(task, save)
        with clock.part("solving"), torch.no_grad(), flop_counter() as counter:
            splits = (self.store.split(held_out, context.runtime.device) for held_out in (False, True))
            self._chosen = context.method.fit(*splits)
        self._solving_flops = counter.get_total_flops()

    def finish(self, task: Task) -> dict[str, Any]:
        if not (planned := self.context.flops.get(task.index)):
            return {"chosen": self._chosen}
        # The forecast cannot know of copies, which are not read, or of more photos of old classes, which are.
        features = planned.image * len(self.store.state()["labels"]) - self._recorded_flops
        self._recorded_flops += features
        flops = planned.parts | {"features": features, "solving": self._solving_flops}
        return {"chosen": self._chosen, "flops": flops}

    def scores(self, task: Task) -> dict[str, Scores]:
        logits, labels = self.store.held_out_logits(self.context.method, self.context.runtime.device)
        return {"head": score(logits, labels, self.context.scenario.tasks[: task.index + 1])}

    def state(self) -> dict[str, Any]:
        return {"features": self.store.state()}

    def image_counts(self) -> NDArray[np.int64]:
        return self._pending.counts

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
        context, pending = self.context, self._pending
        due = self._unread & (pending.labels < task.num_seen)
        self._unread &= ~due
        log.info("task %d: %s images go through the backbone", task.index + 1, f"{due.sum():,}")
        extractors = context.method.classifier().extractors
        reporter = ProgressReporter(context.runtime.ranks.is_main)
        context.saver.begin_stage()
        with reporter.track(f"task {task.index + 1}", int(due.sum()), "images") as advance:
            for is_test, images in enumerate(context.scenario.splits.values()):
                rows = np.flatnonzero(due & (pending.is_test == is_test))
                with closing(
                    context.read_features.in_rounds(extractors, images, pending.ids[rows])
                ) as rounds:
                    for features in rounds:
                        self._store(features, rows[: len(features)])
                        rows = rows[len(features) :]
                        advance(len(features))
                        if context.saver.is_due(lambda: None, last=False):
                            save(StagePosition())

    def _store(self, features: torch.Tensor, rows: NDArray[np.intp]) -> None:
        if not features.isfinite().all():
            raise UserError("The backbone's features are not finite. Try runtime.precision=fp32.")
        columns = (self._pending.labels, self._pending.digests, self._pending.held_out)
        self.store.append(features, *(torch.from_numpy(column[rows]) for column in columns))
