"""Counts a run's floating-point operations, task by task.

They are counted on a spare model on the CPU, as one rank would compute it without any fast path. So they
follow from the settings and the numbers of images, and not from the machine, the runtime or an interruption.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import Ids, Memory
from cpns.engine.methods.base import Method, PerBatch, Stage, StageData, TaskData
from cpns.engine.methods.build import grow, make_method, regrow
from cpns.engine.methods.probe import synthetic_data, trained_modules
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier
from cpns.engine.models.prompts import Prompted
from cpns.engine.training.flop_counter import PartCounter, count_flops, extrapolate, flop_counter
from cpns.engine.training.passes import pass_sampler
from cpns.engine.training.workload import make_sampler, planned_memory
from cpns.pipelines.sampler import StageSampler
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")


@dataclass(frozen=True)
class TaskFlops:
    parts: dict[str, int]  # steps, bank, and then herding and evaluation, or a closed-form run's features
    image: int  # one image through the extractors that predict


def count_run(config: Config, scenario: Scenario, first_task: int = 0) -> dict[int, TaskFlops]:
    """Count each task from `first_task` on. The result is empty for a method that cannot be counted.

    Solving a closed-form head depends on the features, so the learner counts that as it happens.
    """
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            method = make_method(config)
            regrow(method, scenario.tasks[:first_task], config.seed)
            counter = _RunCounter(config, scenario, method)
            planned = islice(planned_memory(config, method, scenario), first_task, None)
            return {task.index: counter.count(task, memory) for task, memory in planned}
    except Exception as error:  # a user's code may need a GPU or real images, and must train all the same
        log.warning("The run's arithmetic cannot be counted: %s", repr(error).partition("\n")[0][:200])
        return {}


class _RunCounter:
    """Takes a spare model through the tasks as `Trainer` does, and counts in place of training."""

    def __init__(self, config: Config, scenario: Scenario, method: Method) -> None:
        self._config, self._scenario, self._method = config, scenario, method
        self._parts = PartCounter(config.data.image_size)

    def count(self, task: Task, memory: Memory) -> TaskFlops:
        # Features are cached for as long as their extractor stays the same. These are the extractors that
        # have read the old test images, the old exemplars, and the new classes' training images.
        tested = set(self._method.classifier().extractors) if task.index else set()
        read_old, read_new = set(tested), set[Extractor]()
        grow(self._method, task, self._config.seed)
        planned = [
            (stage, make_sampler(self._config, task, 0, stage, ids, ranks=1))
            for stage in self._method.stages(task)
            if len(ids := memory.stage_ids(task, stage.data))
        ]
        parts, choosing = {"steps": 0, "bank": self._bank(task, memory, planned)}, 0
        for stage, sampler in planned:
            if stage.data == "balanced":
                choosing += self._choosing(
                    task, memory, memory.stage_ids(task, "balanced"), read_old, read_new
                )
            parts["steps"] += self._stage(task, memory, stage, sampler)
            trained = set(trained_modules(stage).parameters())
            for cached in (tested, read_old, read_new):
                cached -= {each for each in cached if not trained.isdisjoint(each.parameters())}
        self._method.finish(task)
        model = self._method.eval().classifier()
        image = self._parts.image(*model.extractors)
        if self._method.keeps_features:
            images = int(self._scenario.counts()[:, task.num_old : task.num_seen].sum())
            return TaskFlops(parts | {"features": images * image}, image)
        parts["herding"] = choosing
        if self._method.keeps_exemplars:
            kept = np.concatenate(memory.planned_exemplars(task))
            parts["herding"] += self._choosing(task, memory, kept, read_old, read_new)
            parts["herding"] += _on_features(model, model.neck)(len(kept))  # for the prototypes
        parts["evaluation"] = self._evaluation(task, model, image, self._unread(model, tested))
        return TaskFlops(parts, image)

    def _unread(self, model: Classifier, cached: set[Extractor]) -> int:
        return self._parts.image(*(each for each in model.extractors if each not in cached))

    def _stage(self, task: Task, memory: Memory, stage: Stage, sampler: StageSampler) -> int:
        passes = _PassCounter(self._config, self._method, task, memory, self._parts)
        with torch.no_grad():
            stage.prepare(passes.data)
            stage.before_epoch()
        step = self._parts.step(self._method, stage, task, banked=bool(self._config.bank.views))
        if stage.conclude:
            with torch.no_grad():
                stage.conclude(passes.data)
        tails, tail = sampler.steps // sampler.steps_per_epoch, sampler.images
        tail -= (sampler.steps_per_epoch - 1) * sampler.batch_size
        return passes.flops + tails * step(tail) + (sampler.steps - tails) * step(sampler.batch_size)

    def _bank(self, task: Task, memory: Memory, planned: list[tuple[Stage, StageSampler]]) -> int:
        bank, banked = self._config.bank, [(stage, sampler) for stage, sampler in planned if stage.frozen]
        if not (bank.views and banked):
            return 0
        epochs = sum(sampler.steps // sampler.steps_per_epoch for _, sampler in banked)
        views = (bank.views + epochs // bank.renew_every) * len(memory.stage_ids(task, "all"))
        return views * self._parts.image(*banked[0][0].frozen)

    def _choosing(
        self, task: Task, memory: Memory, kept: Ids, read_old: set[Extractor], read_new: set[Extractor]
    ) -> int:
        """Count choosing the new classes' share of `kept`, and add the extractors to those that have read."""
        model, labels = self._method.eval().classifier(), self._scenario.train.labels
        new = len(memory.new_ids(task))
        old = len(memory.herding_ids(task)) - new
        total = new * self._unread(model, read_new) + old * self._unread(model, read_old)
        read_old.update(model.extractors)
        read_new.update(model.extractors)
        sizes, counts = (
            np.bincount(labels[ids], minlength=task.num_seen) for ids in (memory.new_ids(task), kept)
        )
        with torch.no_grad():
            width = model.neck(torch.rand(2, _width(model))).shape[1]
        for label in range(task.num_old, task.num_seen):
            size, count = int(sizes[label]), int(counts[label])
            with torch.no_grad(), flop_counter() as counter:
                chosen = self._method.choose_exemplars(label, torch.rand(size, width), count)
            # Each pick of herding is one product of the class's features with a vector.
            total += counter.get_total_flops() + (2 * width * size * count if chosen is None else 0)
        return total + _on_features(model, model.neck)(new + old)

    def _evaluation(self, task: Task, model: Classifier, image: int, old_image: int) -> int:
        rows, old = len(self._scenario.test_ids(task)), int((self._scenario.test.labels < task.num_old).sum())
        total = (rows - old) * image + old * old_image + _on_features(model, model.read)(rows)
        if len(prompted := [each for each in model.extractors if isinstance(each, Prompted)]) == 1:
            total -= old * self._parts.image(prompted[0].query())  # the cache keeps an image's query
        if self._method.keeps_exemplars:  # the nearest-mean rule
            total += 2 * rows * _width(model) * task.num_seen
        for other in self._method.other_classifiers().values():
            total += rows * self._parts.image(*other.extractors) + _on_features(other, other.read)(rows)
        return total


class _PassCounter:
    """Stands in for a task's data in `Stage.prepare` and `Stage.conclude`, and counts their passes."""

    def __init__(
        self, config: Config, method: Method, task: Task, memory: Memory, parts: PartCounter
    ) -> None:
        self._config, self._method, self._task, self._memory, self._parts = (
            config,
            method,
            task,
            memory,
            parts,
        )
        self._labels = torch.arange(task.num_old, task.num_seen).repeat(2)
        self.data = TaskData(torch.full([task.num_seen], 2), self._labels, self._features, self._batch_means)
        self.flops = 0

    def _features(self, *extractors: Extractor) -> Tensor:
        self.flops += len(self._memory.new_ids(self._task)) * self._parts.image(*extractors)
        return torch.rand(len(self._labels), sum(each.width for each in extractors))

    def _batch_means(
        self, function: PerBatch, data: StageData = "new", *, augmented: bool = False, gradients: bool = False
    ) -> list[Tensor]:
        if not len(ids := self._memory.stage_ids(self._task, data)):
            return []
        size, means = self._config.data.image_size, []

        def count(rows: int) -> int:
            images, labels = torch.rand(rows, 3, size, size), torch.full([rows], self._task.num_old)
            passed = synthetic_data(self._method, self._task, images, labels)
            return count_flops(lambda: means.append(passed.batch_means(function, data, gradients=gradients)))

        # The network really runs here, so two small batches must do: a line through them gives any size.
        two, three, sampler = count(2), count(3), pass_sampler(self._config, self._task, ids)
        self.flops += sampler.images * (three - two) + sampler.steps * (3 * two - 2 * three)
        return means[0]


def _width(model: Classifier) -> int:
    return sum(extractor.width for extractor in model.extractors)


def _on_features(model: Classifier, function: Callable[[Tensor], Tensor]) -> Callable[[int], int]:
    return extrapolate(lambda rows: count_flops(lambda: function(torch.rand(rows, _width(model)))))
