"""A run's folder: its lock, its settings, its checkpoints and its results."""

import json
import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Any, TypedDict

import torch
import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.evaluation import Scores
from cpns.pipelines.errors import UserError

CHECKPOINT_VERSION = 1
RESULTS_VERSION = 1
_CHECKPOINTS_KEPT = 2
log = logging.getLogger("cpns")


class TaskRecord(TypedDict):
    scores: dict[str, Scores]  # by rule
    seconds: float
    steps: int


class Checkpoint(TypedDict):
    """The state after a task: tensors and plain data only, so that it loads with `weights_only`."""

    version: int
    recipe: dict[str, Any]
    runtime: dict[str, Any]  # what computed the newest task
    classes: list[str]
    image_counts: list[int]  # training images of each class: exemplars are positions among them
    model: dict[str, Tensor]
    exemplars: list[Tensor]  # for each class, in herding order
    history: list[TaskRecord]


class RunFolder:
    """Only the first rank uses it, so the other nodes need not see the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoints = path / "checkpoints"

    @contextmanager
    def claim(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock")
        try:
            self._checkpoints.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout as error:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or set run.dir."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as run.dir: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump(asdict(config), allow_unicode=True, sort_keys=False)
        _replace(self.path / "config.yaml", text.encode())

    def write_results(self, results: dict[str, Any]) -> None:
        _replace(self.path / "results.json", json.dumps(results, indent=1).encode())

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tasks, content = len(checkpoint["history"]), BytesIO()
        torch.save(checkpoint, content)  # straight into a file, it would hide why a write failed
        _replace(self._checkpoints / f"task-{tasks:04d}.pt", content.getbuffer())
        (self._checkpoints / f"task-{tasks - _CHECKPOINTS_KEPT:04d}.pt").unlink(missing_ok=True)

    def read_checkpoint(self) -> Checkpoint | None:
        """The newest one that can be read."""
        paths = sorted(self._checkpoints.glob("task-*.pt"), reverse=True)
        for path in paths:
            try:
                checkpoint = torch.load(path, map_location="cpu", weights_only=True)
                version = checkpoint["version"]
            except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError):
                log.warning("%s is damaged; looking for the checkpoint before it.", path)
                continue
            if version > CHECKPOINT_VERSION:
                raise UserError(f"{path} has format version {version}, from a later release. Upgrade cpns.")
            return checkpoint
        if paths:
            raise UserError(
                f"No checkpoint in {self._checkpoints} can be read. Move them away to start anew."
            )
        return None


def _replace(path: Path, content: bytes | memoryview) -> None:
    """A reader finds the old file or the whole new one, whenever the process dies."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"Cannot write {path}: {error.strerror}. The same command will go on.") from error
