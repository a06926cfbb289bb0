"""`fingerprint.npz`, the images that a run began with, and `unreadable.json`, those that may have changed.

The fingerprint keeps an image's row when its file is removed. So each other image keeps its split and its
position in its class, by which checkpoints know the exemplars.
"""

import json
import logging
import zipfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.engine.storage.names import FINGERPRINT, UNREADABLE
from cpns.engine.storage.run_folder import atomic_write
from cpns.pipelines.index import rows_by_label
from cpns.pipelines.locking import locked
from cpns.pipelines.scan import FileRecords
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")
FINGERPRINT_VERSION = UNREADABLE_VERSION = 1
SPLITS = ("train", "test")

ImageKeys = set[tuple[int, int]]  # each a label and a key


def read_fingerprint(folder: Path) -> dict[str, FileRecords] | None:
    if not (path := folder / FINGERPRINT).exists():
        return None
    content = BytesIO(path.read_bytes())
    try:
        with np.load(content, allow_pickle=False) as arrays:
            _require_known_version(path, int(arrays["version"]), FINGERPRINT_VERSION)
            return {split: arrays[split] for split in SPLITS}
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        log.warning("%s is damaged.", path)
        return None


def write_fingerprint(folder: Path, marks: dict[str, FileRecords]) -> None:
    with atomic_write(folder / FINGERPRINT) as file:
        np.savez(file, version=FINGERPRINT_VERSION, train=marks["train"], test=marks["test"])


def read_unreadable(folder: Path) -> ImageKeys:
    if not (path := folder / UNREADABLE).exists():
        return set()
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Restore it, or move it elsewhere.") from error
    _require_known_version(path, content["version"], UNREADABLE_VERSION)
    return set(map(tuple, content["images"]))


def write_unreadable(folder: Path, excused: ImageKeys, keep_earlier: bool = False) -> None:
    """Any rank may call it: the one that meets a file is the one that reports it."""
    with locked(folder / f".{UNREADABLE}.lock"):
        images = sorted(excused | (read_unreadable(folder) if keep_earlier else set()))
        with atomic_write(folder / UNREADABLE) as file:
            file.write(json.dumps({"version": UNREADABLE_VERSION, "images": images}).encode())


def _require_known_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(f"{path} has format version {version}, from a later release. Upgrade cpns.")


def images_at(scenario: Scenario, paths: dict[str, str]) -> ImageKeys:
    found: ImageKeys = set()
    for images in scenario.splits.values() if paths else ():
        rows = [row for row, path in enumerate(images.paths or ()) if path in paths]
        found |= set(zip(images.labels[rows].tolist(), images.keys()[rows].tolist(), strict=True))
    return found


def in_current_layout(
    scenario: Scenario, stored: dict[str, FileRecords], excused: ImageKeys
) -> tuple[dict[str, FileRecords], ImageKeys]:
    """Rename the stored keys of test images that have since moved into class folders, or out of them."""
    test, marks = scenario.test, stored["test"].copy()
    then = zip(test.labels.tolist(), test.keys_in_other_layout(scenario.class_names).tolist(), strict=True)
    now = dict(zip(then, test.keys().tolist(), strict=True))
    marks["key"] = [now.get((label, key), key) for label, key, *_ in marks.tolist()]
    return stored | {"test": marks}, {(label, now.get((label, key), key)) for label, key in excused}


@dataclass
class Match:
    """Today's images against the stored ones. Rows count through the training, then the test images."""

    marks: dict[str, FileRecords]  # the fingerprint from now on
    rows: dict[str, NDArray[np.intp]]  # of each of those marks; −1 for a removed file
    changes: dict[int, list[tuple[str, int]]]  # by label: what happened, and to which row, or −1


def match_images(
    stored: dict[str, FileRecords], found: dict[str, FileRecords], classes: int, excused: ImageKeys
) -> Match:
    """Only the first so many `classes` must be as they were: the run has not seen the others."""
    today = np.concatenate([found[split] for split in SPLITS])
    first_row = {"train": 0, "test": len(found["train"])}
    stored_rows, found_rows = (
        {split: rows_by_label(marks[split]["label"]) for split in SPLITS} for marks in (stored, found)
    )
    removed: dict[str, list[FileRecords]] = {split: [] for split in SPLITS}
    rows: dict[str, list[NDArray[np.intp]]] = {split: [] for split in SPLITS}
    changes, none = {}, np.empty(0, np.intp)
    for label in range(today["label"].max() + 1):
        then = {split: stored[split][stored_rows[split].get(label, none)] for split in SPLITS}
        now = {split: first_row[split] + found_rows[split].get(label, none) for split in SPLITS}
        if label < classes and not all(np.array_equal(then[split], today[now[split]]) for split in SPLITS):
            now, changes[label] = _match_class(then, now, today, excused)
        for split in SPLITS:
            rows[split].append(now[split])
            removed[split].append(then[split][np.flatnonzero(now[split] < 0)])
    # Gathered at once: the allocator would keep the memory of a thousand parts.
    all_rows = {split: np.concatenate(rows[split]) for split in SPLITS}
    marks = {split: today[all_rows[split]] for split in SPLITS}
    for split in SPLITS:
        marks[split][all_rows[split] < 0] = np.concatenate(removed[split])
    return Match(marks, all_rows, {label: changed for label, changed in changes.items() if changed})


def _match_class(
    then: dict[str, FileRecords], now: dict[str, NDArray[np.intp]], today: FileRecords, excused: ImageKeys
) -> tuple[dict[str, NDArray[np.intp]], list[tuple[str, int]]]:
    spare = {
        split: dict(zip(today["key"][now[split]].tolist(), now[split].tolist(), strict=True))
        for split in SPLITS
    }
    rows = {split: [spare[split].pop(key, -1) for key in then[split]["key"].tolist()] for split in SPLITS}
    # Where we hold images out, a removal moves others across that line. They go back.
    may_move = any(mark[:2] in excused for split in SPLITS for mark in then[split].tolist())
    changes = []
    for split, other in (SPLITS, SPLITS[::-1]):
        for place, (label, key, size, digest) in enumerate(then[split].tolist()):
            if may_move and rows[split][place] < 0:
                rows[split][place] = spare[other].pop(key, -1)
            if (label, key) in excused:
                continue
            if (row := rows[split][place]) < 0:
                changes.append(("missing", row))
            elif today["size"][row] != size or (digest and today["digest"][row] not in (0, digest)):
                changes.append(("changed", row))
    new = [row for split in SPLITS for row in spare[split].values()]
    # Under `data.validation`, a removal can also bring in an image of the unused test split. It stays out.
    if len(new) > sum(rows[split].count(-1) for split in SPLITS) * may_move:
        changes += [("new", row) for row in new]
    return {split: np.array(rows[split], np.intp) for split in SPLITS}, changes
