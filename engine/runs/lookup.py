"""Finds the folder of a command that names none, by the settings that the runs have stored."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from cpns.configs.datasets import DATASETS
from cpns.configs.errors import UserError
from cpns.configs.fields import flatten
from cpns.configs.identity import ANY_NUMBER, AUTOMATIC, run_identity
from cpns.configs.provenance import changed_modules
from cpns.configs.schema import Config
from cpns.configs.stored import restore_config
from cpns.configs.targets import named_targets
from cpns.configs.user_code import source_digests
from cpns.engine.runs.data import make_scenario
from cpns.engine.runs.preprocessing import settle_preprocessing
from cpns.engine.runs.start import was_added
from cpns.engine.storage.names import CHECKPOINTS, CONFIG, REQUESTED
from cpns.engine.storage.run_folder import RunFolder
from cpns.pipelines.scan import scan_images

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, and every run's file is read
# What reading another run can raise, if its files are damaged, foreign or from a later release.
_UNREADABLE = (OSError, UserError, yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError)
# These may change in a run, which then rewrites or deletes some of its files.
_OUTPUTS = ("scenario.max_tasks", "run.name", "run.keep_images", "run.held_out_per_class")


def choose_folder(config: Config, stack: ExitStack) -> str:
    """Return the folder that a `run.dir` such as `runs/name_*` stands for.

    That is the folder in `runs` with the same settings, whatever its name, or else a new `runs/name_N`.
    A new one is removed again when `stack` closes, if the run was refused before it wrote anything.
    """
    pattern = Path(os.path.expanduser(str(config.run.dir)))
    try:
        folders = sorted(pattern.parent.iterdir()) if pattern.parent.exists() else []
        visible = [folder for folder in folders if not folder.name.startswith(".")]
        if found := dict(_matches(visible, config)):
            _note_request(folder := _closest(found, config), config)
            return str(folder)
        return str(_reserve(pattern, config, set(folders), stack))
    except OSError as error:
        raise UserError(f"Cannot keep runs in {pattern.parent}: {error.strerror}. Set run.dir.") from error


def _matches(folders: list[Path], config: Config) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the folders that hold this run, each with its flat settings."""
    wanted, named = run_identity(asdict(config)), named_targets(asdict(config))
    code = source_digests(asdict(config))
    for folder in folders:
        try:
            stored = _stored_settings(folder)
            identity = run_identity(stored)
            # Most folders are ruled out here, before the slow step of adding today's defaults.
            if any(identity[key] != wanted[key] for key in identity.keys() & wanted.keys() - {*AUTOMATIC}):
                continue
            is_oldest = _is_of_first_release(stored)
            stored = asdict(restored := restore_config(stored, named=named))
            as_given = run_identity(stored) | _automatic_settings(folder, restored, config, is_oldest)
        except _UNREADABLE:
            continue
        flat = flatten(stored)
        if (
            as_given == wanted
            and not _would_alter(folder, flat, config)
            and not _is_another_run(folder, code)
        ):
            yield folder, flat


def _is_of_first_release(stored: dict[str, Any]) -> bool:
    return "transparency" not in stored["data"]


def _note_request(folder: Path, config: Config) -> None:
    """Store the command with a run of the first release, whose new `config.yaml` will look like a choice."""
    with suppress(*_UNREADABLE):
        if _is_of_first_release(_stored_settings(folder)):
            (folder / REQUESTED).write_text(yaml.safe_dump(asdict(config), sort_keys=False))


def _stored_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of the folder's newest start, from the first file that still has them."""
    if not (folder / CHECKPOINTS).is_dir() and (folder / CONFIG).exists():
        raise UserError(f"{folder} has only the results of a run, which cannot go on.")
    for name in (CONFIG, REQUESTED):
        with suppress(*_UNREADABLE):
            return _read(folder / name)
    return RunFolder(folder).read_config()  # from a checkpoint


def _read(file: Path) -> dict[str, Any]:
    settings = yaml.load(file.read_bytes(), _LOADER)
    if not settings.keys() >= {"method", "plugin"}:  # they come last
        raise ValueError(f"{file} is cut short.")
    return settings


def _automatic_settings(folder: Path, stored: Config, config: Config, is_oldest: bool) -> dict[str, Any]:
    """Return the `AUTOMATIC` settings as the folder's command gave them, before the run filled them in."""
    with suppress(*_UNREADABLE):
        requested = flatten(_read(folder / REQUESTED))
        return {key: requested[key] for key in AUTOMATIC}
    # Without that file, a value counts as left open only if the run would have filled it in by itself.
    wanted = flatten(asdict(config))
    left_open = {key: value for key, value in AUTOMATIC.items() if wanted[key] == value}
    return {key: value for key, value in left_open.items() if _is_automatic(key, stored, is_oldest)}


def _is_automatic(key: str, stored: Config, is_oldest: bool) -> bool:
    """Return whether a stored run's value is the one that it would have got with `key` left open."""
    section, name = key.split(".")
    value = getattr(getattr(stored, section), name)
    if value is None or stored.run.start_from:  # which gives it the other run's values, and no others
        return True
    # The first release read every file in this way, and normalised as the dataset does.
    # Later ones do so for a user's images only on request.
    reads_as_then = (stored.data.transparency, stored.data.bit_depth) == ("drop", 16)
    if (is_oldest or (reads_as_then and not stored.data.is_user_data)) and (
        section == "data" or value in [getattr(each.augment, name) for each in DATASETS.values()]
    ):
        return True
    if name == "bit_depth":
        return value == scan_images(make_scenario(stored), stored.data.is_user_data).grey_bits
    left_open = deepcopy(stored)
    setattr(getattr(left_open, section), name, AUTOMATIC[key])
    return value == getattr(getattr(_settled(left_open), section), name)


def _would_alter(folder: Path, stored: dict[str, Any], config: Config) -> bool:
    """Return whether the folder has a name of the user's, and this command would change what it holds."""
    wanted = flatten(asdict(config))
    for key in ("run.keep_images", "run.held_out_per_class"):
        if wanted[key] is None:  # which leaves the pictures as they are
            wanted[key] = stored[key]
    return not _is_named_for(folder, config) and any(stored[key] != wanted[key] for key in _OUTPUTS)


def _is_named_for(folder: Path, config: Config) -> bool:
    return folder.name.startswith(Path(str(config.run.dir)).name.removesuffix("*"))


def _settled(config: Config) -> Config:
    settle_preprocessing(config := deepcopy(config))
    return config


def _is_another_run(folder: Path, code: dict[str, str]) -> bool:
    """Return whether other code, `cpns edit` or an early `cpns add` made the run. Only a checkpoint tells."""
    checkpoint = None
    if code or not (folder / REQUESTED).exists():
        with suppress(UserError):  # if this folder is chosen, the run's start reports the damage
            checkpoint = RunFolder(folder).read_checkpoint()
    if checkpoint is None:
        return False
    return was_added(checkpoint) or bool(changed_modules(checkpoint["provenance"]["code"], code))


def _closest(found: dict[Path, dict[str, Any]], config: Config) -> Path:
    """Return the folder that differs least from the command in the other settings, such as `runtime.*`."""
    wanted = flatten(asdict(_settled(config)))

    def distance(folder: Path) -> tuple[bool, int]:
        differences = sum(found[folder].get(key) != value for key, value in wanted.items())
        return not _is_named_for(folder, config), differences

    return min(found, key=distance)


def _reserve(pattern: Path, config: Config, taken: set[Path], stack: ExitStack) -> Path:
    """Create the folder with the lowest free number, unless a job with the same settings has just done so.

    It is renamed into place with its settings inside. That fails if another job was first, so no lock is
    needed, and no job sees a folder without knowing whose it is.
    """
    draft = pattern.with_name(f".{uuid.uuid4().hex}")
    for missing in reversed([parent for parent in pattern.parents if not parent.exists()]):
        stack.callback(_remove_if_unused, missing)
    draft.mkdir(parents=True)
    try:
        (draft / REQUESTED).write_text(yaml.safe_dump(asdict(config), sort_keys=False))
        names = (f"{pattern.name.removesuffix(ANY_NUMBER)}_{number}" for number in count(1))
        free = (folder for folder in map(pattern.with_name, names) if folder not in taken)
        while not _rename(draft, folder := next(free)):
            if any(_matches([folder], config)):
                return folder
        stack.callback(_remove_if_unused, folder)
        return folder
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _rename(draft: Path, folder: Path) -> bool:
    """Rename `draft`, and return False if another job has taken the name."""
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if [path.name for path in folder.iterdir()] == [REQUESTED]:
            (folder / REQUESTED).unlink()
        folder.rmdir()
