"""Images listed with their labels: a spreadsheet's table, or the field's train.txt and test.txt."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.label_files import PATH_FIRST, read_csv, read_pairs
from cpns.pipelines.datasets.layout import TEST_NAMES, TRAIN_NAMES, holdout_mask
from cpns.pipelines.index import Dataset, ImageSet, hash64, line_list, name_list, nfc
from cpns.pipelines.reading import thread_map

log = logging.getLogger("cpns")
_FAULTS_NAMED = 50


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
    """Sort class names. Whole numbers sort by value, so that a published class order means the same here."""
    if all(map(str.isdecimal, names)):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def load_list(file: Path, hold_out: bool = True) -> Dataset:
    """Load the dataset that a list describes. Without `hold_out`, the scored images are both splits."""
    entries = _read_entries(file)
    _check_files(entries)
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
        chosen = sorted(chosen, key=lambda entry: (label_of[entry.label], nfc(entry.path)))
        keys = np.array([hash64(os.fsencode(_name(entry))) for entry in chosen], np.uint64)
        labels = np.array([label_of[entry.label] for entry in chosen], np.int64)
        return ImageSet(labels, list(map(_whole_path, chosen)), given_keys=keys)

    return Dataset(names, image_set(train), image_set(test), has_test_split=scored is not None)


def _read_entries(file: Path) -> list[Entry]:
    entries = list(_read_table(file))
    if not entries and file.suffix.lower() == ".txt":
        entries = list(_read_plain(file, ""))
        beside = (file.with_stem(name) for name in TEST_NAMES if file.stem == "train")
        if test := next((path for path in beside if path.is_file()), None):
            entries = [entry._replace(split="train") for entry in entries]
            entries += _read_plain(test, test.stem)
    if not entries:
        raise UserError(f"{file} lists no image. It needs the columns path and label, and may have split.")
    return entries


def _read_table(file: Path) -> Iterator[Entry]:
    for line, cells in read_csv(file, {"path", "label"}):
        if empty := [name for name in ("path", "label", "split") if cells.get(name) == ""]:
            raise UserError(f"{file}, line {line} has no {empty[0]}.")
        if (split := cells.get("split", "").lower()) not in ("", *TRAIN_NAMES, *TEST_NAMES):
            raise UserError(f"{file}, line {line}: the split {cells['split']!r} must be train, val or test.")
        yield Entry(file, line, cells["path"].replace("\\", "/"), nfc(cells["label"]), split)


def _read_plain(file: Path, split: str) -> Iterator[Entry]:
    for line, path, label in read_pairs(file, "<path> <label>", PATH_FIRST):
        yield Entry(file, line, path.replace("\\", "/"), nfc(label), split)


def _check_files(entries: list[Entry]) -> None:
    """Raise a UserError that names the lines whose file is missing or is listed already."""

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


def _whole_path(entry: Entry) -> str:
    return os.path.join(entry.file.parent, os.path.expanduser(entry.path))


def _name(entry: Entry) -> str:
    """Return the part of the path that survives moving the dataset. Of an absolute one, that is its end."""
    is_absolute = os.path.isabs(entry.path)
    return nfc("/".join(entry.path.split("/")[-3:]) if is_absolute else os.path.normpath(entry.path))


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
        raise UserError(line_list("Correct these lines, or take them out:", faults, _FAULTS_NAMED))
