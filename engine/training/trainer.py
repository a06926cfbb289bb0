"""One task from start to end: grow, train each stage, solve or herd, evaluate."""

import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.closed_form.learner import FeatureKeeper
from cpns.engine.evaluation.evaluator import Evaluator
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.memory.exemplars import Memory
from cpns.engine.methods.base import Method, Stage, TaskData
from cpns.engine.methods.build import grow, regrow
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.storage.checkpoint import (
    Progress,
    TaskRecord,
    Timing,
    TrainState,
    finished_tasks,
    past_the_stages,
    without_confusion,
)
from cpns.engine.training.bank import FeatureBank
from cpns.engine.training.flop_counter import flop_counter
from cpns.engine.training.flops import TaskFlops
from cpns.engine.training.meter import DivergedError
from cpns.engine.training.monitor import Monitor
from cpns.engine.training.saver import Saver
from cpns.engine.training.stage_loop import run_stage
from cpns.engine.training.step import TrainStep
from cpns.engine.training.workload import stage_epochs
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.sampler import StageSampler
from cpns.pipelines.scenario import Scenario, Task


class Trainer:
    def __init__(
        self,
        config: Config,
        scenario: Scenario,
        method: Method,
        runtime: Runtime,
        loader: Loader,
        monitor: Monitor,
        saver: Saver,
        keeper: FeatureKeeper | None = None,
        flops: dict[int, TaskFlops] | None = None,
    ) -> None:
        self._flops = flops or {}
        self.config, self.scenario, self.method = config, scenario, method
        self.runtime, self.loader, self.monitor, self.saver = runtime, loader, monitor, saver
        self.memory = Memory(config.memory, method.reserved_share, scenario, config.seed)
        self.history: list[TaskRecord] = []
        self.prototypes: Tensor | None = None
        self._read = FeatureReader(loader, runtime, config.eval.batch_size)
        self._keeper, self.kept = keeper, keeper.store if keeper else None
        self._evaluator = Evaluator(method, scenario, self._read, self.kept)
        self._interrupted: Progress | None = None
        self._clock = runtime.clock
        self._start_counting()

    def restore(self, state: TrainState) -> None:
        self.history, self.prototypes = state["history"], state["prototypes"]
        self._interrupted = state["progress"]
        regrow(self.method, finished_tasks(state), self.config.seed)
        if self._interrupted:
            grow(self.method, self.scenario.tasks[len(self.history)], self.config.seed)
        self.runtime.place(self.method)
        self.method.load_state_dict(state["model"])
        self.memory.load(state["memory"])
        self._start_counting(self._interrupted)

    def learn(self, task: Task) -> None:
        start, self._interrupted = self._interrupted, None
        self.history = without_confusion(self.history)
        if not start:
            with self._clock.part("setup"):
                grow(self.method, task, self.config.seed)
                self.runtime.place(self.method)
                self.memory.begin(task)
        stages = self.method.stages(task)
        keeps_all = any(stage.data == "seen" for stage in stages)
        self._train(task, stages, start)
        chosen, solving_flops = self._fit(task, self._keeper, len(stages)) if self._keeper else ({}, 0)
        with self._clock.part("setup"):
            self.method.finish(task)
            self.runtime.place(self.method.eval())
        with self._clock.part("herding"):
            if self.method.keeps_exemplars:
                self.prototypes = self.memory.update(task, self._evaluator.embedding(), self.runtime.ranks)
            else:
                self.memory.forget(task)
        with self._clock.part("evaluation"):
            scores = self._evaluator.scores(task, self.prototypes)
            self.monitor.scalars({rule: scores[rule]["top1"] for rule in scores}, "accuracy")
        parameters = self.method.classifier().size()
        stored = sum(map(len, (*self.memory.exemplars, *self.memory.reserved)))
        if keeps_all:
            stored = len(self.memory.stage_ids(task, "seen"))
        self.history.append(
            TaskRecord(
                classes=task.num_new,
                scores=scores,
                parameters=parameters,
                stored_images=stored,
                chosen=chosen,
                **self._spent(),
            )
        )
        if task.index in self._flops:
            self.history[-1]["flops"] = self._task_flops(task, solving_flops)
        self._start_counting()  # this save counts for the next task
        self._save(task, None)

    def _train(self, task: Task, stages: list[Stage], start: Progress | None) -> None:
        config, bank, bank_age = self.config, None, 0
        for index, stage in enumerate(stages):
            with self._clock.part("setup"):
                if not (size := len(self.memory.stage_ids(task, stage.data))):
                    continue  # no class had an image to spare for reserving
                stage = replace(stage, epochs=stage_epochs(config, stage, size))
                plan = self._plan(task, index, stage)
                done = _steps_done(start, index, plan)
                banked = bool(config.bank.views and stage.frozen)
                bank_age += banked * (done // plan.steps_per_epoch)
                if done == plan.steps:
                    continue
                if banked and bank is None:
                    images, ids = self.scenario.train, self.memory.stage_ids(task, "all")
                    position = {"seed": config.seed, "task": task.index, "age": bank_age}
                    bank = FeatureBank(config.bank, self._read, stage.frozen, images, ids, **position)
                resumed = start if start and start["stage"] == index else None
                if not resumed:
                    with torch.no_grad():
                        stage.prepare(self._task_data(task))
            self._train_stage(task, index, stage, plan, done, resumed, bank if banked else None)

    def _fit(self, task: Task, keeper: FeatureKeeper, stages: int) -> tuple[dict[str, float], int]:
        """Read the task's images and solve. Return what the method chose, and the solving's FLOPs."""
        self.saver.begin_stage()
        reading = keeper.read(task, self._read, self.method.classifier().extractors)
        with self._clock.part("features"), closing(reading):
            for done, _ in enumerate(reading, 1):
                if self.saver.is_due(lambda: None, last=False):
                    self._save(task, past_the_stages(stages, self._spent(), done))
        with self._clock.part("solving"), torch.no_grad(), flop_counter() as counter:
            splits = (keeper.store.split(held, self.runtime.device) for held in (False, True))
            chosen = self.method.fit(*splits)
        return chosen, counter.get_total_flops()

    def _task_flops(self, task: Task, solving: int) -> dict[str, int]:
        planned = self._flops[task.index]
        if not self.kept:
            return planned.parts
        # The plan cannot know of copies, which are not read, or of more photos of old classes, which are.
        so_far = planned.image * len(self.kept.state()["labels"])
        earlier = sum(record.get("flops", {}).get("features", 0) for record in self.history)
        return planned.parts | {"features": so_far - earlier, "solving": solving}

    def _plan(self, task: Task, index: int, stage: Stage) -> StageSampler:
        return StageSampler(
            self.memory.stage_ids(task, stage.data),
            seed=self.config.seed,
            task=task.index,
            stage=index,
            epochs=stage.epochs,
            views=stage.views,
            batch_size=self.config.train.batch_size,
            ranks=self.runtime.ranks.world_size,
            max_steps=self.config.train.max_steps,
            min_tail=self.config.train.min_tail,
        )

    def _train_stage(
        self,
        task: Task,
        index: int,
        stage: Stage,
        plan: StageSampler,
        first_step: int,
        resumed: Progress | None,
        bank: FeatureBank | None,
    ) -> None:
        settings = self.config.train
        with self._clock.part("setup"):
            step = TrainStep(
                self.method,
                stage,
                task,
                self.runtime,
                batch_size=settings.batch_size,
                clip_norm=settings.clip_norm,
                banked=bank is not None,
                log_prior=self._log_prior(task, stage) if settings.rebalance == "prior" else None,
            )
            if resumed:
                step.optimizers.load(resumed["optimizers"])
        self.saver.begin_stage()
        watched = self.monitor.stage(task.index, index, stage.name, plan, first_step)
        with self._clock.part("steps"), watched as monitor, closing(step):
            for done in run_stage(
                stage,
                step,
                plan,
                first_step,
                loader=self.loader,
                images=self.scenario.train,
                runtime=self.runtime,
                monitor=monitor,
                bank=bank,
            ):
                if self.saver.is_due(lambda: monitor.read_losses(step), last=done == plan.steps):
                    monitor.log_losses(step)
                    optimizers = step.optimizers.state() if done < plan.steps else {}
                    progress = Progress(
                        stage=index,
                        step=done,
                        steps_per_epoch=plan.steps_per_epoch,
                        ranks=self.runtime.ranks.world_size,
                        optimizers=optimizers,
                        **self._spent(),
                    )
                    self._save(task, progress)
                if self.config.eval.every and done % (self.config.eval.every * plan.steps_per_epoch) == 0:
                    with self._clock.part("evaluation"):
                        step.broadcast_buffers()
                        accuracy = self._evaluator.scores(task)["head"]["top1"]
                        self.monitor.scalars({"during_training": accuracy}, "accuracy")

    def _class_counts(self, task: Task, data: str) -> Tensor:
        labels = self.scenario.train.labels[self.memory.stage_ids(task, data)]
        return torch.from_numpy(np.bincount(labels, minlength=task.num_seen)).to(self.runtime.device)

    def _log_prior(self, task: Task, stage: Stage) -> Tensor:
        """A class that the stage never shows is all but left out of the softmax."""
        counts = self._class_counts(task, stage.data)
        return (counts / counts.max()).clamp(min=1e-12).log()

    def _task_data(self, task: Task) -> TaskData:
        images, ids = self.scenario.train, self.memory.new_ids(task)
        return TaskData(
            counts=self._class_counts(task, "all"),
            new_labels=torch.from_numpy(images.labels[ids]).to(self.runtime.device),
            new_features=lambda extractor: self._read([extractor], images, ids).float(),
        )

    def _start_counting(self, earlier: Timing | None = None) -> None:
        """`earlier` is what the task took before it was interrupted."""
        earlier = earlier or Timing(seconds=0, time={}, steps=0)
        self._time_before = Counter(self._clock.read())
        self._time_before.subtract(earlier["time"])
        self._started_at = time.perf_counter() - earlier["seconds"]
        self._steps_before = self.monitor.steps_done - earlier["steps"]

    def _spent(self) -> Timing:
        parts = Counter(self._clock.read())
        parts.subtract(self._time_before)
        seconds = time.perf_counter() - self._started_at
        return Timing(seconds=seconds, time=dict(parts), steps=self.monitor.steps_done - self._steps_before)

    def _save(self, task: Task, progress: Progress | None) -> None:
        with self._clock.part("saving"):
            weights = self.method.state_dict()
            # A step's gradient can spoil the weights with no later loss to show it.
            finite = torch.stack([tensor.isfinite().all() for tensor in weights.values()]).tolist()
            if not all(finite):
                raise DivergedError(
                    f"{list(weights)[finite.index(False)]} is not finite in task {task.index + 1}"
                )
            self.monitor.flush()
            self.saver.save(
                TrainState(
                    model=dict(weights),
                    memory=self.memory.state(),
                    features=self.kept.state() if self.kept else None,
                    prototypes=self.prototypes,
                    history=self.history,
                    progress=progress,
                )
            )


def _steps_done(start: Progress | None, stage: int, plan: StageSampler) -> int:
    """In this plan, which may cut an epoch otherwise than the one that `start` was saved in."""
    if not start or stage > start["stage"]:
        return 0
    if stage < start["stage"] or not start["optimizers"]:
        return plan.steps
    return plan.step_at(start["step"], start["steps_per_epoch"] or plan.steps_per_epoch_on(start["ranks"]))
