"""A plug-in is a method that wraps another, its host, and rewrites the host's stages.

To add one, write a `Plugin` in a file of this folder, and give it an entry in `configs/methods.py`.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from cpns.configs.errors import UserError
from cpns.engine.methods.base import Losses, Method, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.models.heads import Classifier
from cpns.pipelines.scenario import Task


class Plugin(Method):
    host_type: ClassVar[type[Method]] = Method  # type: ignore[type-abstract]

    def __init__(self, host: Method, **settings: Any) -> None:
        super().__init__(**settings)
        if not isinstance(host, self.host_type):
            raise UserError(
                f"The plug-in {type(self).__name__} needs a method derived from {self.host_type.__name__}."
            )
        if host.keeps_features:
            raise UserError(f"{type(host).__name__} takes no step that a plug-in could change.")
        self.host = host
        self.rule, self.accepts_bank = host.rule, host.accepts_bank
        self.keeps_exemplars, self.reserved_share = host.keeps_exemplars, host.reserved_share
        self.needs_rival_classes = host.needs_rival_classes
        self.capturable = self.capturable and host.capturable

    def grow(self, task: Task) -> None:
        self.host.grow(task)

    def first_task_signature(self) -> dict[str, Any] | None:
        host = self.host.first_task_signature()
        return None if host is None else host | self.first_task_changes()

    def first_task_changes(self) -> dict[str, Any]:
        """Name what one of our plug-ins adds to its host's first task, with the settings that act on it."""
        return {}

    def finish(self, task: Task) -> None:
        self.host.finish(task)

    def choose_exemplars(self, label: int, features: Tensor, count: int) -> Tensor | None:
        return self.host.choose_exemplars(label, features, count)

    def classifier(self) -> Classifier:
        return self.host.classifier()

    def other_classifiers(self) -> dict[str, Classifier]:
        return self.host.other_classifiers()


class ExtraTerms(Plugin):
    """A plug-in that only changes the loss of its host's first stage."""

    def stages(self, task: Task) -> list[Stage]:
        first, *afterwards = self.host.stages(task)

        def loss(batch: Batch) -> Losses:
            losses = first.loss(batch)
            self.amend(task, batch, losses)
            return losses

        return [replace(first, loss=loss), *afterwards]

    @abstractmethod
    def amend(self, task: Task, batch: Batch, losses: Losses) -> None: ...
