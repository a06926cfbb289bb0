"""`cpns review`: finds doubtful labels and confused classes, from a run's cross-validated scores."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.stored import restore_config
from cpns.configs.targets import MODEL_SECTIONS
from cpns.engine.closed_form.fitting import fit_head
from cpns.engine.closed_form.leave_out import is_mixed, judges
from cpns.engine.closed_form.listing import EARLIER_FOLDER, file_digest, folder_of
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.inference.trained import rebuild_method
from cpns.engine.storage.checkpoint import Checkpoint, StoredFeatures
from cpns.engine.storage.run_folder import finished_checkpoint
from cpns.pipelines.augment.policy import make_conversion
from cpns.pipelines.index import Conversion, rows_by_label

log = logging.getLogger("cpns")
_NEEDS_A_FROZEN_BACKBONE = (
    "`cpns review` needs a run on a frozen backbone, which can be cross-validated. "
    "Train one on the same folder with +exp=photos."
)


@dataclass(frozen=True)
class Review:
    photos: list[dict[str, Any]]  # the most doubtful first
    confused: list[dict[str, Any]]  # the most frequent first
    learnt: int  # how many photos were looked at
    digests: dict[str, int]  # of the files that were learnt, by the paths in `photos`
    conversion: Conversion


def review(run: Path, folders: Sequence[Path]) -> Review:
    """Return what looks wrong in the run's labels. Its photos are sought in `folders`, then in its own."""
    checkpoint = finished_checkpoint(run)
    for folder in folders:
        if not folder.exists():
            raise UserError(f"There is no folder or list {folder}.")
    store = _cross_validated(checkpoint)
    state, classes, root = store.state(), checkpoint["classes"], checkpoint["config"]["data"]["root"]
    assert state["left_out"] is not None
    logits, labels, groups = state["left_out"], state["labels"], store.groups()
    places = list(dict.fromkeys(folder_of(folder) for folder in (*folders, root) if folder))
    digests = {}

    def photo(row: int) -> dict[str, Any]:
        digest = int(state["digests"][row])
        path = _find_file(state["paths"][row], digest, places)
        digests[path] = digest
        return {"path": path or None, "label": classes[labels[row]]}

    learnt, photos, members = store.rows(held_out=False), [], rows_by_label(groups.numpy())
    counted = learnt[judges(labels[learnt], groups[learnt])]
    for row, suggested in _doubtful(logits, labels, groups, learnt, counted):
        others, probabilities = _closest_copies(state, row, members[int(groups[row])]), logits[row].softmax(0)
        entry = {"suggested": classes[suggested], "probability": float(probabilities[suggested])}
        entry |= {"label_probability": float(probabilities[labels[row]]), "copies": list(map(photo, others))}
        photos.append(photo(row) | entry)
    confused = _confused(logits[counted].argmax(1), labels[counted], classes)
    conversion = make_conversion(restore_config(checkpoint["config"], builds=()))
    return Review(photos, confused, len(learnt), digests, conversion)


def _find_file(name: str, digest: int, folders: list[str]) -> str:
    """Return the photo's file, or else its stored name. Folders may hold other photos of the same name."""
    is_earlier, within = name.startswith(EARLIER_FOLDER), name.removeprefix(EARLIER_FOLDER)
    files = [os.path.normpath(os.path.join(folder, within)) for folder in folders]
    files = list(filter(os.path.isfile, files))
    if is_earlier or len(files) > 1:
        for file in files:
            if os.access(file, os.R_OK) and file_digest(file) == digest:
                return file
    return files[0] if files and not is_earlier else name


def _cross_validated(checkpoint: Checkpoint) -> FeatureStore:
    """Return the run's features with their left-out logits, which a run with a test split lacks."""
    if not (features := checkpoint["features"]):
        raise UserError(_NEEDS_A_FROZEN_BACKBONE)
    if unnamed := features["paths"].count(""):
        way_out = "`cpns sync RUN --data FOLDER --out NEW_RUN` adds them, and keeps the stored features."
        if unnamed == len(features["paths"]):
            raise UserError(f"This run does not store the names of its photos. {way_out}")
        log.warning("This run does not store the names of %s photos. %s", f"{unnamed:,}", way_out)
    store = FeatureStore(features)
    if features["left_out"] is None:
        method = rebuild_method(checkpoint, restore_config(checkpoint["config"], builds=MODEL_SECTIONS))
        if not method.can_cross_validate():
            raise UserError(_NEEDS_A_FROZEN_BACKBONE)
        store.update(cross_validated=True)
        fit_head(method, store)
    return store


def _doubtful(
    logits: Tensor, labels: Tensor, groups: Tensor, learnt: Tensor, counted: Tensor
) -> list[list[int]]:
    """Return the rows to look at, each with its best other class, by how far that is ahead of its label."""
    best, suggested = logits.scatter(1, labels[:, None], -torch.inf).max(1)
    margin = best - logits.gather(1, labels[:, None])[:, 0]
    has_two_labels = is_mixed(labels, groups)
    # A class of one group is unknown without that group, which says nothing of its label.
    is_missed = (margin > 0) & (torch.isin(labels, labels[counted]) | has_two_labels)
    # Of copies with two labels, those that the model believes are shown beside the others.
    is_doubtful = is_missed | (has_two_labels & ~torch.isin(groups, groups[learnt][is_missed[learnt]]))
    rows = learnt[is_doubtful[learnt]]
    rows = rows[margin[rows].argsort(descending=True, stable=True)]
    return torch.stack([rows, suggested[rows]], 1).tolist()


def _closest_copies(state: StoredFeatures, row: int, group: NDArray[np.intp]) -> list[int]:
    """Return the row's closest copy under each other label that its group has."""
    labels, hashes = state["labels"].numpy(), state["hashes"].numpy()
    others = group[labels[group] != labels[row]]
    others = others[np.unpackbits(hashes[others] ^ hashes[row], axis=1).sum(1).argsort(kind="stable")]
    return others[np.unique(labels[others], return_index=True)[1]].tolist()


def _confused(predicted: Tensor, labels: Tensor, classes: list[str]) -> list[dict[str, Any]]:
    """Return the pairs of classes of which one is taken for the other more than once."""
    sizes, wrong = torch.bincount(labels).tolist(), predicted != labels
    pairs = Counter(zip(labels[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    return [
        {"label": classes[label], "taken_for": classes[other], "photos": count, "of": sizes[label]}
        for (label, other), count in pairs.most_common()
        if count > 1
    ]
