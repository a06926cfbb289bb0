"""Reads and writes `fingerprint.npz`, the images that a run began with, and `unreadable.json`.

The fingerprint keeps an image's row when its file is removed. So each other image keeps its split and its
position in its class, by which checkpoints know the exemplars. `unreadable.json` lists the files that could
not be read, which the user may repair or remove.
"""

import json
import logging
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.engine.storage.migrations import FINGERPRINT_VERSION, UNREADABLE_VERSION, require_known_version
from cpns.engine.storage.names import FINGERPRINT, UNREADABLE
from cpns.engine.storage.run_folder import atomic_write
from cpns.pipelines.locking import locked
from cpns.pipelines.scan import FileRecords

log = logging.getLogger("cpns")
SPLITS = ("train", "test")

ImageKeys = set[tuple[int, int]]  # each a label and a key


def read_fingerprint(folder: Path) -> dict[str, FileRecords] | None:
    if not (path := folder / FINGERPRINT).exists():
        return None
    content = BytesIO(path.read_bytes())
    try:
        with np.load(content, allow_pickle=False) as arrays:
            require_known_version(path, int(arrays["version"]), FINGERPRINT_VERSION)
            return {split: arrays[split] for split in SPLITS}
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        log.warning("%s is damaged.", path)
        return None


def write_fingerprint(folder: Path, records: dict[str, FileRecords]) -> None:
    with atomic_write(folder / FINGERPRINT) as file:
        np.savez(file, version=FINGERPRINT_VERSION, train=records["train"], test=records["test"])


def read_unreadable(folder: Path) -> ImageKeys:
    if not (path := folder / UNREADABLE).exists():
        return set()
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}. Restore it, or move it elsewhere.") from error
    require_known_version(path, content["version"], UNREADABLE_VERSION)
    return set(map(tuple, content["images"]))


def write_unreadable(folder: Path, unreadable: ImageKeys, keep_earlier: bool = False) -> None:
    """Write the list under a lock, since whichever rank meets such a file reports it."""
    with locked(folder / f".{UNREADABLE}.lock"):
        images = sorted(unreadable | (read_unreadable(folder) if keep_earlier else set()))
        with atomic_write(folder / UNREADABLE) as file:
            file.write(json.dumps({"version": UNREADABLE_VERSION, "images": images}).encode())
