"""Learning by gradient: a method's stages go through the step loop, and then exemplars are herded."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from cpns.configs.errors import UserError
from cpns.engine.evaluation.evaluator import Evaluator
from cpns.engine.evaluation.metrics import Scores
from cpns.engine.memory.exemplars import Ids, Memory
from cpns.engine.methods.base import Stage
from cpns.engine.methods.build import seed_weights
from cpns.engine.storage.checkpoint import Progress, StagePosition, TrainState
from cpns.engine.training.bank import FeatureBank
from cpns.engine.training.learner import Learner, Save, TrainContext
from cpns.engine.training.passes import Passes
from cpns.engine.training.stage_loop import run_stage, seed_dropout
from cpns.engine.training.step import TrainStep
from cpns.engine.training.workload import make_sampler, stage_epochs
from cpns.pipelines.sampler import StageSampler
from cpns.pipelines.scenario import Task


class GradientLearner(Learner):
    """Trains the stages that the method lists for a task. A task without stages takes no step."""

    def __init__(self, context: TrainContext, state: TrainState | None) -> None:
        super().__init__(context, state)
        config, method = context.config, context.method
        self.memory = Memory(config.memory, method.reserved_share, context.scenario, config.seed)
        self._prototypes = state["prototypes"] if state else None
        self._evaluator = Evaluator(method, context.scenario, context.read_features)
        self._passes = Passes(config, method, context.scenario.train, context.loader, context.read_features)
        self._clock, self._rereads_all = context.runtime.clock, False
        if state and state["memory"]:
            self.memory.load(state["memory"])

    def learn(self, task: Task, progress: Progress | None, save: Save) -> None:
        context, config = self.context, self.context.config
        if not progress:
            with self._clock.part("setup"):
                self.memory.begin(task)
        stages = context.method.stages(task)
        self._rereads_all = any(stage.data == "seen" for stage in stages)
        bank, bank_age = None, 0
        for index, stage in enumerate(stages):
            with self._clock.part("setup"):
                if not len(ids := self.memory.stage_ids(task, stage.data)):
                    continue  # there are no exemplars yet, or no class had an image to spare for reserving
                sampler = make_sampler(config, task, index, stage, ids, context.runtime.ranks.world_size)
                done = _steps_done(progress, index, sampler)
                banked = bool(config.bank.views and stage.frozen)
                if banked:
                    bank_age += done // sampler.steps_per_epoch
                if done == sampler.steps:
                    continue
                optimizers = progress["optimizers"] if progress and progress["stage"] == index else None
                if stage.data == "balanced" and not optimizers:
                    ids = self._balanced_ids(task, index)
                    sampler = make_sampler(config, task, index, stage, ids, context.runtime.ranks.world_size)
                stage = replace(stage, epochs=stage_epochs(config, stage, len(ids)))
                if banked and bank is None:
                    bank = self._make_bank(task, stage, bank_age)
                step = self._make_step(task, stage, banked, optimizers)
            with closing(step):
                self._train(task, index, stage, step, sampler, done, bank if banked else None, save)
            del step  # or its optimisers' state would stay while the next stage makes its own

    def finish(self, task: Task) -> dict[str, Any]:
        if self.context.method.keeps_exemplars:
            with self._clock.part("herding"):
                self._seed(task, 0)
                embed, choose = self._evaluator.embedding(), self.context.method.choose_exemplars
                self._prototypes = self.memory.update(task, embed, self.context.runtime.ranks, choose)
        if self._rereads_all:
            return {"stored_images": len(self.memory.stage_ids(task, "seen"))}
        return {"stored_images": sum(map(len, (*self.memory.exemplars, *self.memory.reserved)))}

    def scores(self, task: Task) -> dict[str, Scores]:
        return self._evaluator.scores(task, self._prototypes)

    def state(self) -> dict[str, Any]:
        method = self.context.method
        if not (method.keeps_exemplars or method.reserved_share):
            return {}
        return {"memory": self.memory.state(), "prototypes": self._prototypes}

    def _seed(self, task: Task, *position: int) -> None:
        """Seed PyTorch for a method's own code, alike on every rank and after any interruption."""
        seed_weights(self.context.config.seed, task.index, *position)
        seed_dropout(torch.initial_seed(), self.context.runtime.device)

    def _balanced_ids(self, task: Task, stage: int) -> Ids:
        method = self.context.method.eval()
        if not method.keeps_exemplars:
            raise UserError(
                f"{type(method).__name__} trains on a balanced set, and keeps no exemplars for it."
            )
        with self._clock.part("herding"):
            self._seed(task, 1, stage)
            embed = self._evaluator.embedding()
            self.memory.balance(task, embed, self.context.runtime.ranks, method.choose_exemplars)
        return self.memory.stage_ids(task, "balanced")

    def _make_bank(self, task: Task, stage: Stage, age: int) -> FeatureBank:
        context, ids = self.context, self.memory.stage_ids(task, "all")
        position = {"seed": context.config.seed, "task": task.index, "age": age}
        images, read = context.scenario.train, context.read_features
        return FeatureBank(context.config.bank, read, stage.frozen, images, ids, **position)

    def _make_step(
        self, task: Task, stage: Stage, banked: bool, optimizers: dict[str, Any] | None
    ) -> TrainStep:
        """Prepare a fresh stage, or give an interrupted one its `optimizers`, and return its step."""
        context, settings, log_prior = self.context, self.context.config.train, None
        if not optimizers:
            with torch.no_grad():
                stage.prepare(self._passes.task_data(task, self.memory))
        if settings.rebalance == "prior":
            # A class that the stage never shows is all but left out of the softmax.
            counts = self._passes.class_counts(task, self.memory.stage_ids(task, stage.data))
            log_prior = settings.prior_weight * (counts / counts.max()).clamp(min=1e-12).log()
        step = TrainStep(
            context.method,
            stage,
            task,
            context.runtime,
            batch_size=settings.batch_size,
            clip_norm=settings.clip_norm,
            banked=banked,
            log_prior=log_prior,
        )
        if optimizers:
            step.optimizers.load(optimizers)
        return step

    def _train(
        self,
        task: Task,
        index: int,
        stage: Stage,
        step: TrainStep,
        sampler: StageSampler,
        first_step: int,
        bank: FeatureBank | None,
        save: Save,
    ) -> None:
        """Run a stage's steps, and between them save and evaluate when that is due."""
        context, evaluate_every = self.context, self.context.config.eval.every
        if evaluate_every and getattr(context.method.classifier().head, "is_solved", False):
            evaluate_every = None  # such a head is made only after the stage
        context.saver.begin_stage()
        watched = context.monitor.stage(task.index, index, stage.name, sampler, first_step)
        with self._clock.part("steps"), watched as monitor:
            for done in run_stage(
                stage,
                step,
                sampler,
                first_step,
                loader=context.loader,
                images=context.scenario.train,
                runtime=context.runtime,
                monitor=monitor,
                bank=bank,
            ):
                if done == sampler.steps and stage.conclude:
                    # Before the stage's last checkpoint, which then holds what the pass has found.
                    with self._clock.part("setup"), torch.no_grad():
                        self._seed(task, 2, index)
                        stage.conclude(self._passes.task_data(task, self.memory))
                if context.saver.is_due(lambda: monitor.read_losses(step), last=done == sampler.steps):
                    monitor.log_losses(step)
                    position = StagePosition(
                        stage=index,
                        step=done,
                        steps_per_epoch=sampler.steps_per_epoch,
                        ranks=context.runtime.ranks.world_size,
                        optimizers=step.optimizers.state() if done < sampler.steps else {},
                    )
                    save(position)
                if evaluate_every and done % (evaluate_every * sampler.steps_per_epoch) == 0:
                    with self._clock.part("evaluation"):
                        step.broadcast_buffers()
                        accuracy = self._evaluator.scores(task)["head"]["top1"]
                        context.monitor.scalars({"during_training": accuracy}, "accuracy")


def _steps_done(progress: Progress | None, stage: int, sampler: StageSampler) -> int:
    """Return the steps of a stage that `progress` has taken, as `sampler` cuts an epoch on today's ranks."""
    if not progress:
        return 0
    if "stage" not in progress or stage < progress["stage"]:
        return sampler.steps
    if stage > progress["stage"]:
        return 0
    if not progress["optimizers"]:
        return sampler.steps
    steps_per_epoch = progress["steps_per_epoch"] or sampler.steps_per_epoch_on(progress["ranks"])
    return sampler.step_at(progress["step"], steps_per_epoch)
