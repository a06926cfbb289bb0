"""A user's images: a folder for each class, with or without a test split."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from cpns.configs.datasets import LIST_SUFFIXES
from cpns.configs.errors import UserError
from cpns.configs.schema import DataSettings
from cpns.pipelines.datasets.folders import (
    class_folders,
    list_classes,
    loose_images,
    pack_groups,
    refuse_unknown_classes,
)
from cpns.pipelines.datasets.layout import find_dataset_root, find_splits, holdout_mask
from cpns.pipelines.datasets.lists import load_list
from cpns.pipelines.datasets.public import public_reader
from cpns.pipelines.index import Dataset, ImageSet, PackedPaths, name_list, nfc

log = logging.getLogger("cpns")


def load_folder(
    root: Path,
    min_classes: int = 2,
    resuming: bool = False,
    hold_out: bool = True,
    settings: DataSettings | None = None,
) -> Dataset:
    """Load `root/<class>/`, `root/train/<class>/` with or without `root/val` or `root/test`, or a list.

    Without `hold_out`, images that have no test split are all both training and test images.
    """
    if root.is_file() and root.name.lower().endswith(LIST_SUFFIXES):
        return load_list(root, hold_out)
    if not root.is_dir():
        cause = f"{root} is a file, not a folder" if root.exists() else f"There is no folder or list {root}"
        raise UserError(
            f"{cause}. Name the folder that holds a folder of images for each class, or a .csv list."
        )
    if not (listed := root / "train.txt").is_file():
        return _load_tree(root, min_classes, resuming, hold_out)
    with suppress(UserError):  # class folders come first, as in the first release
        has_classes = len(class_folders(root)) >= min_classes
        if has_classes and find_dataset_root(root, min_classes == 1, resuming) == root:
            dataset = _load_tree(root, min_classes, resuming, hold_out)
            log.warning("Using the folders in %s, and not its lists. For those, name %s.", root, listed)
            return dataset
    return load_list(listed, hold_out)


def _load_tree(root: Path, min_classes: int, resuming: bool, hold_out: bool) -> Dataset:
    root = find_dataset_root(root, adding=min_classes == 1 and hold_out, resuming=resuming)
    if reader := public_reader(root):
        log.info("Using the split that the text files in %s give.", root)
        return reader(root)
    train_folder, test_folder = find_splits(root)
    folder_of = _classes(train_folder)
    names = sorted(folder_of)
    if len(names) < min_classes:
        found = "only one class" if len(names) == 1 else f"only {len(names)} classes"
        raise UserError(
            f"{train_folder} holds {found} ({name_list(names)}), and at least {min_classes} are needed. "
            "Add a folder of images for each further class, or name the folder that holds the class folders."
        )
    groups = _list(train_folder, [folder_of[name] for name in names])
    if test_folder is None:
        images = pack_groups(train_folder, groups)
        train, test = _hold_out(images, train_folder) if hold_out else (images, images)
    else:
        try:
            test = pack_groups(test_folder, _list(test_folder, _match_classes(test_folder, names)))
        except UserError as error:
            error.add_note(f"To test on a fifth of the training images instead, name {train_folder} itself.")
            raise
        train = pack_groups(train_folder, groups)
    tested = np.bincount(test.labels, minlength=len(names))
    if untested := [names[label] for label in np.flatnonzero(tested == 0)]:
        log.warning("There is no test image of %s, so accuracy leaves that out.", name_list(untested))
    return Dataset(names, train, test, has_test_split=test_folder is not None)


def _classes(split: Path) -> dict[str, str]:
    """Map each normalised class name to its folder in `split`."""
    if loose := loose_images(split):
        raise UserError(
            f"{split} holds images outside any class folder: {name_list(loose)}. "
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
    refuse_unknown_classes(test_folder, folder_of, names)
    return [folder_of.get(name) for name in names]


def _list(split: Path, folders: Sequence[str | None]) -> Iterator[list[str]]:
    """List each class's images, in an order that a copy between macOS and Linux does not change."""
    return (sorted(group, key=nfc) for group in list_classes(split, folders))


def _hold_out(images: ImageSet, folder: Path) -> tuple[ImageSet, ImageSet]:
    assert isinstance(images.paths, PackedPaths)
    masks = [holdout_mask(list(images.paths[rows].names())) for rows in images.rows_by_label().values()]
    log.info("%s has no test split, so a fifth of each class is held out.", folder)
    return images.partition(np.concatenate(masks))
