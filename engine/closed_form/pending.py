"""Finds what a closed-form run has yet to store of a scenario's images, and what they make out of date."""

import logging
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.configs.schema import DataSettings
from cpns.engine.closed_form.fitting import needs_cross_validation
from cpns.engine.closed_form.listing import Listing, list_images
from cpns.engine.storage.checkpoint import StoredFeatures
from cpns.pipelines.index import name_list
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


@dataclass(frozen=True)
class PendingImages:
    images: Listing  # those that are new, or are stored in another way
    outdated: NDArray[np.bool_]  # the stored rows that these replace
    counts: NDArray[np.int64]  # [2, classes]: the learnt and the held-out images, once all are stored
    cross_validated: bool


def find_pending(scenario: Scenario, stored: StoredFeatures, data: DataSettings) -> PendingImages:
    """Compare the scenario's images with the stored ones. Where their labels differ, the scenario's win."""
    labels, digests, held_out = (stored[name].numpy() for name in ("labels", "digests", "held_out"))
    listing = list_images(scenario, data).distinct(scenario.class_names)
    listing = replace(listing, held_out=listing.held_out & ~np.isin(listing.digests, digests[~held_out]))
    then = list(zip(labels.tolist(), digests.tolist(), held_out.tolist(), strict=True))
    now = list(zip(listing.labels.tolist(), listing.digests.tolist(), listing.held_out.tolist(), strict=True))
    # A photo of an earlier release has no hash, and is stored again with one.
    is_whole = (stored["hashes"].any(1).bool() | (not data.is_user_data)).tolist()
    unchanged = {key for key, whole in zip(then, is_whole, strict=True) if whole}.intersection(now)
    outdated = np.isin(digests, listing.digests) & np.array([key not in unchanged for key in then], bool)
    images = listing.select(np.array([key not in unchanged for key in now], bool))

    counts = np.zeros((2, len(scenario.class_names)), np.int64)
    np.add.at(counts, (held_out[~outdated].astype(np.int64), labels[~outdated]), 1)
    np.add.at(counts, (images.held_out.astype(np.int64), images.labels), 1)
    _report_moves(
        [then[row][:2] for row in np.flatnonzero(outdated)], listing, counts[0], scenario.class_names
    )
    given = len(scenario.train) + len(scenario.test)
    if repeated := given - np.count_nonzero(~np.isin(images.digests, digests)):
        log.info("%s of the %s images are known already, or are copies.", f"{repeated:,}", f"{given:,}")
    has_test_split = scenario.has_test_split and not stored["cross_validated"]
    if not (cross_validated := needs_cross_validation(counts[1], has_test_split)):
        scenario.require_test_images(counts[1])
    if data.is_user_data:
        images = images.with_hashes(scenario, stored)
    return PendingImages(images, outdated, counts, cross_validated)


def _report_moves(
    outdated: list[tuple[int, int]], listing: Listing, learnt: NDArray[np.int64], classes: list[str]
) -> None:
    """Log the labels and digests that have gone to another class, and refuse to leave a class empty."""
    listed = set(zip(listing.labels.tolist(), listing.digests.tolist(), strict=True))
    label_of = {digest: label for label, digest in listed}
    moves = Counter((label, label_of[digest]) for label, digest in outdated if (label, digest) not in listed)
    for old, new in moves:
        if not learnt[old]:
            raise UserError(
                f"All photos of {classes[old]} are now in other classes, such as {classes[new]}. `cpns add` "
                "keeps every class. Use `cpns sync`, or `cpns edit` with --rename or --merge."
            )
    if lines := [f"{count:,} from {classes[old]} to {classes[new]}" for (old, new), count in moves.items()]:
        log.info("Known photos have moved, and lose their old label: %s.", name_list(lines, 10))
