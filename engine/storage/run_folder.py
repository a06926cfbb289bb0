"""A run's folder: its lock, its settings, its checkpoints and its results."""

import fnmatch
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import torch
import yaml
from filelock import Timeout

from cpns.configs.errors import UserError
from cpns.configs.schema import Config, effective_config
from cpns.engine.storage.checkpoint import Checkpoint, read_checkpoint
from cpns.engine.storage.names import CHECKPOINTS, CONFIG, IMAGE_ARCHIVE, LOCK, RESULTS, TASKS
from cpns.pipelines.locking import locked

log = logging.getLogger("cpns")


class RunFolder:
    """Reads and writes one run's files. Only the first rank uses it, so other nodes need not see them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.image_archive = self.path / IMAGE_ARCHIVE
        self._checkpoints = self.path / CHECKPOINTS
        self._still_claimed: Callable[[], bool] | None = None

    @contextmanager
    def claim(self, empty: bool = False) -> Iterator[None]:
        """Lock the folder against other processes. With `empty`, none may have left a checkpoint in it."""
        stack = ExitStack()
        if not self._checkpoints.is_dir() or not (
            self._oldest_first() or (self.path / "tensorboard").is_dir()
        ):
            for name in (CONFIG, RESULTS, IMAGE_ARCHIVE):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} holds a {name} that is no run's. Use another folder.")
        try:
            self._checkpoints.mkdir(parents=True, exist_ok=True)
            self._still_claimed = stack.enter_context(locked(self.path / LOCK, wait=False))
        except Timeout as error:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or use another folder."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a run's folder: {error.strerror}.") from error
        with stack:
            stack.callback(setattr, self, "_still_claimed", None)
            if empty and self.has_checkpoints():
                raise UserError(f"Another process has begun a run in {self.path}. Run the command again.")
            for left_by_a_killed_writer in self._checkpoints.glob("*.partial"):
                left_by_a_killed_writer.unlink()
            yield

    def _require_claim(self) -> None:
        if self._still_claimed and not self._still_claimed():
            raise UserError(f"Another process took over {self.path} while this one was paused or cut off.")

    def write_config(self, config: Config) -> None:
        with atomic_write(self.path / CONFIG) as file:
            yaml.safe_dump(
                effective_config(config), file, encoding="utf-8", allow_unicode=True, sort_keys=False
            )

    def read_config(self) -> dict[str, Any]:
        """Return the settings of the newest start, or else those of the newest checkpoint."""
        try:
            stored = yaml.safe_load((self.path / CONFIG).read_bytes())
        except (OSError, yaml.YAMLError):
            stored = None
        if isinstance(stored, dict) and stored.keys() >= asdict(Config()).keys():
            return stored
        if checkpoint := self.read_checkpoint():
            return checkpoint["config"]
        raise UserError(f"{self.path} is not a run's folder. Give the one that holds config.yaml.")

    def write_results(self, results: dict[str, Any]) -> None:
        self._require_claim()
        with atomic_write(self.path / RESULTS) as file:
            file.write(json.dumps(results, indent=1).encode())

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, and delete all others but the one before it and the last finished task's."""
        self._require_claim()
        progress, finished = checkpoint["progress"], self._checkpoints / _file_of(len(checkpoint["history"]))
        path = finished.with_stem(f"{finished.stem}_step-{progress['steps']:09d}") if progress else finished
        _save(checkpoint, path)
        for old in [other for other in self._oldest_first() if other < path][:-1]:
            if old != finished:
                old.unlink()

    def write_task(self, checkpoint: Checkpoint) -> None:
        """Write a finished task's checkpoint into `tasks/`, where no later command deletes it."""
        self._require_claim()
        (self.path / TASKS).mkdir(exist_ok=True)
        _save(checkpoint, self.path / TASKS / _file_of(len(checkpoint["history"])))

    def stored_tasks(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("task-")) for path in (self.path / TASKS).glob("task-*.pt"))

    def read_task(self, task: int) -> Checkpoint:
        """Return the checkpoint after a task, counted from 1."""
        paths = [
            path for part in (CHECKPOINTS, TASKS) if (path := self.path / part / _file_of(task)).exists()
        ]
        if checkpoint := next(filter(None, map(read_checkpoint, paths)), None):
            return checkpoint
        if paths:
            raise UserError(f"{paths[0]} is damaged.")
        newest = finished_checkpoint(self.path)
        if not 1 <= task <= (tasks := len(newest["history"])):
            raise UserError(
                f"The run in {self.path} has finished the tasks 1 to {tasks}, and no task {task}."
            )
        if task <= newest["inherited_tasks"]:
            raise UserError(
                f"The run in {self.path} took task {task} from another run. Name that one, which has it "
                "if it was its last or was trained with run.keep_tasks=true."
            )
        raise UserError(
            f"The run in {self.path} did not keep task {task}. Train it with run.keep_tasks=true."
        )

    def require_finished(self) -> None:
        """Refuse a run that has classes still to come, which its checkpoints alone would not show."""
        with suppress(FileNotFoundError, ValueError):  # the checkpoint is what counts, and can do without
            if json.loads((self.path / RESULTS).read_bytes())["finished"] is False:
                raise UserError(f"The run in {self.path} has not finished. `cpns resume` goes on with it.")

    def has_checkpoints(self) -> bool:
        return bool(self._oldest_first())

    def drop_checkpoints_before(self, tasks: int) -> None:
        for old in self._oldest_first():
            if old.name < _file_of(tasks):
                old.unlink()

    def read_checkpoint(self, finished_task: bool = False) -> Checkpoint | None:
        """Return the newest readable checkpoint or, with `finished_task`, the newest that ends a task."""
        paths = [path for path in self._oldest_first() if not (finished_task and "_step" in path.name)]
        for path in reversed(paths):
            if checkpoint := read_checkpoint(path):
                return checkpoint
            log.warning("%s is damaged, so what was learnt since the checkpoint before it is lost.", path)
        if paths and paths != self._oldest_first():
            raise UserError(
                f"The model in {self.path} is damaged. Run its training command again to repair it."
            )
        if paths:
            raise UserError(
                f"No checkpoint in {self._checkpoints} can be read. To start anew, use another folder."
            )
        return None

    def _oldest_first(self) -> list[Path]:
        """List the checkpoints. `glob` would find nothing in a folder that it fails to list."""
        names = os.listdir(self._checkpoints) if self._checkpoints.is_dir() else []
        return [self._checkpoints / name for name in sorted(fnmatch.filter(names, "task-*.pt"))]


def _file_of(tasks: int) -> str:
    return f"task-{tasks:04d}.pt"


def _save(checkpoint: Checkpoint, path: Path) -> None:
    torch.save(checkpoint, content := BytesIO())  # straight into a file, it would hide why a write failed
    with atomic_write(path) as file:
        file.write(content.getbuffer())


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write a file so that a reader finds the old one or the whole new one, whenever the process dies."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def finished_checkpoint(run: str | os.PathLike[str], task: int | None = None) -> Checkpoint:
    """Return a run's checkpoint after `task`, counted from 1, or after its last finished task."""
    folder = RunFolder(run)
    if task is not None:
        return folder.read_task(task)
    checkpoint = folder.read_checkpoint(finished_task=True)
    if checkpoint is None:
        if (folder.path / CHECKPOINTS).is_dir():
            raise UserError(f"The run in {folder.path} has not finished its first task.")
        raise UserError(f"{folder.path} is not a run's folder. Give the one that holds results.json.")
    return checkpoint
