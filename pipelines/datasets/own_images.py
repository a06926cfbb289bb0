"""A user's own images: a folder for each class, with or without a test split."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.base import Source
from cpns.pipelines.datasets.folders import class_folders, list_classes, loose_images, name_some, pack_groups
from cpns.pipelines.datasets.screening import FEW_FILES, screen_files
from cpns.pipelines.index import Dataset, ImageSet, nfc

log = logging.getLogger("cpns")

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("val", "valid", "validation", "test", "testing")  # the first that exists is scored


def load_folder(root: Path, min_classes: int = 2) -> Dataset:
    """`root/<class>/`, or `root/train/<class>/` with or without `root/val` or `root/test`."""
    if not root.is_dir():
        cause = f"{root} is a file, not a folder" if root.exists() else f"There is no folder {root}"
        raise UserError(f"{cause}. Name the folder that holds a folder of images for each class.")
    train_folder, test_folder = _find_splits(root)
    folder_of = _classes(train_folder)
    names = sorted(folder_of)
    if len(names) < min_classes:
        found = "only one class" if len(names) == 1 else f"only {len(names)} classes"
        raise UserError(
            f"{train_folder} holds {found} ({name_some(names)}), and at least {min_classes} are needed. "
            "Add a folder of images for each further class, or name the folder that holds the class folders."
        )
    groups = _list(train_folder, [folder_of[name] for name in names])
    if test_folder is None:
        train, test = _hold_out(train_folder, groups)
    else:
        test = pack_groups(test_folder, _list(test_folder, _match_classes(test_folder, names)))
        train = pack_groups(train_folder, groups)
    count = len(train) + len(test)
    if count > FEW_FILES:
        log.info("Checking %s image files.", f"{count:,}")
    for images in (train, test):
        screen_files(images.paths or (), thorough=count <= FEW_FILES)
    tested = np.bincount(test.labels, minlength=len(names))
    if untested := [names[label] for label in np.flatnonzero(tested == 0)]:
        log.warning("There is no test image of %s, so accuracy leaves that out.", name_some(untested))
    return Dataset(names, replace(train, honour_exif=True), replace(test, honour_exif=True))


def _find_splits(root: Path) -> tuple[Path, Path | None]:
    """The folders that hold the training classes and the test classes. `train` can also be a vehicle."""
    folders = class_folders(root)
    trains, tests = (
        [folder for name in names for folder in folders if folder.lower() == name]
        for names in (_TRAIN_NAMES, _TEST_NAMES)
    )
    if not trains:
        return root, None
    train, others = root / trains[0], [name for name in folders if name not in (trains[0], *tests)]
    nested = bool(class_folders(train))
    if tests and (nested or not others):
        if unused := [*tests[1:], *others]:
            log.info("Using %s and %s in %s, and not %s.", trains[0], tests[0], root, name_some(unused))
        return train, root / tests[0]
    if not nested or (others and loose_images(train)):
        return root, None
    if others:
        raise UserError(
            f"{train} could be a class or the training split, since {name_some(others)} lies beside it. "
            f"If it is the split, name {train} itself. If it is a class, put an image directly in it."
        )
    return train, None


def _classes(split: Path) -> dict[str, str]:
    """The folder in `split` of each class name."""
    if loose := loose_images(split):
        raise UserError(
            f"{split} holds images outside any class folder: {name_some(loose)}. "
            f"Move each into {split / '<class name>'}, or name the folder that holds the class folders."
        )
    folder_of: dict[str, str] = {}
    for folder in class_folders(split):
        if folder_of.setdefault(nfc(folder), folder) != folder:
            raise UserError(
                f"{split} has two folders named {nfc(folder)}, with the accents encoded differently. "
                "Merge them."
            )
    if not folder_of:
        raise UserError(f"{split} has no class folders. Put each class's images in {split / '<class name>'}.")
    return folder_of


def _match_classes(test_folder: Path, names: list[str]) -> list[str | None]:
    folder_of = _classes(test_folder)
    if unknown := sorted(folder_of.keys() - set(names)):
        raise UserError(
            f"{test_folder} has classes that the training images lack: {name_some(unknown)}. "
            "Give each class the same folder name in both splits, or remove those folders."
        )
    return [folder_of.get(name) for name in names]


def _list(split: Path, folders: Sequence[str | None]) -> Iterator[list[str]]:
    """In an order that a copy between macOS and Linux does not change."""
    return (sorted(group, key=nfc) for group in list_classes(split, folders))


def _hold_out(folder: Path, groups: Iterator[list[str]]) -> tuple[ImageSet, ImageSet]:
    """The fifth of each class whose names, as `<class>/<file>`, have the lowest hashes.

    Nothing else enters, so a class is split alike whichever classes come with it, and wherever it lies.
    """
    masks = []

    def marked() -> Iterator[list[str]]:
        for group in groups:
            digests = [hashlib.sha256(os.fsencode(nfc(file))).digest() for file in group]
            count = min(max(1, round(len(group) / 5)), len(group) - 1)
            masks.append(np.zeros(len(group), dtype=bool))
            masks[-1][sorted(range(len(group)), key=digests.__getitem__)[:count]] = True
            yield group

    train, test = pack_groups(folder, marked()).partition(np.concatenate(masks))
    log.info(
        "%s has no test split, so a fifth of each class is held out: %s images to train on, %s to test on.",
        *(folder, f"{len(train):,}", f"{len(test):,}"),
    )
    return train, test


class Folder(Source):
    name, load = "folder", load_folder
