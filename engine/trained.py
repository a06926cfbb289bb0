"""A run's model, rebuilt from its checkpoint for inference."""

import os
from functools import partial

import torch
from torch import Tensor, nn

from cpns.configs.schema import Config
from cpns.engine import assembly
from cpns.engine.checkpoint import Checkpoint, finished_tasks
from cpns.engine.evaluation import nearest_mean_logits
from cpns.engine.models.heads import Classifier
from cpns.engine.run_folder import RunFolder
from cpns.engine.settings import restore_config
from cpns.pipelines.errors import UserError
from cpns.pipelines.pillow_views import evaluation_tensor

# Squared distances between unit vectors lie in [0, 4], and their bare softmax would be all but flat.
_NEAREST_MEAN_SHARPNESS = 16


class NearestMean(nn.Module):
    prototypes: Tensor

    def __init__(self, prototypes: Tensor) -> None:
        super().__init__()
        self.register_buffer("prototypes", prototypes)

    def forward(self, features: Tensor) -> Tensor:
        return _NEAREST_MEAN_SHARPNESS * nearest_mean_logits(features, self.prototypes)


class TrainedModel(Classifier):
    """It predicts by the rule of the run's own results."""

    def __init__(self, classifier: Classifier, classes: list[str], config: Config, honour_exif: bool) -> None:
        super().__init__(classifier.extractors, classifier.head, classifier.neck)
        self.classes, self.policy, self.honour_exif = classes, assembly.make_policy(config), honour_exif
        # Not a method, so that a DataLoader's workers can take it without the weights.
        self.preprocess: partial[Tensor] = partial(
            evaluation_tensor, policy=self.policy, honour_exif=honour_exif
        )


def finished_checkpoint(run: str | os.PathLike[str]) -> Checkpoint:
    folder = RunFolder(run)
    checkpoint = folder.read_checkpoint(finished_task=True)
    if checkpoint is None:
        if (folder.path / "checkpoints").is_dir():
            raise UserError(f"The run in {folder.path} has not finished its first task.")
        raise UserError(f"{folder.path} is not a run's folder. Give the one that holds results.json.")
    return checkpoint


def stored_config(run: str | os.PathLike[str]) -> Config:
    """The run's settings, with the data and the class order that it was trained on."""
    stored = finished_checkpoint(run)["config"]
    config = restore_config(stored)
    config.data.root, config.scenario = stored["data"]["root"], type(config.scenario)(**stored["scenario"])
    return config


def load_model(run: str | os.PathLike[str]) -> TrainedModel:
    checkpoint = finished_checkpoint(run)
    config = restore_config(checkpoint["config"])
    with torch.random.fork_rng(devices=[]):  # building a model seeds the generator, which is the caller's
        method = assembly.make_method(config)
        assembly.regrow(method, finished_tasks(checkpoint), config.seed)
    method.load_state_dict(checkpoint["model"])
    classifier = method.classifier()
    if method.rule == "nme":
        assert checkpoint["prototypes"] is not None
        classifier.head = NearestMean(checkpoint["prototypes"])
    return TrainedModel(classifier, checkpoint["classes"], config, config.data.dataset == "folder").eval()
