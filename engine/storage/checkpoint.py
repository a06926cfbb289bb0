"""The stored form of a run: tensors and plain data only, so that it loads with `weights_only`."""

import pickle
import zipfile
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.engine.evaluation.metrics import Scores
from cpns.engine.memory.exemplars import StoredMemory
from cpns.pipelines.scenario import Task, split_into_tasks

CHECKPOINT_VERSION = 2


class Spent(TypedDict):
    """What a task has taken, over all the processes that have worked on it."""

    seconds: float
    time: dict[str, float]  # those seconds by part
    steps: int


class TaskRecord(Spent):
    classes: int  # new ones
    scores: dict[str, Scores]  # by rule


class Progress(Spent):
    """How far an unfinished task has come."""

    stage: int
    step: int  # steps done in that stage
    optimizers: dict[str, Any]  # empty once the stage has ended


class LearntState(TypedDict):
    model: dict[str, Tensor]
    memory: StoredMemory
    prototypes: Tensor | None  # of the nearest-mean rule, after the last finished task
    history: list[TaskRecord]
    progress: Progress | None


class Checkpoint(LearntState):
    version: int
    config: dict[str, Any]
    runtime: dict[str, Any]  # what computed the newest steps
    classes: list[str]  # those of an unfinished task included
    image_counts: list[int]  # training images of each class: the memory holds positions among them
    inherited_tasks: int  # learnt by the run that `cpns add` began this one from


def finished_tasks(checkpoint: LearntState) -> list[Task]:
    sizes = [record["classes"] for record in checkpoint["history"]]
    return split_into_tasks(sum(sizes), None, sizes) if sizes else []


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None if the file is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # PyTorch writes checksums, and does not read them
                return None
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["version"]
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (
        OSError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
    ):
        return None
    if version > CHECKPOINT_VERSION:
        raise UserError(f"{path} has format version {version}, from a later release. Upgrade cpns.")
    if version == 1:
        for record in filter(None, [*checkpoint["history"], checkpoint["progress"]]):
            record["time"] = {"not_recorded": record["seconds"]}
    return checkpoint | {"version": CHECKPOINT_VERSION}
