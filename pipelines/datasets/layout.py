"""Finding the classes in a user's folder: below which wrapper folders they lie, and in which splits."""

import hashlib
import logging
import os
import re
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.folders import class_folders, image_files, loose_images
from cpns.pipelines.datasets.public import public_reader
from cpns.pipelines.index import name_list, nfc

log = logging.getLogger("cpns")

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("val", "valid", "validation", "test", "testing")  # the first that exists is scored
_RARER_TEST_NAMES = ("eval", "evaluation", "dev", "holdout")
_IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img")


def find_dataset_root(root: Path, adding: bool, resuming: bool) -> Path:
    """Descend through wrapper folders to the one that holds the classes, splits or a public dataset.

    When `adding` to a run, a lone folder can also be one class. It is one if that run is `resuming`.
    """
    while not public_reader(root) and (inner := _wrapped(root)):
        if adding and not public_reader(inner) and not _named(class_folders(inner), TRAIN_NAMES):
            parts = class_folders(inner)
            if resuming or (len(parts) == 1 and parts[0].lower() in _IMAGE_FOLDERS):
                break
            if inner.name.lower() not in (*_IMAGE_FOLDERS, *TRAIN_NAMES, root.name.lower()):
                raise UserError(
                    f"{inner} could be one class, or hold the classes {name_list(parts)}. For those classes, "
                    f"name {inner} itself. For one class, put an image directly in it."
                )
        root = inner
        log.info("Looking for the classes in %s.", root)
    return root


def _wrapped(root: Path) -> Path | None:
    """Return the only folder in `root` that has images, if all of them lie in its subfolders."""
    folders = class_folders(root)
    named = [name for name in folders if name.lower() in _IMAGE_FOLDERS]
    if len(named) == 1 and not any(image_files(root / name) for name in folders if name not in named):
        folders = named  # the others hold annotations
    if len(folders) != 1 or loose_images(root):
        return None
    inner = root / folders[0]
    return inner if class_folders(inner) and not loose_images(inner) else None


def find_splits(root: Path) -> tuple[Path, Path | None]:
    """Return the folders of the training and the test classes. A folder `train` may also be a class."""
    folders = class_folders(root)
    trains, tests = (
        [folder for name in names for folder in folders if folder.lower() == name]
        for names in (TRAIN_NAMES, TEST_NAMES)
    )
    if not (trains and tests) and (pair := _loosely_named_splits(root, folders)):
        log.info("Training on %s, and testing on %s.", *pair)
        return pair
    if not trains:
        _warn_of_alike(root, folders)
        return root, None
    train, others = root / trains[0], [name for name in folders if name not in (trains[0], *tests)]
    nested = bool(class_folders(train))
    if tests and (nested or not others):
        if unused := [*tests[1:], *others]:
            log.info("Using %s and %s in %s, and not %s.", trains[0], tests[0], root, name_list(unused))
        return _undoubled(train), _undoubled(root / tests[0])
    if not nested or (others and loose_images(train)):
        return root, None
    if others:
        raise UserError(
            f"{train} could be a class or the training split, since {name_list(others)} lies beside it. "
            f"If it is the split, name {train} itself. If it is a class, put an image directly in it."
        )
    return train, None


def _loosely_named_splits(root: Path, folders: list[str]) -> tuple[Path, Path] | None:
    """Find splits with names such as `seg_train` and `Test Set`. They count only if their classes match."""
    for train, test in product(_named(folders, TRAIN_NAMES), _named(folders, TEST_NAMES + _RARER_TEST_NAMES)):
        if test != train:
            pair = _undoubled(root / train), _undoubled(root / test)
            if (tested := _subfolders(pair[1])) and tested <= _subfolders(pair[0]):
                return pair
    return None


def holdout_mask(names: list[str]) -> NDArray[np.bool_]:
    """Mark the fifth of a class's images that is held out for testing: the lowest hashes of their names.

    Only the names count, so a class is split alike whichever classes come with it, and wherever it lies.
    """
    digests = [hashlib.sha256(os.fsencode(nfc(name))).digest() for name in names]
    held, count = np.zeros(len(names), dtype=bool), min(max(1, round(len(names) / 5)), len(names) - 1)
    held[sorted(range(len(names)), key=digests.__getitem__)[:count]] = True
    return held


def _named(folders: list[str], words: tuple[str, ...]) -> list[str]:
    patterns = (rf"(?<![a-z]){word}(set|data|images)?(?![a-z])" for word in words)
    return [folder for pattern in patterns for folder in folders if re.search(pattern, folder.lower())]


def _undoubled(folder: Path) -> Path:
    """Return `train/train` for `train`, if an archive was unpacked into a folder of the same name."""
    return folder / folder.name if _wrapped(folder) == folder / folder.name else folder


def _subfolders(folder: Path) -> set[str]:
    return set() if loose_images(folder) else set(map(nfc, class_folders(folder)))


def _warn_of_alike(root: Path, folders: list[str]) -> None:
    """Warn if all class folders have the same subfolders, since they may really be splits or folds."""
    first = _subfolders(root / folders[0]) if len(folders) > 1 else set()
    if len(first) > 1 and all(_subfolders(root / name) == first for name in folders[1:]):
        log.warning(
            "The classes are %s, and all have the same subfolders: %s. If those are the classes, name one of "
            "the folders itself, or call two of them train and test.",
            *(name_list(folders), name_list(sorted(first))),
        )
