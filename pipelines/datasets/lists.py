"""Images listed with their labels: a spreadsheet's table, or the field's train.txt and test.txt."""

import csv
import io
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.image_names import IMAGE_SUFFIXES
from cpns.pipelines.datasets.label_files import read_lines, read_text
from cpns.pipelines.datasets.layout import TEST_NAMES, TRAIN_NAMES, holdout_mask
from cpns.pipelines.index import Dataset, ImageSet, hash64, name_list, nfc
from cpns.pipelines.reading import thread_map

log = logging.getLogger("cpns")
_FAULTS_NAMED = 50
_IMAGE_AND_LABEL, _PATH_AND_LABEL = (
    re.compile(rf"""["']?(.+?(?:{ending}))["']?[\s,;]+["']?(.+?)["']?""", re.IGNORECASE)
    for ending in ("|".join(map(re.escape, IMAGE_SUFFIXES)), r"\.[a-z]\w{1,4}")
)


class Entry(NamedTuple):
    file: Path  # the list
    line: int
    path: str  # as it is written, but with forward slashes
    label: str
    split: str  # "" where the list has none

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def order_classes(names: Collection[str]) -> list[str]:
    """Whole numbers go by their value, so that a published order of classes means the same here."""
    return (
        sorted(names, key=lambda name: (int(name), name)) if all(map(str.isdecimal, names)) else sorted(names)
    )


def list_in(folder: Path) -> Path | None:
    return folder / "train.txt" if (folder / "train.txt").is_file() else None


def load_list(file: Path, hold_out: bool = True) -> Dataset:
    """Without `hold_out`, a list that has no test split gives all its images as both."""
    entries = read_entries(file)
    paths = dict(zip(entries, _locate(entries), strict=True))
    splits = {entry.split for entry in entries}
    scored = next((name for name in TEST_NAMES if name in splits), None)
    if scored is None:
        train, test = _hold_out(entries, file) if hold_out else (entries, entries)
    else:
        train, test = ([e for e in entries if e.split in names] for names in (TRAIN_NAMES, [scored]))
        if unused := sorted(splits - {*TRAIN_NAMES, scored}):
            log.info("Testing on the split %s of %s, and not on %s.", scored, file, name_list(unused))
    if not hold_out:
        train = test
    names = order_classes({entry.label for entry in train})
    spellings = Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        log.warning("%s has classes that differ only in letter case: %s.", file, name_list(alike, 6))
    label_of = {name: label for label, name in enumerate(names)}
    _refuse(
        [f"{e.place}: the class {e.label} has no training image" for e in test if e.label not in label_of]
    )

    def image_set(chosen: list[Entry]) -> ImageSet:
        chosen = sorted(
            chosen, key=lambda entry: (label_of[entry.label], nfc(entry.path))
        )  # however it was sorted
        keys = np.array([hash64(os.fsencode(_name(entry))) for entry in chosen], np.uint64)
        labels = np.array([label_of[entry.label] for entry in chosen], np.int64)
        return ImageSet(labels, [paths[entry] for entry in chosen], given_keys=keys)

    return Dataset(names, image_set(train), image_set(test), has_test_split=scored is not None)


def read_entries(file: Path) -> list[Entry]:
    entries = list(_read_table(file))
    if not entries and file.suffix.lower() == ".txt":
        entries = list(_read_plain(file, ""))
        beside = (file.with_stem(name) for name in TEST_NAMES if file.stem == "train")
        if test := next((path for path in beside if path.is_file()), None):
            entries = [entry._replace(split="train") for entry in entries] + list(
                _read_plain(test, test.stem)
            )
    if not entries:
        raise UserError(f"{file} lists no image. It needs the columns path and label, and may have split.")
    return entries


def _read_table(file: Path) -> Iterator[Entry]:
    """Nothing, unless with some separator one of its first rows names our columns."""
    text = read_text(file)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t")
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        try:
            firsts = ([name.lower() for name in row] for row in islice(rows, 20))
            if not (header := next((row for row in firsts if {"path", "label"} <= set(row)), None)):
                continue
            for row in rows:
                cells, place = dict(zip(header, row, strict=False)), f"{file}, line {reader.line_num}"
                if any(row[len(header) :]):
                    raise UserError(
                        f"{place} has too many cells. Put quotes around text with a {separator!r}."
                    )
                if empty := [
                    name for name in ("path", "label", "split") if name in header and not cells.get(name)
                ]:
                    raise UserError(f"{place} has no {empty[0]}.")
                if (split := cells.get("split", "").lower()) not in ("", *TRAIN_NAMES, *TEST_NAMES):
                    raise UserError(f"{place}: the split {cells['split']!r} must be train, val or test.")
                yield Entry(
                    file, reader.line_num, cells["path"].replace("\\", "/"), nfc(cells["label"]), split
                )
            return
        except csv.Error as error:
            raise UserError(f"{file}, line {reader.line_num}: {error}.") from None


def _read_plain(file: Path, split: str) -> Iterator[Entry]:
    """A path ends with its extension, so both it and the label may have spaces."""
    for number, line in read_lines(file):
        if not (match := _IMAGE_AND_LABEL.fullmatch(line) or _PATH_AND_LABEL.fullmatch(line)):
            raise UserError(f"{file}, line {number}: {line[:60]!r} is not a path and a label.")
        yield Entry(file, number, match[1].replace("\\", "/"), nfc(match[2]), split)


def _locate(entries: list[Entry]) -> list[str]:
    def real(entry: Entry) -> str | None:
        return os.path.realpath(path) if os.path.isfile(path := _whole_path(entry)) else None

    faults, first = [], dict[str, Entry]()
    for entry, path in zip(entries, thread_map(real, entries, each=16), strict=True):
        if path is None:
            faults.append(f"{entry.place}: there is no file {_whole_path(entry)}")
        elif (earlier := first.setdefault(path, entry)) is not entry:
            fault = "is listed twice" if earlier.split == entry.split else "is in two splits"
            faults.append(
                f"{entry.place}: {entry.path} {fault}; see {earlier.file.name}, line {earlier.line}"
            )
    _refuse(faults)
    return list(map(_whole_path, entries))


def _whole_path(entry: Entry) -> str:
    return os.path.join(entry.file.parent, os.path.expanduser(entry.path))


def _name(entry: Entry) -> str:
    """What stays when the dataset moves. Of an absolute path, that is only its end."""
    return nfc(
        "/".join(entry.path.split("/")[-3:]) if os.path.isabs(entry.path) else os.path.normpath(entry.path)
    )


def _hold_out(entries: list[Entry], file: Path) -> tuple[list[Entry], list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.label].append(entry)
    held = {
        entry
        for group in groups.values()
        for entry, is_held in zip(group, holdout_mask(list(map(_name, group))), strict=True)
        if is_held
    }
    log.info("%s has no test split, so a fifth of each class is held out.", file)
    return [entry for entry in entries if entry not in held], list(held)


def _refuse(faults: list[str]) -> None:
    if faults:
        rest = [f"and {len(faults) - _FAULTS_NAMED:,} more"] * (len(faults) > _FAULTS_NAMED)
        raise UserError(
            "\n  ".join(["Correct these lines, or take them out:", *faults[:_FAULTS_NAMED], *rest])
        )
