"""A run's folder: its lock, its settings, its checkpoints and its results."""

import fnmatch
import json
import logging
import os
import shutil
import uuid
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
from cpns.configs.machine_paths import with_paths, without_paths
from cpns.configs.schema import Config, effective_config
from cpns.engine.storage.checkpoint import Checkpoint, read_checkpoint, without_confusion
from cpns.engine.storage.names import CHECKPOINTS, CONFIG, FINGERPRINT, IMAGE_ARCHIVE, LOCK, RESULTS, TASKS
from cpns.pipelines.locking import locked

log = logging.getLogger("cpns")
_DRAFT = ".cpns-draft"


class RunFolder:
    """Reads and writes one run's files. Only the first rank uses it, so other nodes need not see them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        self.image_archive = self.path / IMAGE_ARCHIVE
        self._checkpoints = self.path / CHECKPOINTS
        self._still_claimed: Callable[[], bool] | None = None

    @contextmanager
    def claim(self, empty: bool = False) -> Iterator[None]:
        """Lock the folder against other processes. With `empty`, none may have left a checkpoint in it."""
        stack = ExitStack()
        # A run writes one of these before its settings, and may die before its first checkpoint.
        has_begun = any((self.path / name).exists() for name in (FINGERPRINT, "tensorboard"))
        if not self._checkpoints.is_dir() or not (has_begun or self._oldest_first()):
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
            unfinished = [*self._checkpoints.glob("*.partial"), *(self.path / TASKS).glob("task-*.partial")]
            for left_by_a_killed_writer in (*unfinished, self.path / f"{IMAGE_ARCHIVE}.partial"):
                left_by_a_killed_writer.unlink(missing_ok=True)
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
        if stored := self.read_config_file():
            return stored
        if checkpoint := self.read_checkpoint():
            return checkpoint["config"]
        raise UserError(f"{self.path} is not a run's folder. Give the one that holds config.yaml.")

    def read_config_file(self) -> dict[str, Any] | None:
        """Return the settings in `config.yaml`, or None if that is missing or damaged."""
        try:
            stored = yaml.safe_load((self.path / CONFIG).read_bytes())
        except (OSError, yaml.YAMLError):
            return None
        return stored if isinstance(stored, dict) and stored.keys() >= asdict(Config()).keys() else None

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
        """List the tasks in `tasks/`, without any that an earlier run in this folder has left."""
        tasks = sorted(int(path.stem.removeprefix("task-")) for path in (self.path / TASKS).glob("task-*.pt"))
        newest = self._newest_if_readable() if tasks else None
        return [task for task in tasks if _leads_to(self._read(self.path / TASKS / _file_of(task)), newest)]

    def read_task(self, task: int) -> Checkpoint:
        """Return the checkpoint after a task, counted from 1."""
        paths = [
            path for part in (CHECKPOINTS, TASKS) if (path := self.path / part / _file_of(task)).exists()
        ]
        for path in paths:
            if checkpoint := self._read(path):
                if path.parent.name == TASKS and not _leads_to(checkpoint, self._newest_if_readable()):
                    raise UserError(
                        f"{path} is left from another training in that folder, and is not this run's task "
                        f"{task}. Train the run in a new folder, with run.keep_tasks=true."
                    )
                return checkpoint
        if paths:
            raise UserError(f"{paths[0]} is damaged.")
        newest = finished_checkpoint(self.path)
        tasks = len(newest["history"])
        if not 1 <= task <= tasks:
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
            if checkpoint := self._read(path):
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

    def _newest_if_readable(self) -> Checkpoint | None:
        return next(filter(None, map(read_checkpoint, reversed(self._oldest_first()))), None)

    def _read(self, path: Path) -> Checkpoint | None:
        """Read a checkpoint, and give its settings this machine's paths, which only `config.yaml` holds."""
        if (checkpoint := read_checkpoint(path)) and (local := self.read_config_file()):
            checkpoint["config"] = with_paths(checkpoint["config"], local)
        return checkpoint

    def _oldest_first(self) -> list[Path]:
        """List the checkpoints. `glob` would find nothing in a folder that it fails to list."""
        names = os.listdir(self._checkpoints) if self._checkpoints.is_dir() else []
        return [self._checkpoints / name for name in sorted(fnmatch.filter(names, "task-*.pt"))]


def _file_of(tasks: int) -> str:
    return f"task-{tasks:04d}.pt"


def _leads_to(kept: Checkpoint | None, newest: Checkpoint | None) -> bool:
    """Return False if `newest` has not gone through the tasks of `kept`. Their times tell runs apart."""
    if kept is None or newest is None:
        return True
    return without_confusion(newest["history"][: len(kept["history"])]) == without_confusion(kept["history"])


def _save(checkpoint: Checkpoint, path: Path) -> None:
    checkpoint = checkpoint | {"config": without_paths(checkpoint["config"])}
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


@contextmanager
def new_run_folder(out: Path) -> Iterator[RunFolder]:
    """Yield a hidden folder that becomes the run `out` once it is whole. Remove those of killed attempts."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists already. Choose another --out.")
    out = out.resolve()
    for abandoned in out.parent.glob(f".*{_DRAFT}"):
        with suppress(Timeout, OSError), locked(abandoned / LOCK, wait=False):
            shutil.rmtree(abandoned)
    draft = out.with_name(f".{uuid.uuid4().hex}{_DRAFT}")
    draft.mkdir(parents=True)
    try:
        with locked(draft / LOCK):
            with (folder := RunFolder(draft / "run")).claim():
                yield folder
            os.replace(folder.path, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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
