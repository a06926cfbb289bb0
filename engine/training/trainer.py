"""One task from start to end: grow the model, let each learner learn, score, and save."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import torch

from cpns.engine.methods.build import grow, regrow
from cpns.engine.storage.checkpoint import (
    Progress,
    StagePosition,
    TaskRecord,
    Timing,
    TrainState,
    finished_tasks,
    without_confusion,
)
from cpns.engine.training.learner import Learner, TrainContext
from cpns.engine.training.meter import DivergedError
from cpns.pipelines.scenario import Task

log = logging.getLogger("cpns")


class Trainer:
    def __init__(
        self, context: TrainContext, learners: Sequence[type[Learner]], state: TrainState | None = None
    ) -> None:
        """Start with an untrained method, or restore it and the learners from `state`."""
        self.context, self._clock = context, context.runtime.clock
        self.learners = [learner(context, state) for learner in learners]
        self.history = state["history"] if state else []
        self._interrupted = state["progress"] if state else None
        if state:
            regrow(context.method, finished_tasks(state), context.config.seed)
            if self._interrupted:
                grow(context.method, context.scenario.tasks[len(self.history)], context.config.seed)
            context.runtime.place(context.method)
            context.method.load_state_dict(state["model"])
        self._start_timing(self._interrupted)

    def learn(self, task: Task) -> None:
        """Learn the next task, append its record to `history`, and take a checkpoint."""
        context, method = self.context, self.context.method
        progress, self._interrupted = self._interrupted, None
        self.history = without_confusion(self.history)
        if not progress:
            with self._clock.part("setup"):
                grow(method, task, context.config.seed)
                context.runtime.place(method)
        for learner in self.learners:
            learner.learn(task, progress, self._save_inside_task)
        with self._clock.part("setup"):
            method.finish(task)
            context.runtime.place(method.eval())

        record: dict[str, Any] = {"classes": task.num_new, "parameters": method.classifier().size()}
        record["chosen"] = {}
        if task.index in context.flops:
            record["flops"] = context.flops[task.index].parts
        for learner in self.learners:
            record |= learner.finish(task)
        with self._clock.part("evaluation"):
            scores = self.learners[-1].scores(task)
            context.monitor.scalars({rule: scores[rule]["top1"] for rule in scores}, "accuracy")
        self.history.append(cast(TaskRecord, {**record, "scores": scores, **self._timing()}))
        self._start_timing()  # this save counts for the next task
        self._save(None)
        by_rule = ", ".join(f"{score['top1']:.2f} % by {rule}" for rule, score in scores.items())
        tasks = len(context.scenario.tasks)
        log.info("after task %d of %d, %d classes: %s", task.index + 1, tasks, task.num_seen, by_rule)

    def state(self, progress: Progress | None = None) -> TrainState:
        """Return all that a later process needs to go on. The tensors are not copied."""
        state: dict[str, Any] = dict.fromkeys(TrainState.__annotations__)
        for learner in self.learners:
            state |= learner.state()
        model = dict(self.context.method.state_dict())
        return cast(TrainState, state | {"model": model, "history": self.history, "progress": progress})

    def _save_inside_task(self, position: StagePosition) -> None:
        self._save(Progress(**position, **self._timing()))

    def _save(self, progress: Progress | None) -> None:
        with self._clock.part("saving"):
            state = self.state(progress)
            # A step's gradient can spoil the weights with no later loss to show it.
            finite = torch.stack([tensor.isfinite().all() for tensor in state["model"].values()]).tolist()
            if not all(finite):
                name = list(state["model"])[finite.index(False)]
                raise DivergedError(f"{name} is not finite in task {len(self.history) + bool(progress)}")
            self.context.monitor.flush()
            self.context.saver.save(state)

    def _start_timing(self, earlier: Timing | None = None) -> None:
        """Start a task's counters, from what it had taken `earlier` if it was interrupted."""
        earlier = earlier or Timing(seconds=0, time={}, steps=0)
        self._time_before = Counter(self._clock.read())
        self._time_before.subtract(earlier["time"])
        self._started_at = time.perf_counter() - earlier["seconds"]
        self._steps_before = self.context.monitor.steps_done - earlier["steps"]

    def _timing(self) -> Timing:
        parts = Counter(self._clock.read())
        parts.subtract(self._time_before)
        steps = self.context.monitor.steps_done - self._steps_before
        return Timing(seconds=time.perf_counter() - self._started_at, time=dict(parts), steps=steps)
