"""A run's model, rebuilt from its checkpoint for inference."""

import os
from functools import partial

import torch
from torch import Tensor, nn

from cpns.configs.schema import Config
from cpns.configs.stored import restore_config
from cpns.configs.targets import MODEL_SECTIONS
from cpns.engine.closed_form.head import SolvedHead
from cpns.engine.evaluation.metrics import nearest_mean_logits
from cpns.engine.methods.base import Method
from cpns.engine.methods.build import make_method, regrow
from cpns.engine.models.heads import Classifier
from cpns.engine.storage.checkpoint import Checkpoint, finished_tasks
from cpns.engine.storage.run_folder import finished_checkpoint
from cpns.pipelines.augment.pillow_views import evaluation_tensor
from cpns.pipelines.augment.policy import make_conversion, make_policy

# Squared distances between unit vectors lie in [0, 4], and their bare softmax would be all but flat.
_NEAREST_MEAN_INVERSE_TEMPERATURE = 16


class NearestMean(nn.Module):
    prototypes: Tensor

    def __init__(self, prototypes: Tensor) -> None:
        super().__init__()
        self.register_buffer("prototypes", prototypes)

    def forward(self, features: Tensor) -> Tensor:
        return _NEAREST_MEAN_INVERSE_TEMPERATURE * nearest_mean_logits(features, self.prototypes)


class TrainedModel(Classifier):
    """A run's model, which predicts by the rule that the run's results report."""

    def __init__(self, classifier: Classifier, classes: list[str], config: Config) -> None:
        super().__init__(classifier.extractors, classifier.head, classifier.neck)
        self.classes, self.policy, self.conversion = classes, make_policy(config), make_conversion(config)
        # Not a method, so that a DataLoader's workers can take it without the weights.
        self.preprocess: partial[Tensor] = partial(
            evaluation_tensor, policy=self.policy, conversion=self.conversion
        )

    @property
    def can_reject(self) -> bool:
        return isinstance(self.head, SolvedHead)

    def answers(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the probabilities [n, classes] and, if it `can_reject`, the rejection scores [n]."""
        logits, *scores = self.outputs(images)
        return logits.softmax(1), *scores

    def outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return what `answers` does, with logits in place of the probabilities."""
        features = self.features(images)
        scores = [self.head.rejection_score(features)] if isinstance(self.head, SolvedHead) else []
        return self.read(features), *scores


def rebuild_method(checkpoint: Checkpoint, config: Config) -> Method:
    with torch.random.fork_rng(devices=[]):  # building a model seeds the generator, which is the caller's
        method = make_method(config)
        regrow(method, finished_tasks(checkpoint), config.seed)
    method.load_state_dict(checkpoint["model"])
    return method.eval()


def load_model(run: str | os.PathLike[str], task: int | None = None) -> TrainedModel:
    checkpoint = finished_checkpoint(run, task)
    config = restore_config(checkpoint["config"], ["runtime=fast"], builds=MODEL_SECTIONS)
    method = rebuild_method(checkpoint, config)
    classifier = method.classifier()
    if method.rule == "nme":
        assert checkpoint["prototypes"] is not None
        classifier.head = NearestMean(checkpoint["prototypes"])
    return TrainedModel(classifier, checkpoint["classes"], config).eval()
