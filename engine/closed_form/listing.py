"""Lists a scenario's images by their content, which is how a closed-form run knows them."""

import logging
import os
from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.configs.schema import DataSettings
from cpns.engine.closed_form.near_copies import hash_images
from cpns.engine.storage.checkpoint import StoredFeatures
from cpns.engine.storage.migrations import HASH_BYTES
from cpns.pipelines.decode import read_file
from cpns.pipelines.index import ImageSet, hash64, name_list
from cpns.pipelines.reading import thread_map
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")
EARLIER_FOLDER = ".../"  # begins the stored path of a photo that came in another folder than `data.root`


@dataclass(frozen=True)
class Listing:
    """Some of a scenario's images, with an entry for each in every array."""

    is_test: NDArray[np.bool_]  # which of the scenario's two sets has it
    ids: NDArray[np.int64]  # its row there
    labels: NDArray[np.int64]
    digests: NDArray[np.int64]
    held_out: NDArray[np.bool_]
    paths: NDArray[np.object_]  # as `StoredFeatures` has them
    hashes: NDArray[np.uint8]  # zeros until `with_hashes`

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def columns(self) -> dict[str, Any]:
        """Return what a store keeps of these images, beside their features."""
        names = ("labels", "digests", "held_out", "hashes")
        return {name: torch.from_numpy(getattr(self, name)) for name in names} | {
            "paths": self.paths.tolist()
        }

    def rows_in(self, stored: StoredFeatures) -> NDArray[np.int64]:
        """Return a stored row of the same content for each image, or −1."""
        row_of = {digest: row for row, digest in enumerate(stored["digests"].tolist())}
        return np.array([row_of.get(digest, -1) for digest in self.digests.tolist()], np.int64)

    def distinct(self, classes: list[str]) -> Self:
        """Count equal files once in a class, and as training images if both splits have them."""
        by_name = self.paths.argsort(kind="stable")
        first = np.unique(np.stack([self.labels, self.digests], 1)[by_name], axis=0, return_index=True)[1]
        held_out = self.held_out & ~np.isin(self.digests, self.digests[~self.held_out])
        listing = replace(self, held_out=held_out).select(np.sort(by_name[first]))
        _report_duplicates(listing, classes)
        return listing

    def with_hashes(self, scenario: Scenario, stored: StoredFeatures) -> Self:
        """Fill in the perceptual hashes. Only the pictures that have no stored one are decoded."""
        hashes, rows = self.hashes.copy(), self.rows_in(stored)
        hashes[rows >= 0] = stored["hashes"].numpy()[rows[rows >= 0]]
        for is_test, images in enumerate(scenario.splits.values()):
            lacking = ~hashes.any(1) & (self.is_test == is_test)
            hashes[lacking] = hash_images(images.select(self.ids[lacking]))
        return replace(self, hashes=hashes)


def list_images(scenario: Scenario, data: DataSettings) -> Listing:
    """Read every file for its digest. Without a test split, no image is held out.

    A benchmark's copies get digests of their own, so that its figures are over the papers' images.
    """
    sets = list(scenario.splits.values())
    is_test = np.repeat([False, True], list(map(len, sets)))
    ids = np.concatenate([np.arange(len(images)) for images in sets])
    labels = np.concatenate([images.labels for images in sets])
    found = [digest for images in sets for digest in _digests(images)]
    digests = np.array(found if data.is_user_data else _make_distinct(found), np.int64)
    paths = np.full(len(ids), "", object)
    if data.is_user_data and data.root and scenario.train.paths is not None:
        folder = folder_of(data.root)
        paths[:] = [relative_path(path, folder) for images in sets for path in images.paths or ()]
    hashes = np.zeros((len(ids), HASH_BYTES), np.uint8)
    return Listing(is_test, ids, labels, digests, is_test & scenario.has_test_split, paths, hashes)


def file_digest(path: str) -> int:
    return hash64(read_file(path)) >> 1


def folder_of(root: str | os.PathLike[str]) -> str:
    """Return the folder that stored paths start from, which for a list of images is the one that holds it."""
    root = os.path.abspath(os.path.expanduser(root))
    return os.path.dirname(root) if os.path.isfile(root) else root


def relative_path(path: str, folder: str) -> str:
    """Return a path as it is stored. One far outside the folder would show the machine's, so it is cut."""
    relative = os.path.relpath(path, folder).replace(os.sep, "/")
    return os.path.basename(path) if relative.startswith("../../") else relative


def paths_after_add(paths: list[str], old_root: str | None, new_root: str | os.PathLike[str]) -> list[str]:
    """Mark the stored paths as those of an earlier folder, since the new one may use the same names."""
    if old_root and os.path.realpath(folder_of(old_root)) == os.path.realpath(folder_of(new_root)):
        return paths
    return [path and EARLIER_FOLDER + path.removeprefix(EARLIER_FOLDER) for path in paths]


def _digests(images: ImageSet) -> list[int]:
    if images.paths is None:
        assert images.pixels is not None
        return [hash64(pixels.tobytes()) >> 1 for pixels in images.pixels]
    return list(thread_map(file_digest, images.paths, min(64, 1 + len(images) // 1000)))


def _make_distinct(digests: list[int]) -> list[int]:
    earlier: Counter[int] = Counter()
    distinct = []
    for digest in digests:
        distinct.append(digest ^ earlier[digest])
        earlier[digest] += 1
    return distinct


def _report_duplicates(listing: Listing, classes: list[str]) -> None:
    """Warn of images that are in two classes, and refuse a class that consists mostly of them."""
    labels = listing.labels
    _, first, content = np.unique(listing.digests, return_index=True, return_inverse=True)
    others = labels[first[content]]
    rows = np.flatnonzero(others != labels)
    sizes, shared = np.bincount(labels), np.bincount(labels[rows])
    for row in rows:
        if 2 * shared[labels[row]] > sizes[labels[row]]:
            raise UserError(
                f"Most images of {classes[labels[row]]} are also in another class, such as "
                f"{classes[others[row]]}. Take them out of one of the two."
            )
    names = {row: listing.paths[row] or f"image {listing.ids[row]}" for row in rows}
    if both := [f"{name} (also {classes[others[row]]})" for row, name in names.items()]:
        log.warning("These images are in two classes, and count in both: %s.", name_list(both, 10))
