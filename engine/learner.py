"""One task from start to end: grow, train each stage, herd, evaluate."""

import time
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.assembly import scaled_epochs, seed_weights
from cpns.engine.bank import FeatureBank
from cpns.engine.evaluation import Scores, nearest_mean_logits, score
from cpns.engine.features import FeatureCache, FeatureReader
from cpns.engine.memory import herd, prototypes, quota
from cpns.engine.meter import DivergedError
from cpns.engine.methods.base import Method, Stage
from cpns.engine.models.backbones import Extractor
from cpns.engine.monitor import Monitor
from cpns.engine.run_folder import Checkpoint, TaskRecord
from cpns.engine.runtime import Runtime
from cpns.engine.stage_loop import run_stage
from cpns.engine.step import TrainStep
from cpns.pipelines.loader import Loader
from cpns.pipelines.plan import StagePlan
from cpns.pipelines.scenario import Scenario, Task


class Learner:
    def __init__(
        self,
        config: Config,
        scenario: Scenario,
        method: Method,
        runtime: Runtime,
        loader: Loader,
        monitor: Monitor,
    ) -> None:
        self.config, self.scenario, self.method = config, scenario, method
        self.runtime, self.loader, self.monitor = runtime, loader, monitor
        self.exemplars: list[NDArray[np.int64]] = []  # for each class: rows of the training set, best first
        self._read = FeatureReader(loader, runtime, config.eval.batch_size)
        self._train_features = FeatureCache(self._read, scenario.train)
        self._test_features = FeatureCache(self._read, scenario.test)

    def learn(self, task: Task) -> TaskRecord:
        started, steps_before = time.perf_counter(), self.monitor.steps_done
        self._grow(task)
        self._train(task)
        self.method.finish(task)
        self.method.eval()
        self._require_finite_weights(task)
        scores = self._evaluate(task, self._update_memory(task))
        self.monitor.scalars({rule: scores[rule]["top1"] for rule in scores}, "accuracy")
        seconds, steps = time.perf_counter() - started, self.monitor.steps_done - steps_before
        return TaskRecord(scores=scores, seconds=seconds, steps=steps)

    def exemplar_positions(self) -> list[Tensor]:
        """Positions within each class, which do not move when `scenario.max_tasks` brings more classes."""
        return [
            torch.from_numpy(np.searchsorted(self._members(label), ids))
            for label, ids in enumerate(self.exemplars)
        ]

    def restore(self, checkpoint: Checkpoint) -> None:
        for task in self.scenario.tasks[: len(checkpoint["history"])]:
            self._grow(task)
            self.method.finish(task)
        self.method.load_state_dict(checkpoint["model"])
        self.exemplars = [
            self._members(label)[at.numpy()] for label, at in enumerate(checkpoint["exemplars"])
        ]

    def _members(self, label: int) -> NDArray[np.int64]:
        return np.flatnonzero(self.scenario.train.labels == label)

    def _grow(self, task: Task) -> None:
        seed_weights(self.config.seed, task.index)
        self.method.grow(task)
        self.runtime.place(self.method)

    def _train(self, task: Task) -> None:
        config, images = self.config, self.scenario.train
        new_ids = self.scenario.new_ids(task)
        all_ids = np.concatenate([new_ids, *self.exemplars])
        stages = self.method.stages(task)
        bank = None
        if config.bank.views and stages[0].frozen:
            bank = FeatureBank(
                config.bank, self._read, stages[0].frozen, images, all_ids, seed=config.seed, task=task.index
            )
        for index, stage in enumerate(stages):
            stage = replace(stage, epochs=scaled_epochs(config, stage.epochs))
            plan = StagePlan(
                all_ids if stage.replay else new_ids,
                seed=config.seed,
                task=task.index,
                stage=index,
                epochs=stage.epochs,
                views=stage.views,
                batch_size=config.train.batch_size,
                ranks=self.runtime.ranks.count,
                max_steps=config.train.max_steps,
                min_tail=config.train.min_tail,
            )
            self._train_stage(task, stage, plan, bank if stage.frozen else None)

    def _train_stage(self, task: Task, stage: Stage, plan: StagePlan, bank: FeatureBank | None) -> None:
        settings = self.config.train
        step = TrainStep(
            self.method,
            stage,
            task,
            self.runtime,
            batch_size=settings.batch_size,
            clip_norm=settings.clip_norm,
            banked=bank is not None,
        )
        with self.monitor.stage(task.index, stage.name, plan.steps) as monitor:
            run_stage(
                step,
                plan,
                loader=self.loader,
                images=self.scenario.train,
                ranks=self.runtime.ranks,
                monitor=monitor,
                bank=bank,
                after_epoch=partial(self._watch, task, step),
            )

    def _watch(self, task: Task, step: TrainStep, epochs_done: int) -> None:
        if self.config.eval.every and epochs_done % self.config.eval.every == 0:
            step.share_statistics()
            self.monitor.scalars({"during_training": self._evaluate(task)["head"]["top1"]}, "accuracy")

    def _require_finite_weights(self, task: Task) -> None:
        """The last step's gradient can spoil the weights with no later loss to show it."""
        for name, tensor in self.method.state_dict().items():
            if not tensor.isfinite().all():
                raise DivergedError(f"{name} is not finite at the end of task {task.index + 1}")

    def _extractors(self) -> list[Extractor]:
        return cast(list[Extractor], list(self.method.classifier().extractors))

    def _update_memory(self, task: Task) -> Tensor:
        """Cut the old classes' lists, herd the new classes, and return the prototypes of all."""
        count = quota(self.config.memory, task.num_seen)
        kept = [ids[:count] for ids in self.exemplars]
        ids = np.sort(np.concatenate([*kept, self.scenario.new_ids(task)]))
        features = self._train_features(self._extractors(), ids)
        labels = self.scenario.train.labels[ids]
        chosen = []
        if self.runtime.ranks.is_main:
            members = [np.flatnonzero(labels == label) for label in range(task.num_old, task.num_seen)]
            chosen = [ids[rows] for rows in herd(features, members, count)]
        self.exemplars = kept + self.runtime.ranks.from_main(chosen)
        features = self._train_features(self._extractors(), np.concatenate(self.exemplars))
        return prototypes(features, list(map(len, self.exemplars)))

    @torch.no_grad()
    def _evaluate(self, task: Task, class_means: Tensor | None = None) -> dict[str, Scores]:
        ids = self.scenario.test_ids(task)
        features = self._test_features(self._extractors(), ids).float()
        labels = torch.from_numpy(self.scenario.test.labels[ids]).to(features.device)
        logits = {"head": self.method.classifier().head(features)}
        if class_means is not None:
            logits["nme"] = nearest_mean_logits(features, class_means)
        seen = self.scenario.tasks[: task.index + 1]
        return {rule: score(values, labels, seen) for rule, values in logits.items()}
