"""Evaluates a method between steps: its features for herding, and its scores on the test images."""

from collections.abc import Callable

import torch
from torch import Tensor

from cpns.engine.evaluation.features import FeatureCache, FeatureReader
from cpns.engine.evaluation.metrics import Scores, nearest_mean_logits, score
from cpns.engine.memory.exemplars import Ids
from cpns.engine.methods.base import Method
from cpns.pipelines.scenario import Scenario, Task


class Evaluator:
    def __init__(self, method: Method, scenario: Scenario, read: FeatureReader) -> None:
        self._method, self._scenario, self._read = method, scenario, read
        self._train_features = FeatureCache(read, scenario.train)
        self._test_features = FeatureCache(read, scenario.test)

    def embedding(self) -> Callable[[Ids], Tensor]:
        """Return a function from training images to the features that the head reads."""
        model = self._method.classifier()
        return torch.no_grad()(lambda ids: model.neck(self._train_features(model.extractors, ids).float()))

    @torch.no_grad()
    def logits(self, task: Task, prototypes: Tensor | None = None) -> tuple[dict[str, Tensor], Tensor]:
        """Return each rule's logits for the test images of the classes so far, and their labels."""
        model, images, ids = self._method.classifier(), self._scenario.test, self._scenario.test_ids(task)
        features = model.neck(self._test_features(model.extractors, ids).float())
        logits = {"head": model.head(features)}
        if prototypes is not None:
            logits["nme"] = nearest_mean_logits(features, prototypes.to(features.device))
        for name, other in self._method.other_classifiers().items():
            logits[name] = other.read(self._read(other.extractors, images, ids).float())
        return logits, torch.from_numpy(images.labels[ids]).to(features.device)

    def scores(self, task: Task, prototypes: Tensor | None = None) -> dict[str, Scores]:
        logits, labels = self.logits(task, prototypes)
        seen = self._scenario.tasks[: task.index + 1]
        return {rule: score(values, labels, seen) for rule, values in logits.items()}
