"""Making a dataset of single images, each with its label and its split."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets import copies
from cpns.pipelines.datasets.names import SPLIT_OF, TEST_NAMES, order_classes
from cpns.pipelines.index import Dataset, ImageSet, hash64, line_list, name_list, nfc

log = logging.getLogger("cpns")
_FAULTS_NAMED = 50


class Entry(NamedTuple):
    path: str
    name: str  # the part of the path that survives moving the dataset
    label: str
    split: str  # a key of SPLIT_OF, or ""
    source: Path  # the table, or the folder
    line: int = 0
    cell: str = ""  # the path as the table has it, by which a class's images are ordered

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else str(self.source)


def scored_split(entries: Sequence[Entry]) -> str | None:
    splits = {entry.split for entry in entries}
    return next((name for name in TEST_NAMES if name in splits), None)


def make_dataset(entries: Sequence[Entry], hold_out: bool, legacy: bool) -> Dataset:
    """Split the entries into a dataset. Without `hold_out`, the scored images are both splits."""
    scored, source = scored_split(entries), entries[0].source
    train = [entry for entry in entries if entry.split not in TEST_NAMES]
    test = [entry for entry in entries if entry.split == scored]
    if not hold_out:
        train = test = test or train
    elif not train:  # a table of test images, named as the data to learn
        train, test, scored = list(entries), [], None
    names = order_classes({entry.label for entry in train})
    label_of = {name: label for label, name in enumerate(names)}
    refuse_lines(
        [f"{e.place}: the class {e.label} has no training image" for e in test if e.label not in label_of]
    )
    train, test = (
        sorted(part, key=lambda e: (label_of[e.label], nfc(e.cell or e.name))) for part in (train, test)
    )

    def image_set(chosen: list[Entry]) -> ImageSet:
        keys = np.array([hash64(os.fsencode(nfc(entry.name))) for entry in chosen], np.uint64)
        labels = np.array([label_of[entry.label] for entry in chosen], np.int64)
        return ImageSet(labels, [entry.path for entry in chosen], given_keys=keys)

    images = image_set(train)
    if scored and (unused := sorted({entry.split for entry in entries} & set(TEST_NAMES) - {scored})):
        log.info("Testing on the split %s of %s, and not on %s.", scored, source, name_list(unused))
    if not hold_out:
        return Dataset(
            names, images, images, has_test_split=bool(scored), test_name=SPLIT_OF[scored or "test"]
        )
    if scored:
        return copies.with_test_split(names, images, image_set(test), SPLIT_OF[scored], legacy)
    return copies.hold_out(names, images, lambda rows: [train[row].name for row in rows], legacy)


def refuse_lines(faults: list[str]) -> None:
    if faults:
        raise UserError(line_list("Correct these lines, or take them out:", faults, _FAULTS_NAMED))
