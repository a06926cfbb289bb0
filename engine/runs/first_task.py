"""Decides whether two methods train the same first task, and carries its weights from one to the other.

Ours declare it in `Method.first_task_signature`. A user's class that does not is tried on a synthetic batch.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.methods.base import Method, Stage
from cpns.engine.methods.build import grow, make_method
from cpns.engine.methods.probe import agree, stage_losses, synthetic_batch, synthetic_data, trained_modules
from cpns.engine.plugins.base import Plugin
from cpns.pipelines.scenario import Task

log = logging.getLogger("cpns")
_LARGEST_PROBE = 64  # pixels a side, for the networks that take any size


@dataclass
class FirstTask:
    """A spare method, grown for the first task."""

    config: Config
    task: Task

    def __post_init__(self) -> None:
        self.method = make_method(self.config)
        grow(self.method, self.task, self.config.seed)
        self.stages = self.method.stages(self.task)

    def trained(self) -> list[Tensor]:
        """Return the trained tensors in the stages' order, which two methods share where names differ."""
        return [tensor for stage in self.stages for tensor in trained_modules(stage).state_dict().values()]

    def load(self, tensors: list[Tensor]) -> None:
        for target, tensor in zip(self.trained(), tensors, strict=True):
            target.copy_(tensor)

    def outline(self) -> Any:
        """Return all that can be compared without computing: the shapes, the data and the schedules."""
        return (
            self.method.reserved_share,
            [tensor.shape for tensor in self.trained()],
            [*map(_outline, self.stages)],
        )

    def behaviour(self, weights: list[Tensor]) -> tuple[list[Tensor | None], bool]:
        """Return what the stages compute at these weights, and whether the hooks left the model unchanged."""
        self.method.double().eval()
        self.load(weights)
        size, found = self.config.data.image_size, []
        if self.config.model.backbone in ("resnet18", "resnet32", "convnet"):
            size = min(size, _LARGEST_PROBE)
        before = _copy(self.method)
        for stage in self.stages:
            images, labels = synthetic_batch(stage, self.task, size, keeps_old=False)
            data = synthetic_data(self.method, self.task, images[0], labels)
            with torch.no_grad():
                stage.prepare(data)
                stage.before_epoch()
            torch.default_generator.manual_seed(0)
            parameters = list(trained_modules(stage).requires_grad_(True).parameters())
            loss = stage_losses(stage, self.task, images, labels).total()
            found += [loss.detach(), *torch.autograd.grad(loss, parameters, allow_unused=True)]
            if stage.conclude:
                with torch.no_grad():
                    stage.conclude(data)
                found += _copy(self.method).values()
        self.method.finish(self.task)
        after = _copy(self.method)
        is_inert = all(name in after and agree(before[name], after[name]) for name in before)
        with torch.no_grad():
            images = torch.linspace(-1, 1, 3 * size**2).view(1, 3, size, size).double()
            return [*found, self.method.double().eval().classifier()(images)], is_inert


def _outline(stage: Stage) -> Any:
    """Describe a stage with a schedule for each weight, however it has grouped them."""
    schedules = [
        group.schedule.resized(stage.epochs)
        for group in stage.groups
        for module in group.modules
        for _ in module.parameters()
    ]
    data = "new" if stage.data in ("all", "seen") else stage.data  # all the same in a first task
    return stage.epochs, stage.views, data, bool(stage.conclude), schedules


def _copy(method: Method) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in method.state_dict().items()}


def learnt_weights(config: Config, task: Task, model: dict[str, Tensor]) -> list[Tensor]:
    """Return the trained tensors of a checkpoint's `model` after the first task."""
    first = FirstTask(config, task)
    first.method.finish(task)
    first.method.load_state_dict(model)
    return first.trained()


def has_same_classes(first: Config, second: Config) -> bool:
    return (first.method._target_, first.plugin._target_) == (second.method._target_, second.plugin._target_)


def trains_the_same(then: Config, now: Config, task: Task, model: dict[str, Tensor]) -> bool:
    """Return whether `now` would train the first task as `then` did, which ended with the weights `model`."""
    earlier, fresh = FirstTask(then, task), FirstTask(now, task)
    if earlier.outline() != fresh.outline():
        return False
    if any(stage.conclude for stage in fresh.stages) and not has_same_classes(then, now):
        return False  # another class takes over only what the stages train, and not what a pass has found
    signatures = [_declared_signature(each.method) for each in (earlier, fresh)]
    if None not in signatures:
        return signatures[0] == signatures[1]
    if has_same_classes(then, now) and _chooses_exemplars(fresh.method):
        return False  # it would take over exemplars that other settings chose, which no trial shows
    log.warning(
        "A method declares no first_task_signature, so a trial on a synthetic batch decides whether "
        "it shares the first task. The trial can miss a term that acts only at other weights."
    )
    for weights in (fresh.trained(), learnt_weights(then, task, model)):
        old, old_inert = FirstTask(then, task).behaviour(weights)
        new, new_inert = FirstTask(now, task).behaviour(weights)
        # Another class takes over only what the stages train.
        if not (has_same_classes(then, now) or (old_inert and new_inert)) or not all(map(agree, old, new)):
            return False
    return True


def _chooses_exemplars(method: Method) -> bool:
    if type(method).choose_exemplars not in (Method.choose_exemplars, Plugin.choose_exemplars):
        return True
    return isinstance(method, Plugin) and _chooses_exemplars(method.host)


def _declared_signature(method: Method) -> dict[str, Any] | None:
    """Return None for a user's class that only inherits a signature, since it may have changed the loss."""
    kind = type(method)
    if not (kind.__module__.startswith("cpns.") or "first_task_signature" in vars(kind)):
        return None
    if isinstance(method, Plugin) and _declared_signature(method.host) is None:
        return None
    return method.first_task_signature()
