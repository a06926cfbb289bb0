"""The interface between the loop over tasks and the ways in which a task is learnt."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpns.configs.schema import Config
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.evaluation.metrics import Scores
from cpns.engine.methods.base import Method
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.storage.checkpoint import Progress, StagePosition, TrainState
from cpns.engine.training.flops import TaskFlops
from cpns.engine.training.monitor import Monitor
from cpns.engine.training.saver import Saver
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.scenario import Scenario, Task

Save = Callable[[StagePosition], None]


@dataclass
class TrainContext:
    """The objects that the trainer and its learners share."""

    config: Config
    scenario: Scenario
    method: Method
    runtime: Runtime
    loader: Loader
    monitor: Monitor
    saver: Saver
    flops: dict[int, TaskFlops]  # by task; empty if the method cannot be counted

    @cached_property
    def read_features(self) -> FeatureReader:
        return FeatureReader(self.loader, self.runtime, self.config.eval.batch_size)


class Learner(ABC):
    """One way to learn a task. A run's learners take each task in turn, and the last one scores it."""

    def __init__(self, context: TrainContext, state: TrainState | None) -> None:
        """Take up what `state()` has put into a checkpoint, if there is one."""
        self.context = context

    @abstractmethod
    def learn(self, task: Task, progress: Progress | None, save: Save) -> None:
        """Fit the model to the task, from `progress` if it was interrupted. `save` takes a checkpoint."""

    @abstractmethod
    def finish(self, task: Task) -> dict[str, Any]:
        """Prepare for the next task, after `Method.finish`. Return fields for this one's `TaskRecord`."""

    @abstractmethod
    def scores(self, task: Task) -> dict[str, Scores]:
        """Score the finished task by each prediction rule."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return this learner's fields of a `TrainState`."""

    def image_counts(self) -> NDArray[np.int64]:
        """Return the number of training and of test images that it uses of each class, as [2, classes]."""
        return self.context.scenario.counts()
