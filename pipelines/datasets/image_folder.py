"""Decides what a user's `data.root` is: a table, a public dataset, or folders of classes.

Where one reading fits, it is used. Where several fit, the error gives the setting that chooses each.
"""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from cpns.configs.datasets import LIST_SUFFIXES
from cpns.configs.errors import UserError
from cpns.configs.schema import DataSettings
from cpns.pipelines.datasets.choices import Ambiguous
from cpns.pipelines.datasets.class_tree import ClassTree, find_class_tree
from cpns.pipelines.datasets.columns import label_column, same_grouping
from cpns.pipelines.datasets.entries import Entry, make_dataset, scored_split
from cpns.pipelines.datasets.folders import class_folders
from cpns.pipelines.datasets.layout import wrappers
from cpns.pipelines.datasets.lists import TableReader, find_tables, table_split
from cpns.pipelines.datasets.names import TEST_NAMES, require_distinct, split_word
from cpns.pipelines.datasets.public import public_reader
from cpns.pipelines.decode import is_image
from cpns.pipelines.index import Dataset, name_list

log = logging.getLogger("cpns")


def load_folder(
    root: Path,
    min_classes: int = 2,
    resuming: bool = False,
    hold_out: bool = True,
    settings: DataSettings | None = None,
    skip_empty: bool = False,
) -> Dataset:
    """Load the images in the folder `root`, or those that the table `root` lists.

    Without `hold_out`, images that have no test split are all both training and test images. With
    `skip_empty`, a class folder without images is left out.
    """
    settings = settings or DataSettings()
    reader = TableReader(settings)
    if root.is_file() and root.name.lower().endswith(LIST_SUFFIXES):
        entries = reader.read(root, with_tests=hold_out or root.name == "train.txt")
        dataset = make_dataset(entries, hold_out, reader.is_legacy)
    elif root.is_dir():
        folders = list(wrappers(root, adding=min_classes == 1 and hold_out, resuming=resuming))
        dataset = _load_directory(folders, reader, min_classes, hold_out, skip_empty)
    else:
        cause = f"{root} is a file, not a folder" if root.exists() else f"There is no folder or list {root}"
        raise UserError(
            f"{cause}. Name the folder that holds a folder of images for each class, or a .csv list."
        )
    names = dataset.class_names
    if len(names) < min_classes:
        raise UserError(
            f"{root} holds only one class ({name_list(names)}), and at least {min_classes} are needed. Add "
            "further classes, or name the folder that holds the class folders, or a table of labels."
        )
    if not reader.is_legacy:
        require_distinct(names, root)
    return dataset


def _load_directory(
    folders: list[Path], reader: TableReader, min_classes: int, hold_out: bool, skip_empty: bool
) -> Dataset:
    """Load a folder. `folders` are that folder and the wrappers below it, each of which may have tables."""
    layout, root, inner = reader.settings.layout, folders[0], folders[-1]
    searched = (folder for folder in folders if layout == "auto" and not public_reader(folder))
    for folder in searched:
        tables = [file for file in find_tables(folder) if _may_have_labels(file, reader)]
        if tables and (dataset := _load_with_tables(tables, inner, reader, hold_out)):
            return dataset
    read = public_reader(inner)
    if reader.is_legacy and (listed := root / "train.txt").is_file():
        with suppress(UserError):  # class folders came first
            if inner == root and len(class_folders(root)) >= min_classes:
                return read(root) if read else find_class_tree(root, layout).load(hold_out)
        return make_dataset(reader.read(listed), hold_out, legacy=True)
    if read:
        log.info("Using the split that the text files in %s give.", inner)
        return read(inner)
    if inner != root:
        log.info("Looking for the classes in %s.", inner)
    return find_class_tree(inner, layout, skip_empty).load(hold_out)


def _load_with_tables(
    tables: list[Path], folder: Path, reader: TableReader, hold_out: bool
) -> Dataset | None:
    """Load a folder that has tables, and perhaps class folders too. Return None if only those count."""
    tree, in_folders = None, list[Entry]()
    with suppress(UserError):  # then the tables are the only reading
        found = find_class_tree(folder, "auto")
        if len({portion.label for portion in found.portions}) > 1:
            tree, in_folders = found, found.entries()
    if tree and not any(_adds_to_folders(file, reader, in_folders) for file in tables):
        return None
    try:
        entries = _read_tables(tables, reader, in_folders)
    except UserError as error:
        if tree and isinstance(error, Ambiguous):
            error.choices["data.layout=folders"] = f"the classes are {_labels(in_folders)}"
        elif tree:
            error.add_note(f"For the classes {_labels(in_folders)} instead, set data.layout=folders.")
        raise
    if tree and _prefers_folders(tree, in_folders, entries, reader.settings):
        return tree.load(hold_out)
    log.info("Using the labels in %s.", name_list(list(map(str, dict.fromkeys(e.source for e in entries)))))
    return make_dataset(entries, hold_out, legacy=False)


def _may_have_labels(file: Path, reader: TableReader) -> bool:
    """Return whether a file that was found in the folder lists its images with labels."""
    try:
        table = reader.table(file)
    except UserError:  # the fault is reported when it is read, unless this is just some other text
        return _is_named_as_list(file) or file.suffix.lower() not in (".txt", ".json")
    if not (table and table.files and table.columns):
        return False
    # A list of the classes can look like one of numbered images, but repeats no value.
    repeats = any(len(set(cells)) < len(cells) for cells in table.columns.values())
    return repeats or table_split(file) in TEST_NAMES


def _is_named_as_list(file: Path) -> bool:
    return bool(split_word(file.stem)) or file.stem.lower() in ("labels", "list")


def _adds_to_folders(file: Path, reader: TableReader, in_folders: list[Entry]) -> bool:
    """Return whether a table may give the images in class folders other labels, or a split."""
    try:
        table = reader.table(file)
    except UserError:
        return _mentions_images(file, in_folders)
    assert table is not None
    if split_word(file.stem) and not scored_split(in_folders):
        return True
    try:
        labels = table.columns[str(label_column(table, reader.settings))]
    except UserError:
        return True
    folders = [PurePosixPath(path).parent.name for path in table.files]
    if labels == folders and {entry.label for entry in in_folders}.issuperset(labels):  # files may be gone
        return any(table.splits) and not scored_split(in_folders)
    sample = table.files[:100]
    is_of_these_images = table.finder.count_written(sample) or table.finder.count_found(sample)[0]
    return _is_named_as_list(file) or bool(is_of_these_images and len(set(labels)) > 1)


def _mentions_images(file: Path, images: list[Entry]) -> bool:
    """Return whether a file that is no readable table has images' names, or mostly lines with their ids."""
    with file.open("rb") as content:
        text = content.read(100_000).replace(b"\0", b"").decode(errors="replace")  # NULs are UTF-16's
    ids = {Path(entry.path).stem for entry in images}
    lines = [re.split(r"""[\s,;|/\\"']+""", line) for line in text.splitlines()]
    with_id = sum(not ids.isdisjoint(line) for line in lines)
    return any(is_image(word) for line in lines for word in line) or 2 * with_id > len(lines)


def _read_tables(tables: list[Path], reader: TableReader, in_folders: list[Entry]) -> list[Entry]:
    """Return the images of the one dataset that the tables describe."""
    training = [file for file in tables if table_split(file) not in TEST_NAMES]
    if any(table_split(file) != "trainval" for file in training):
        training = [file for file in training if table_split(file) != "trainval"]
    if not training:
        file = min(tables, key=lambda file: TEST_NAMES.index(table_split(file)))
        listed = reader.read(file, with_tests=False)
        paths = {os.path.normpath(entry.path) for entry in listed}
        if not in_folders or scored_split(in_folders) or len({entry.label for entry in listed}) == 1:
            return in_folders or listed
        learnt = [entry._replace(split="train") for entry in in_folders if entry.path not in paths]
        return learnt + [entry._replace(split=table_split(file)) for entry in listed]
    readings: dict[Path, list[Entry]] = {}
    for file in training:
        try:
            readings[file] = reader.read(file)
        except UserError as error:
            if others := [str(other) for other in training if other != file]:
                error.add_note(f"To use another table, set data.root to {name_list(others)}.")
            raise
    first, *rest = (
        {(os.path.normpath(e.path), e.label, e.split) for e in each} for each in readings.values()
    )
    if any(other != first for other in rest):
        choices = {
            f"data.root={file}": f"{len(each):,} images of {_labels(each)}" for file, each in readings.items()
        }
        raise Ambiguous("Several tables list the images, and they differ.", choices)
    return readings[training[0]]


def _prefers_folders(
    tree: ClassTree, in_folders: list[Entry], listed: list[Entry], settings: DataSettings
) -> bool:
    """Choose between class folders and a table. If they group the images alike, take what says more."""
    folder_of = {entry.path: entry.label for entry in in_folders}
    shared = [(folder_of[path], e.label) for e in listed if (path := os.path.normpath(e.path)) in folder_of]
    by_folder, by_table = [pair[0] for pair in shared], [pair[1] for pair in shared]
    if not (shared and same_grouping(by_folder, by_table)):
        if settings.label_column or settings.file_column or settings.image_folder:  # they choose the table
            return False
        table = next(entry.source for entry in listed if entry.line)
        raise Ambiguous(
            f"The folders in {tree.root} and the table {table} give the images different classes.",
            {
                f"data.root={table}": f"the classes are {_labels(listed)}",
                "data.layout=folders": f"the classes are {_labels(in_folders)}",
            },
        )
    if bool(scored_split(in_folders)) != bool(scored_split(listed)):
        return bool(scored_split(in_folders))
    return by_folder == by_table or all(map(str.isdecimal, by_table)) or len(shared) < len(in_folders)


def _labels(entries: Sequence[Entry]) -> str:
    return name_list(sorted({entry.label for entry in entries}), 5)
