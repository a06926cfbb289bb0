"""The work of a whole run, stage by stage, from which its time left is estimated."""

from dataclasses import dataclass

import torch
from torch import nn

from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import quota
from cpns.engine.methods.base import Stage
from cpns.engine.methods.build import grow, make_method
from cpns.engine.models.backbones import Extractor
from cpns.engine.training.workload import stage_epochs, task_sizes
from cpns.pipelines.sampler import batches_in_an_epoch
from cpns.pipelines.scenario import Scenario

_TASKS_BUILT = 3  # the first, a later one, and one more to see how the model grows


@dataclass(frozen=True)
class StageWork:
    name: str
    images: int
    steps: int
    rows: int  # the images of all those steps
    passes: int  # through an extractor, for each image; training one counts as three


def planned_work(config: Config, scenario: Scenario) -> list[list[StageWork]]:
    """By task and stage. A spare model is grown through the first tasks, and the others repeat its stages."""
    counts, work, extractors = scenario.counts()[0], [], []
    with torch.random.fork_rng(devices=[]):
        method = make_method(config)
        for task, size in zip(scenario.tasks, task_sizes(config, scenario), strict=True):
            if task.index < _TASKS_BUILT:
                grow(method, task, config.seed)
                stages, added = method.stages(task), 0
                method.finish(task)
                extractors.append(len(method.classifier().extractors))
            else:
                added += extractors[-1] - extractors[-2]
            new = int(counts[task.num_old : task.num_seen].sum())
            reserved = method.reserved_share * quota(config.memory, task.num_seen) * task.num_seen
            sizes = {"all": size if method.keeps_exemplars else new, "new": new, "reserved": round(reserved)}
            sizes["seen"] = int(counts[: task.num_seen].sum())
            work.append([_work(config, stage, sizes[stage.data], added) for stage in stages])
    return work


def estimate_steps(config: Config, scenario: Scenario, first_task: int = 0) -> int:
    return sum(stage.steps for task in planned_work(config, scenario)[first_task:] for stage in task)


def _work(config: Config, stage: Stage, images: int, more_frozen: int) -> StageWork:
    train = config.train
    batches = batches_in_an_epoch(images, train.batch_size, train.min_tail, 1)
    steps = stage_epochs(config, stage, images) * batches * bool(images)
    steps = min(steps, train.max_steps or steps)
    trained = nn.ModuleList(module for group in stage.groups for module in group.modules).modules()
    frozen = len(stage.frozen) + more_frozen if stage.frozen and not config.bank.views else 0
    passes = 3 * sum(isinstance(module, Extractor) for module in trained) + frozen + len(stage.teachers)
    rows = steps // batches * images + steps % batches * train.batch_size
    return StageWork(stage.name, images, steps, rows, stage.views * max(passes, 1))
