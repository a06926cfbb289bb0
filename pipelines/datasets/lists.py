"""Images that are listed with their labels, in one table or in a table for each split."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from cpns.configs.datasets import LIST_SUFFIXES
from cpns.configs.errors import UserError
from cpns.configs.schema import DataSettings
from cpns.pipelines.datasets.choices import Ambiguous
from cpns.pipelines.datasets.columns import (
    ONE_HOT,
    Table,
    combined_labels,
    label_column,
    matching_column,
    read_table,
)
from cpns.pipelines.datasets.entries import Entry, refuse_lines
from cpns.pipelines.datasets.folders import class_folders, files_in
from cpns.pipelines.datasets.locate import ImageFinder
from cpns.pipelines.datasets.names import (
    ANNOTATION_FOLDERS,
    IMAGE_FOLDERS,
    SPLIT_OF,
    TEST_NAMES,
    split_word,
    subject,
    words,
)
from cpns.pipelines.datasets.tables import Several
from cpns.pipelines.index import nfc
from cpns.pipelines.reading import thread_map

log = logging.getLogger("cpns")
_MOST_TABLES = 50  # in a folder. More are a caption or a box for each image
_CONTROL = re.compile("[\x00-\x1f]")
_NO_TABLES = {"submission", "submissions", "predictions", "readme", "license", "licence"}
_NO_TABLES |= {"log", "history", "metrics"}  # whose epochs would match numbered images


def table_split(file: Path) -> str:
    """Return the word for the split that a table's name gives, or else its folder's name."""
    return split_word(file.stem) or (split_word(file.parent.name) if _other_splits(file.parent) else "")


def _other_splits(folder: Path) -> list[Path]:
    """Return the folders beside a split's that are named as it is, but for the split."""
    beside = sorted(folder.parent.glob("*/")) if split_word(folder.name) else []
    return [p for p in beside if p != folder and split_word(p.name) and _rest(p.name) == _rest(folder.name)]


def find_tables(root: Path) -> list[Path]:
    """Return the files that may be tables, in `root` and in its folders for splits, images or annotations."""
    named = (*ANNOTATION_FOLDERS, *IMAGE_FOLDERS)
    inner = [root / name for name in class_folders(root) if split_word(name) or name.lower() in named]
    return [file for folder in (root, *inner) for file in _tables_in(folder)]


def _tables_in(folder: Path) -> list[Path]:
    files = [folder / name for name in files_in(folder) if name.lower().endswith(LIST_SUFFIXES)]
    if len(files) > _MOST_TABLES:
        files = [f for f in files if f.suffix.lower() not in (".txt", ".json") or split_word(f.stem)]
    return [file for file in files if _NO_TABLES.isdisjoint(words(file.stem))]


class TableReader:
    """Reads the tables of one dataset. It reads each file, and lists each folder of images, once."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings, self.is_legacy = settings, settings.layout == "legacy"
        finder = cache(lambda folder: ImageFinder(folder, settings.image_folder))
        self.table = cache(lambda file: read_table(file, finder(file.parent), settings))

    def read(self, file: Path, with_tests: bool = True) -> list[Entry]:
        """Return the images of a table, and those of the first test table beside it that has labels."""
        table = self.table(file)
        if not (table and table.files):
            raise UserError(
                f"{file} lists no image that lies in or below {file.parent}. It needs a column of files and "
                "one of labels. If the images lie elsewhere, name their folder with data.image_folder."
            )
        if (column := label_column(table, self.settings)) is None:
            raise UserError(f"{file} lists images, and no labels. It needs a column with each one's class.")
        entries = list(self._entries(table, column, table_split(file)))
        if not (any(table.splits) or self.is_legacy):
            entries = _split_by_folder(entries)
        if with_tests and not any(entry.split in TEST_NAMES for entry in entries):
            for other in self._test_tables(file, table.has_header):
                if tests := self._test_entries(other, table, column):
                    entries = [entry._replace(split="train") for entry in entries] + tests
                    break
        _check_files(entries)
        return entries

    def _test_tables(self, file: Path, has_header: bool) -> list[Path]:
        """Return the test tables that go with a training table, the preferred first."""
        if self.is_legacy:
            beside = [file.with_stem(name) for name in TEST_NAMES if file.name == "train.txt"]
            return [] if has_header else [path for path in beside if path.is_file()][:1]
        if split_word(file.stem) in TEST_NAMES:
            return []
        nearby = _tables_in(file.parent)
        if SPLIT_OF.get(split_word(file.parent.name)) == "train":
            twins = (folder for folder in _other_splits(file.parent) if split_word(folder.name) in TEST_NAMES)
            nearby += [path for folder in twins for path in _tables_in(folder)]
        tests = [p for p in nearby if split_word(p.stem) in TEST_NAMES or p.parent != file.parent]
        rivals = {_rest(path.stem) for path in nearby if path not in tests and split_word(path.stem)}
        named_alike = [path for path in tests if _rest(path.stem) == _rest(file.stem)]
        if split_word(file.stem) and not rivals - {_rest(file.stem)}:  # as train.csv and test_labels.csv
            named_alike += [path for path in tests if path not in named_alike]
        order = {word: place for place, word in enumerate(TEST_NAMES)}
        return sorted(
            (path for path in named_alike if table_split(path) in order),
            key=lambda p: (_rest(p.stem) != _rest(file.stem), p.suffix != file.suffix, order[table_split(p)]),
        )

    def _test_entries(self, file: Path, training: Table, column: str) -> list[Entry]:
        table = self.table(file)
        if not (table and (own := matching_column(table, training, column))):
            log.info("%s lists no images with labels, so it is not scored.", file)
            return []
        labels = set(table.columns[own])
        if len(labels) == 1 < len(set(training.columns[column])) and table.files[1:] and not self.is_legacy:
            log.warning("%s is not scored, because it gives every image the label %r.", file, *labels)
            return []
        return [
            entry._replace(split=table_split(file)) for entry in self._entries(table, own, table_split(file))
        ]

    def _entries(self, table: Table, column: str, own_split: str) -> Iterator[Entry]:
        labels = table.columns[column]
        self._require_single_labels(table, column)
        for split in dict.fromkeys(table.splits):
            rows = [row for row, own in enumerate(table.splits) if own == split]
            if split in TEST_NAMES and not any(labels[row] for row in rows):
                log.info("The split %s of %s has no labels, so it is not scored.", split, table.file)
                continue
            if column == ONE_HOT and (blank := {row for row in rows if labels[row] == "Unlabeled"}):
                log.warning("Leaving out the %d images that %s marks as Unlabeled.", len(blank), table.file)
                rows = [row for row in rows if row not in blank]
            empty = (row for row in rows if not (labels[row] and table.files[row]))
            refuse_lines(
                [
                    f"{table.file}, line {table.lines[r]} has no {'file' if labels[r] else 'label'}"
                    for r in empty
                ]
            )
            cells, names = [table.files[row] for row in rows], [nfc(labels[row]) for row in rows]
            found = table.finder.find(cells, names, split or own_split) or [""] * len(rows)
            for row, cell, label, name in zip(rows, cells, names, found, strict=True):
                path = os.path.join(table.finder.top, name) if name else table.finder.as_written(cell)
                yield Entry(path, name or _portable(cell), label, split, table.file, table.lines[row], cell)

    def _require_single_labels(self, table: Table, column: str) -> None:
        labels = table.columns[column]
        several = (pair for pair in zip(table.lines, labels, strict=True) if isinstance(pair[1], Several))
        refuse_lines(
            [f"{table.file}, line {n} has several labels ({text}), and one is needed" for n, text in several]
        )
        if not self.is_legacy:
            odd = (n for n, label in zip(table.lines, labels, strict=True) if _CONTROL.search(label))
            refuse_lines([f"{table.file}, line {n} has a control character in its label" for n in odd])
        if self.is_legacy or self.settings.label_column or column == ONE_HOT:
            return
        if combined := combined_labels(column, set(labels) - {""}):
            row = next(row for row, label in enumerate(labels) if label in combined)
            raise Ambiguous(
                f"{table.file}, line {table.lines[row]} seems to have several labels ({labels[row]}), "
                "and an image is learnt under one.",
                {f"data.label_column={column}": "each combination is a class of its own"},
            )


def _split_by_folder(entries: list[Entry]) -> list[Entry]:
    """Take the splits from the folders, if one table labels the images of `train/` and of `test/`."""
    tops = [entry.name.partition("/")[0] if "/" in entry.name else "" for entry in entries]
    word_of = {top: split_word(top) for top in set(tops)}
    if len(set(map(subject, word_of))) > 1 or not all(word_of.values()):
        return entries
    splits = [word_of[top] for top in tops]
    trained = {e.label for e, split in zip(entries, splits, strict=True) if split not in TEST_NAMES}
    if len(trained) < 2:
        return entries
    return [entry._replace(split=split) for entry, split in zip(entries, splits, strict=True)]


def _rest(name: str) -> tuple[str, ...]:
    """Return a name's words without its split, which the tables of one dataset share."""
    return tuple(word for word in words(name) if word not in SPLIT_OF)


def _portable(path: str) -> str:
    """Return the part of a path that survives moving the dataset. Of an absolute one, that is its end."""
    return "/".join(path.split("/")[-3:]) if os.path.isabs(path) else os.path.normpath(path)


def _check_files(entries: Sequence[Entry]) -> None:
    """Raise a UserError that names the lines whose file is missing or is listed already."""

    def real(entry: Entry) -> str | None:
        return os.path.realpath(entry.path) if os.path.isfile(entry.path) else None

    faults, first = [], dict[str, Entry]()
    for entry, path in zip(entries, thread_map(real, entries, each=16), strict=True):
        if path is None:
            faults.append(f"{entry.place}: there is no file {entry.path}")
        elif (earlier := first.setdefault(path, entry)) is not entry:
            fault = "is listed twice" if earlier.split == entry.split else "is in two splits"
            faults.append(
                f"{entry.place}: {entry.name} {fault}; see {earlier.source.name}, line {earlier.line}"
            )
    refuse_lines(faults)
