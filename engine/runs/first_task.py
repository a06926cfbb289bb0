"""Whether two recipes train the same first task. Both are tried, so a user's method declares nothing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.methods.base import Method, Stage, TaskData
from cpns.engine.methods.build import grow, make_method
from cpns.engine.methods.probe import agree, stage_losses, synthetic_batch, trained_modules
from cpns.engine.models.backbones import pool
from cpns.pipelines.scenario import Task

_LARGEST_PROBE = 64  # pixels a side, for the networks that take any size


@dataclass
class FirstTask:
    config: Config
    task: Task

    def __post_init__(self) -> None:
        self.method = make_method(self.config)
        grow(self.method, self.task, self.config.seed)
        self.stages = self.method.stages(self.task)

    def trained(self) -> list[Tensor]:
        """By their place in the stages, which two methods share where their names differ."""
        return [tensor for stage in self.stages for tensor in trained_modules(stage).state_dict().values()]

    def take(self, tensors: list[Tensor]) -> None:
        for own, tensor in zip(self.trained(), tensors, strict=True):
            own.copy_(tensor)

    def outline(self) -> Any:
        return (
            self.method.reserved_share,
            [tensor.shape for tensor in self.trained()],
            [*map(_outline, self.stages)],
        )

    def behaviour(self, weights: list[Tensor]) -> tuple[list[Tensor | None], bool]:
        """All that its stages compute at these weights, and whether its hooks left the model as it was."""
        self.method.double().eval()
        self.take(weights)
        size, found = self.config.data.image_size, []
        if self.config.model.backbone in ("resnet18", "resnet32", "convnet"):
            size = min(size, _LARGEST_PROBE)
        before = _copy(self.method)
        for stage in self.stages:
            images, labels = synthetic_batch(stage, self.task, size, keeps_old=False)
            with torch.no_grad():
                counts = 1 + torch.arange(self.task.num_seen)
                stage.prepare(TaskData(counts, labels, lambda extractor, own=images[0]: pool(extractor(own))))  # type: ignore[misc]
                stage.before_epoch()
            torch.default_generator.manual_seed(0)
            parameters = list(trained_modules(stage).requires_grad_(True).parameters())
            loss = stage_losses(stage, self.task, images, labels).total()
            found += [loss.detach(), *torch.autograd.grad(loss, parameters, allow_unused=True)]
        self.method.finish(self.task)
        after = _copy(self.method)
        is_inert = all(name in after and agree(before[name], after[name]) for name in before)
        with torch.no_grad():
            images = torch.linspace(-1, 1, 3 * size**2).view(1, 3, size, size).double()
            return [*found, self.method.double().eval().classifier()(images)], is_inert


def _outline(stage: Stage) -> Any:
    """A schedule for each weight, however the stage has grouped them."""
    schedules = [
        group.schedule.resized(stage.epochs)
        for group in stage.groups
        for module in group.modules
        for _ in module.parameters()
    ]
    return stage.epochs, stage.views, stage.data == "reserved", schedules


def _copy(method: Method) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in method.state_dict().items()}


def learnt_weights(config: Config, task: Task, model: dict[str, Tensor]) -> list[Tensor]:
    """Of a checkpoint's `model` after the first task."""
    first = FirstTask(config, task)
    first.method.finish(task)
    first.method.load_state_dict(model)
    return first.trained()


def is_the_same(then: Config, now: Config, task: Task, learnt: list[Tensor], same_classes: bool) -> bool:
    """At the first weights and at the `learnt` ones. Another class takes over only what the stages train."""
    if FirstTask(then, task).outline() != (fresh := FirstTask(now, task)).outline():
        return False
    for weights in (fresh.trained(), learnt):
        (old, old_inert), (new, new_inert) = (
            FirstTask(each, task).behaviour(weights) for each in (then, now)
        )
        if not (same_classes or (old_inert and new_inert)) or not all(map(agree, old, new)):
            return False
    return True
