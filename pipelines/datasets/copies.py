"""Holding images out for testing, and keeping the copies of an image on one side of a split."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.pipelines.index import Dataset, ImageSet, hash64, nfc
from cpns.pipelines.reading import thread_map

log = logging.getLogger("cpns")


def hold_out(
    class_names: list[str], images: ImageSet, names: Callable[[NDArray[np.intp]], list[str]], legacy: bool
) -> Dataset:
    """Hold out a fifth of each class's distinct images, with their copies. `names` gives some rows' names.

    Only the names count, so a class is split alike whichever classes come with it, and wherever it lies.
    """
    originals = np.arange(len(images)) if legacy else find_originals([images])
    chosen = []
    for rows in images.distinct_rows(originals).values():
        digests = [hashlib.sha256(os.fsencode(nfc(name))).digest() for name in names(rows)]
        count = min(max(1, round(len(rows) / 5)), len(rows) - 1)
        chosen += rows[sorted(range(len(rows)), key=digests.__getitem__)[:count]].tolist()
    held = np.isin(originals, chosen)
    return Dataset(class_names, *images.partition(held), has_test_split=False, originals=originals[~held])


def with_test_split(
    class_names: list[str], train: ImageSet, test: ImageSet, test_name: str, legacy: bool
) -> Dataset:
    """Return the dataset with a user's own split, less the test images that are also training images."""
    if legacy:
        return Dataset(class_names, train, test, test_name=test_name)
    originals = find_originals([train, test])
    unseen, copies = test.partition(originals[len(train) :] < len(train))
    example = f", such as {copies.paths[0]}" if copies.paths else ""
    if not len(unseen):
        raise UserError(
            f"Every test image is a copy of a training image{example}, so nothing can be scored. "
            "Give other test images, or name the training images alone to hold out a fifth of them."
        )
    if len(copies):
        message = "%s of the %s test images are copies of training images%s. They are not scored."
        log.warning(message, f"{len(copies):,}", f"{len(test):,}", example)
    return Dataset(class_names, train, unseen, test_name=test_name, originals=originals[: len(train)])


def find_originals(sets: Sequence[ImageSet]) -> NDArray[np.intp]:
    """Return for each image the first row that has the same bytes. Rows count through all the sets."""
    starts = np.cumsum([0, *map(len, sets)])
    originals = rows = np.arange(starts[-1])
    # Each test is dearer than the last, and sees only the files that the last could not tell apart.
    for test in (os.path.getsize, _hash_middle, _hash_whole):
        parts = np.split(rows, np.searchsorted(rows, starts[1:-1]))
        selected = (s.select(part - start) for s, part, start in zip(sets, parts, starts, strict=False))
        marks = np.concatenate([_marks(images, test) for images in selected])
        _, first, group, counts = np.unique(marks, return_index=True, return_inverse=True, return_counts=True)
        is_shared = (counts[group] > 1) & (marks != 0)
        rows, firsts = rows[is_shared], rows[first[group]][is_shared]
    originals[rows] = firsts
    return originals


def _marks(images: ImageSet, test: Callable[[str], int]) -> NDArray[np.uint64]:
    if images.pixels is not None:
        return np.array([hash64(pixels.tobytes()) for pixels in images.pixels], np.uint64)
    each = min(64, 1 + len(images) // 1000)
    return np.fromiter(thread_map(partial(_mark, test), images.paths or (), each), np.uint64, len(images))


def _mark(test: Callable[[str], int], path: str) -> int:
    try:
        return test(path)
    except OSError:  # the check before training names the file
        return 0


def _hash_middle(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        return hash64(b"%d " % size + os.pread(file.fileno(), 1024, size // 2))


def _hash_whole(path: str) -> int:
    with open(path, "rb", buffering=0) as file:
        return hash64(file.read())
