"""The format of a checkpoint: tensors and plain data only, so that it loads with `weights_only`."""

import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from cpns.configs.errors import UserError, is_out_of_memory
from cpns.configs.provenance import Provenance
from cpns.engine.evaluation.metrics import Scores
from cpns.engine.memory.exemplars import StoredMemory
from cpns.engine.storage.migrations import CHECKPOINT_VERSION, migrate_checkpoint, require_known_version
from cpns.pipelines.scenario import Task, split_into_tasks


class Timing(TypedDict):
    """The time and the steps that a task has taken, over all the processes that have worked on it."""

    seconds: float
    time: dict[str, float]  # those seconds by part
    steps: int


class Evidence(TypedDict):
    """How far the score of a closed-form head can be believed."""

    cross_validated: bool
    interval: list[float]  # of 95 %, in percent
    images: int  # those that are cross-validated, or else the test images
    groups: int  # how many separate photos the score counts among them
    too_few: list[int]  # the labels of the classes that have too few to judge
    copies_of_learnt: int  # test images that are near copies of training images
    without_hash: int  # cross-validated images whose near copies cannot be found
    unused: int  # held-out images that a cross-validation leaves aside


class TaskRecord(Timing):
    classes: int  # new ones
    scores: dict[str, Scores]  # by rule
    parameters: NotRequired[int]  # of the model that predicts
    stored_images: NotRequired[int]  # the training images that the method holds on to
    chosen: NotRequired[dict[str, float]]  # what `Method.fit` chose, such as λ
    evidence: NotRequired[Evidence]  # of a closed-form head
    flops: NotRequired[dict[str, int]]  # by part; absent if the task was not counted


class StagePosition(TypedDict, total=False):
    """Where an unfinished task stands in its stages. It is empty once the task has left them behind."""

    stage: int
    step: int  # steps done in that stage
    steps_per_epoch: int | None  # of that stage; None before version 3, where it follows from `ranks`
    ranks: int
    optimizers: dict[str, Any]  # empty once the stage has ended


class Progress(Timing, StagePosition):
    """How far an unfinished task has come."""


class StoredFeatures(TypedDict):
    """A closed-form run's features, with a row for each image in each of its classes."""

    values: Tensor  # [n, width], fp32
    labels: Tensor  # [n]
    digests: Tensor  # [n], of the files' contents
    held_out: Tensor  # [n], bool
    hashes: Tensor  # [n, HASH_BYTES], perceptual; zeros in a benchmark, and from before version 5
    paths: list[str]  # [n], within the image's folder, after ".../" if that is not `data.root`; or ""
    groups: Tensor | None  # [n], a number that near copies share; None until the head is solved
    left_out: Tensor | None  # [n, classes], the cross-validated logits of the learnt images, if computed
    cross_validated: bool  # the score is from those logits, and not from the held-out images
    aliases: dict[str, str | None]  # what `cpns edit` has made of a folder's class: another one, or none
    origin: str  # a digest of the features that `cpns add` began this run from, or ""


class TrainState(TypedDict):
    model: dict[str, Tensor]
    memory: StoredMemory | None  # of a method that keeps images
    features: StoredFeatures | None  # of a closed-form method
    prototypes: Tensor | None  # of the nearest-mean rule, after the last finished task
    history: list[TaskRecord]
    progress: Progress | None


class Checkpoint(TrainState):
    version: int
    config: dict[str, Any]
    runtime: dict[str, Any]  # what computed the newest steps
    classes: list[str]  # those of an unfinished task included
    image_counts: list[int]  # the training images that each class began with, which `memory` indexes
    inherited_tasks: int  # learnt by the run that `cpns add` or `run.start_from` began this one from
    evaluated_on: NotRequired[str]  # as `Scenario` has these two. Versions before 5 did not record them
    partial_benchmark: NotRequired[bool]
    edited: bool  # `cpns edit` made it, so its classes are no longer those of its data
    provenance: Provenance
    # [n], the fingerprint's digests of the training images, those of the runs that it was added to included.
    # None where features have a digest for each image, and before version 5.
    learnt_digests: Tensor | None


def finished_tasks(checkpoint: TrainState) -> list[Task]:
    sizes = [record["classes"] for record in checkpoint["history"]]
    return split_into_tasks(sum(sizes), None, sizes) if sizes else []


def after_the_stages(record: TaskRecord) -> Progress:
    """Reopen a finished task, to be solved, herded and scored again without any more steps."""
    return Progress(seconds=record["seconds"], time=record["time"], steps=record["steps"])


def without_confusion(history: list[TaskRecord]) -> list[TaskRecord]:
    """Return the records without their confusion matrices, which would grow as the cube of the tasks."""
    lighter = [record.copy() for record in history]
    for record in lighter:
        record["scores"] = {rule: scores.copy() for rule, scores in record["scores"].items()}
        for scores in record["scores"].values():
            scores.pop("confusion", None)
    return lighter


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Read and migrate a checkpoint. Return None if the file is damaged."""
    try:  # whole and first, since zipfile would take an I/O error for damage
        content = BytesIO(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Nothing was changed; try again.") from error
    try:
        with zipfile.ZipFile(content) as archive:
            if archive.testzip():  # PyTorch writes checksums, and does not read them
                return None
        content.seek(0)
        checkpoint = torch.load(content, map_location="cpu", weights_only=True)
        version = checkpoint["version"]
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(f"There is not enough memory to read {path}.") from error
        return None
    require_known_version(path, version, CHECKPOINT_VERSION)
    migrate_checkpoint(checkpoint)
    return checkpoint
