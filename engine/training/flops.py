"""Counts a run's floating-point operations, task by task.

They are counted on a spare model on the CPU, as one rank would compute it without any fast path. So they
follow from the settings and the numbers of images, and not from the machine, the runtime or an interruption.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import Memory
from cpns.engine.methods.base import Method, Stage, TaskData
from cpns.engine.methods.build import grow, make_method, regrow
from cpns.engine.methods.probe import trained_modules
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier
from cpns.engine.training.flop_counter import PartCounter, count_flops, extrapolate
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
        earlier = set(self._method.classifier().extractors) if task.index else set()
        grow(self._method, task, self._config.seed)
        stages = self._method.stages(task)
        planned = [
            (stage, make_sampler(self._config, task, 0, stage, ids, ranks=1))
            for stage in stages
            if len(ids := memory.stage_ids(task, stage.data))
        ]
        parts = {
            "steps": sum(self._stage(task, memory, *each) for each in planned),
            "bank": self._bank(task, memory, planned),
        }
        unchanged = earlier - {module for stage in stages for module in trained_modules(stage).modules()}
        self._method.finish(task)
        model = self._method.eval().classifier()
        image = self._parts.image(*model.extractors)
        if self._method.keeps_features:
            images = int(self._scenario.counts()[:, task.num_old : task.num_seen].sum())
            return TaskFlops(parts | {"features": images * image}, image)
        # The features of an old image are cached for as long as their extractor stays the same.
        old_image = self._parts.image(*(each for each in model.extractors if each not in unchanged))
        parts["herding"] = self._herding(task, memory, model, image, old_image)
        parts["evaluation"] = self._evaluation(task, model, image, old_image)
        return TaskFlops(parts, image)

    def _stage(self, task: Task, memory: Memory, stage: Stage, sampler: StageSampler) -> int:
        read, labels = [], torch.arange(task.num_old, task.num_seen).repeat(2)

        def new_features(extractor: Extractor) -> Tensor:
            read.append(extractor)
            return torch.rand(len(labels), extractor.width)

        with torch.no_grad():
            stage.prepare(TaskData(torch.full([task.num_seen], 2), labels, new_features))
            stage.before_epoch()
        preparation = len(memory.new_ids(task)) * self._parts.image(*read)
        step = self._parts.step(self._method, stage, task, banked=bool(self._config.bank.views))
        tails, tail = sampler.steps // sampler.steps_per_epoch, sampler.images
        tail -= (sampler.steps_per_epoch - 1) * sampler.batch_size
        return preparation + tails * step(tail) + (sampler.steps - tails) * step(sampler.batch_size)

    def _bank(self, task: Task, memory: Memory, planned: list[tuple[Stage, StageSampler]]) -> int:
        bank, banked = self._config.bank, [(stage, sampler) for stage, sampler in planned if stage.frozen]
        if not (bank.views and banked):
            return 0
        epochs = sum(sampler.steps // sampler.steps_per_epoch for _, sampler in banked)
        views = (bank.views + epochs // bank.renew_every) * len(memory.stage_ids(task, "all"))
        return views * self._parts.image(*banked[0][0].frozen)

    def _herding(self, task: Task, memory: Memory, model: Classifier, image: int, old_image: int) -> int:
        if not self._method.keeps_exemplars:
            return 0
        counts = list(map(len, memory.planned_exemplars(task)))
        labels = torch.from_numpy(self._scenario.train.labels[memory.new_ids(task)])
        new, old = len(labels), sum(counts[: task.num_old])
        # Each pick of a class is one product of its features with a vector.
        picks = 2 * _width(model) * int(torch.tensor(counts)[labels].sum())
        neck = _on_features(model, model.neck)
        return new * image + old * old_image + picks + neck(new + old) + neck(sum(counts))

    def _evaluation(self, task: Task, model: Classifier, image: int, old_image: int) -> int:
        rows, old = len(self._scenario.test_ids(task)), int((self._scenario.test.labels < task.num_old).sum())
        total = (rows - old) * image + old * old_image + _on_features(model, model.read)(rows)
        if self._method.keeps_exemplars:  # the nearest-mean rule
            total += 2 * rows * _width(model) * task.num_seen
        for other in self._method.other_classifiers().values():
            total += rows * self._parts.image(*other.extractors) + _on_features(other, other.read)(rows)
        return total


def _width(model: Classifier) -> int:
    return sum(extractor.width for extractor in model.extractors)


def _on_features(model: Classifier, function: Callable[[Tensor], Tensor]) -> Callable[[int], int]:
    return extrapolate(lambda rows: count_flops(lambda: function(torch.rand(rows, _width(model)))))
