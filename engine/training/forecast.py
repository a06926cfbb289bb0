"""The work of a whole run, stage by stage, from which its time left is estimated."""

from dataclasses import dataclass

import torch

from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import Ids
from cpns.engine.methods.base import Stage
from cpns.engine.methods.build import grow, make_method
from cpns.engine.methods.probe import trained_modules
from cpns.engine.models.backbones import Extractor
from cpns.engine.training.workload import make_sampler, planned_memory
from cpns.pipelines.scenario import Scenario, Task

_TASKS_BUILT = 3  # the first, a later one, and one more to see how the model grows


@dataclass(frozen=True)
class StageWork:
    name: str
    images: int
    steps: int
    rows: int  # the images of all those steps
    passes: int  # through an extractor, for each image; training one counts as three


def planned_work(config: Config, scenario: Scenario) -> list[list[StageWork]]:
    """Return the work by task and stage. A spare model grows through the first tasks; later ones repeat."""
    work, extractors = [], []
    with torch.random.fork_rng(devices=[]):
        method = make_method(config)
        for task, memory in planned_memory(config, method, scenario):
            if task.index < _TASKS_BUILT:
                grow(method, task, config.seed)
                stages, added = method.stages(task), 0
                method.finish(task)
                extractors.append(len(method.classifier().extractors))
            else:
                added += extractors[-1] - extractors[-2]
            work.append(
                [_work(config, task, stage, memory.stage_ids(task, stage.data), added) for stage in stages]
            )
    return work


def estimate_steps(config: Config, scenario: Scenario, first_task: int = 0) -> int:
    return sum(stage.steps for task in planned_work(config, scenario)[first_task:] for stage in task)


def _work(config: Config, task: Task, stage: Stage, ids: Ids, more_frozen: int) -> StageWork:
    steps = rows = 0
    if len(ids):
        sampler = make_sampler(config, task, 0, stage, ids, ranks=1)
        epochs, batches = divmod(steps := sampler.steps, sampler.steps_per_epoch)
        rows = epochs * len(ids) + batches * sampler.batch_size
    trained = trained_modules(stage).modules()
    frozen = len(stage.frozen) + more_frozen if stage.frozen and not config.bank.views else 0
    passes = 3 * sum(isinstance(module, Extractor) for module in trained) + frozen + len(stage.teachers)
    return StageWork(stage.name, len(ids), steps, rows, stage.views * max(passes, 1))
