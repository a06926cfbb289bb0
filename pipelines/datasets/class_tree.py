"""A user's images in a folder for each class, with or without a test split."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.datasets import copies
from cpns.pipelines.datasets.entries import Entry, make_dataset
from cpns.pipelines.datasets.folders import (
    class_folders,
    image_files,
    list_classes,
    loose_images,
    pack_groups,
    refuse_unknown_classes,
)
from cpns.pipelines.datasets.layout import Portion, find_portions, find_splits, numbered_alike
from cpns.pipelines.datasets.names import split_of, split_word
from cpns.pipelines.index import Dataset, PackedPaths, name_list, nfc


@dataclass
class ClassTree:
    """The labelled folders below `root`. No image has been listed yet."""

    root: Path
    train: Path
    test: Path | None
    portions: list[Portion]
    is_plain: bool  # the folders in `train` and `test` are the classes
    legacy: bool

    def entries(self) -> list[Entry]:
        folders = [portion.folder.relative_to(self.root).as_posix() for portion in self.portions]
        return [
            Entry(os.path.join(self.root, name), name, portion.label, portion.split, self.root)
            for portion, names in zip(self.portions, self._list(self.root, folders), strict=True)
            for name in names
        ]

    def load(self, hold_out: bool) -> Dataset:
        """List the images. Those of plain class folders are packed at once, since there may be millions."""
        if not self.is_plain:
            return make_dataset(self.entries(), hold_out, self.legacy)
        folder_of = self._folders_in(self.train)
        names = sorted(folder_of)
        images = pack_groups(self.train, self._list(self.train, [folder_of[name] for name in names]))
        if self.test:
            folder_of, test_name = (
                self._folders_in(self.test),
                split_of(self.test.relative_to(self.root).parts[0]),
            )
            try:
                refuse_unknown_classes(self.test, folder_of, names)
                test = pack_groups(self.test, self._list(self.test, [folder_of.get(name) for name in names]))
            except UserError as error:
                error.add_note(
                    f"To test on a fifth of the training images instead, name {self.train} itself."
                )
                raise
            return copies.with_test_split(names, images, test, test_name, self.legacy or not hold_out)
        if not hold_out:
            return Dataset(names, images, images, has_test_split=False)
        paths = images.paths
        assert isinstance(paths, PackedPaths)
        return copies.hold_out(names, images, lambda rows: list(paths[rows].names()), self.legacy)

    def _folders_in(self, split: Path) -> dict[str, str]:
        return {own.label: own.folder.name for own in self.portions if own.folder.parent == split}

    def _list(self, split: Path, folders: Sequence[str | None]) -> Iterator[list[str]]:
        """List each class's images, in an order that a copy between macOS and Linux does not change."""
        return (sorted(group, key=nfc) for group in list_classes(split, folders, thorough=not self.legacy))


def find_class_tree(root: Path, layout: str, skip_empty: bool = False) -> ClassTree:
    """Find the classes and the splits in `root`, or raise a UserError that says what is there instead."""
    train, test = find_splits(root, layout)
    splits = {train: "train", test: split_word(test.relative_to(root).parts[0])} if test else {train: ""}
    if test and layout != "legacy" and train.parent == root:
        splits = {root / name: "train" for name in numbered_alike(root, train.name)} | splits
    portions, is_plain = [], len(splits) <= 2
    for folder, split in splits.items():
        # A test split may hold only some of the classes, so its own folders say little.
        found = None if folder != train and is_plain else find_portions(folder, layout)
        is_plain &= found is None
        found = found or [Portion(folder / own, name, "") for name, own in _classes(folder).items()]
        portions += [portion._replace(split=split or portion.split) for portion in found]
    if skip_empty:
        portions = [portion for portion in portions if image_files(portion.folder)]
    if not portions:
        raise UserError(f"{root} holds no images.")
    return ClassTree(root, train, test, portions, is_plain, layout == "legacy")


def _classes(split: Path) -> dict[str, str]:
    """Map each normalised class name to its folder in `split`."""
    if loose := loose_images(split):
        raise UserError(
            f"{split} holds images outside any class folder: {name_list(loose)}. Name a table of their "
            f"labels or the folder that holds the class folders, or move each into {split / '<class name>'}."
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
