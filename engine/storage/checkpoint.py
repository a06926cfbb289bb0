"""The stored form of a run: tensors and plain data only, so that it loads with `weights_only`."""

import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from cpns.configs.errors import UserError, is_out_of_memory
from cpns.engine.closed_form.store import StoredFeatures
from cpns.engine.evaluation.metrics import Scores
from cpns.engine.memory.exemplars import StoredMemory
from cpns.pipelines.scenario import Task, split_into_tasks

CHECKPOINT_VERSION = 4


class Timing(TypedDict):
    """What a task has taken, over all the processes that have worked on it."""

    seconds: float
    time: dict[str, float]  # those seconds by part
    steps: int


class TaskRecord(Timing):
    classes: int  # new ones
    scores: dict[str, Scores]  # by rule
    parameters: NotRequired[int]  # of the model that predicts
    stored_images: NotRequired[int]  # the training images that the method holds on to
    chosen: NotRequired[dict[str, float]]  # what `Method.fit` chose, such as λ
    flops: NotRequired[dict[str, int]]  # by part; absent if the task was not counted


class Progress(Timing):
    """How far an unfinished task has come."""

    stage: int
    step: int  # steps done in that stage
    steps_per_epoch: int | None  # of that stage; None before version 3, where it follows from `ranks`
    ranks: int
    optimizers: dict[str, Any]  # empty once the stage has ended


class TrainState(TypedDict):
    model: dict[str, Tensor]
    memory: StoredMemory
    features: StoredFeatures | None  # of a method that keeps them
    prototypes: Tensor | None  # of the nearest-mean rule, after the last finished task
    history: list[TaskRecord]
    progress: Progress | None


class Checkpoint(TrainState):
    version: int
    config: dict[str, Any]
    runtime: dict[str, Any]  # what computed the newest steps
    classes: list[str]  # those of an unfinished task included
    image_counts: list[
        int
    ]  # training images that each class began with: the memory holds positions among them
    inherited_tasks: int  # learnt by the run that `cpns add` or `run.start_from` began this one from
    edited: bool  # `cpns edit` made it, so its classes are no longer those of its data


def finished_tasks(checkpoint: TrainState) -> list[Task]:
    sizes = [record["classes"] for record in checkpoint["history"]]
    return split_into_tasks(sum(sizes), None, sizes) if sizes else []


def past_the_stages(stages: int, spent: Timing, step: int = 0) -> Progress:
    """A task that has taken all its steps, and has yet to be solved, herded or scored."""
    so_far = Timing(seconds=spent["seconds"], time=spent["time"], steps=spent["steps"])
    return Progress(stage=stages, step=step, steps_per_epoch=1, ranks=1, optimizers={}, **so_far)


def without_confusion(history: list[TaskRecord]) -> list[TaskRecord]:
    """Results show only the newest matrix, and all of them together would grow as the cube of the tasks."""
    lighter = [record.copy() for record in history]
    for record in lighter:
        record["scores"] = {rule: scores.copy() for rule, scores in record["scores"].items()}
        for scores in record["scores"].values():
            scores.pop("confusion", None)
    return lighter


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None if the file is damaged. It is read whole first, since zipfile takes an I/O error for damage."""
    try:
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
    if version > CHECKPOINT_VERSION:
        raise UserError(f"{path} has format version {version}, from a later release. Upgrade cpns.")
    if version == 1:
        for record in filter(None, [*checkpoint["history"], checkpoint["progress"]]):
            record["time"] = {"not_recorded": record["seconds"]}
    if version < 3:
        checkpoint["history"][:-1] = without_confusion(checkpoint["history"][:-1])
        if checkpoint["progress"]:
            checkpoint["progress"] |= {"steps_per_epoch": None, "ranks": checkpoint["runtime"]["ranks"]}
    if version < 4:
        checkpoint |= {"features": None, "edited": False}
    return checkpoint | {"version": CHECKPOINT_VERSION}
