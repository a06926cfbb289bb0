"""Finds the images that a closed-form run has yet to read, and decides which of them to hold out."""

import logging
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.engine.storage.checkpoint import StoredFeatures
from cpns.pipelines.decode import read_file
from cpns.pipelines.index import ImageSet, hash64, name_list, rows_by_label
from cpns.pipelines.reading import thread_map
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")
_HELD_OUT_BELOW = 2**63 // 5  # digests are uniform below 2⁶³


@dataclass(frozen=True)
class PendingImages:
    """The images that have no stored features yet, with an entry for each in every array but `counts`."""

    is_test: NDArray[np.bool_]  # which of the scenario's two sets has it
    ids: NDArray[np.int64]  # its row there
    labels: NDArray[np.int64]
    digests: NDArray[np.int64]
    held_out: NDArray[np.bool_]
    counts: NDArray[np.int64]  # [2, classes]: the trained and the held-out images, once all have been read


def find_pending(scenario: Scenario, stored: StoredFeatures, is_user_data: bool) -> PendingImages:
    """Return the scenario's images that are not in `stored`.

    A class counts equal files once, and as a training image if both splits have them.
    A benchmark keeps its copies, so that its figures are over the same images as the papers'.
    """
    sets, classes = list(scenario.splits.values()), len(scenario.class_names)
    is_test = np.repeat([False, True], list(map(len, sets)))
    ids = np.concatenate([np.arange(len(images)) for images in sets])
    labels = np.concatenate([images.labels for images in sets])
    digests = [digest for images in sets for digest in _digests(images)]
    if not is_user_data:
        digests = _make_distinct(digests)
    known = set(zip(stored["labels"].tolist(), stored["digests"].tolist(), strict=True))
    fresh, owner = [], {digest: label for label, digest in known}
    duplicates: dict[int, int] = {}  # rows that another class has too, and that class
    for row, (label, digest) in enumerate(zip(labels.tolist(), digests, strict=True)):
        if (label, digest) not in known:
            known.add((label, digest))
            fresh.append(row)
            if owner.setdefault(digest, label) != label:
                duplicates[row] = owner[digest]
    if duplicates:
        files = {row: sets[int(is_test[row])].paths for row in duplicates}
        names = [paths[ids[row]] if paths else f"image {ids[row]}" for row, paths in files.items()]
        _report_duplicates(duplicates, names, labels, fresh, stored, scenario.class_names)
    if repeated := len(labels) - len(fresh):
        log.info("%s of the %s images are known already, or are copies.", f"{repeated:,}", f"{len(labels):,}")

    counts = np.zeros((2, classes), np.int64)
    np.add.at(counts, (stored["held_out"].long().numpy(), stored["labels"].numpy()), 1)
    labels, contents, held_out = labels[fresh], np.array(digests, np.int64)[fresh], is_test[fresh]
    if not scenario.has_test_split:
        for label, rows in rows_by_label(labels).items():
            held_out[rows] = _hold_out(contents[rows], *counts[:, label])
    np.add.at(counts, (held_out.astype(np.int64), labels), 1)
    scenario.require_test_images(counts[1])
    return PendingImages(is_test[fresh], ids[fresh], labels, contents, held_out, counts)


def _digests(images: ImageSet) -> list[int]:
    if images.paths is None:
        assert images.pixels is not None
        return [hash64(pixels.tobytes()) >> 1 for pixels in images.pixels]

    def digest(path: str) -> int:
        return hash64(read_file(path)) >> 1

    return list(thread_map(digest, images.paths, min(64, 1 + len(images) // 1000)))


def _make_distinct(digests: list[int]) -> list[int]:
    earlier: Counter[int] = Counter()
    distinct = []
    for digest in digests:
        distinct.append(digest ^ earlier[digest])
        earlier[digest] += 1
    return distinct


def _hold_out(digests: NDArray[np.int64], trained: int, held: int) -> NDArray[np.bool_]:
    """Choose which of a class's new images to hold out, by content, so that it is the same in any batches.

    Only a small class needs the bounds: at most half of its images, and at least one of two or more.
    """
    most = (trained + held + len(digests)) // 2
    count = np.clip(np.count_nonzero(digests < _HELD_OUT_BELOW), min(1, most) - held, most - held)
    return digests.argsort().argsort() < count


def _report_duplicates(
    duplicates: dict[int, int],
    files: list[str],
    labels: NDArray[np.int64],
    fresh: list[int],
    stored: StoredFeatures,
    classes: list[str],
) -> None:
    """Warn of images that are in two classes, and refuse a class that consists mostly of them."""
    sizes, shared = (Counter(labels[rows].tolist()) for rows in (fresh, list(duplicates)))
    sizes.update(stored["labels"].tolist())
    for row, other in duplicates.items():
        if 2 * shared[labels[row]] > sizes[labels[row]]:
            raise UserError(
                f"Most images of {classes[labels[row]]} are also in another class, such as {classes[other]}. "
                "Take them out of one of the two. `cpns edit` renames or removes a class that is trained."
            )
    both = [f"{file} (also {classes[other]})" for file, other in zip(files, duplicates.values(), strict=True)]
    log.warning("These images are in two classes, and count in both: %s.", name_list(both, 10))
