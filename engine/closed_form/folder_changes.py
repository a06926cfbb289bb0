"""Compares a folder with what a closed-form run has stored: which classes and which photos have changed."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.engine.closed_form.aliases import Aliases, classes_of_folders
from cpns.engine.closed_form.listing import EARLIER_FOLDER, Listing
from cpns.engine.storage.checkpoint import StoredFeatures
from cpns.pipelines.index import nfc, rows_by_label


@dataclass(frozen=True)
class ClassMatch:
    names: list[str]  # from now on: the old classes in their order, and then the new ones
    of_folders: NDArray[np.int64]  # each folder's label, or −1 for one that `cpns edit` removed
    of_old_classes: list[int]  # each old class's label, or −1 for one that has vanished
    aliases: Aliases  # those that still apply


def match_classes(
    folders: list[str], listing: Listing, classes: list[str], stored: StoredFeatures
) -> ClassMatch:
    """Give each folder its class. `listing` has the folders' images, labelled by their place in `folders`."""
    old, rows = list(map(nfc, classes)), listing.rows_in(stored)
    came_from = {}  # the old class that most of a folder's photos were in
    for label, members in rows_by_label(listing.labels).items():
        counts = np.bincount(stored["labels"].numpy()[rows[members][rows[members] >= 0]], minlength=1)
        if 2 * counts.max() > len(members):
            came_from[folders[label]] = old[counts.argmax()]
    aliases = _aliases_that_apply(stored["aliases"], folders, came_from)
    targets = classes_of_folders(folders, aliases)
    present = dict.fromkeys(filter(None, targets))
    heirs = {name: name for name in old if name in present}
    for folder, name in zip(folders, targets, strict=True):
        if name and name not in old and folder in came_from:  # a renamed folder keeps its output
            heirs.setdefault(came_from[folder], name)
    names = list(dict.fromkeys([*(heirs[name] for name in old if name in heirs), *present]))
    if len(names) < 2:
        raise UserError(
            "A model needs at least 2 classes, and after `cpns edit`'s changes the folder has fewer."
        )
    label_of: dict[str | None, int] = {None: -1} | {name: label for label, name in enumerate(names)}
    of_folders = np.array([label_of[name] for name in targets], np.int64)
    return ClassMatch(names, of_folders, [label_of[heirs.get(name)] for name in old], aliases)


def _aliases_that_apply(aliases: Aliases, folders: list[str], came_from: dict[str, str]) -> Aliases:
    """Drop the aliases whose change has now been made on disk too. `came_from` has a folder's old class."""
    unaliased = [folder for folder in folders if folder not in aliases]
    with_own_folder = {*unaliased, *(came_from.get(folder) for folder in unaliased)}

    def applies(folder: str, name: str | None) -> bool:
        if folder in folders:  # unless it holds the class that now has its name, as after a swap
            return came_from.get(folder) != folder
        return name is not None and name not in with_own_folder  # it may only be empty for now

    return {folder: name for folder, name in aliases.items() if applies(folder, name)}


def photo_changes(
    listing: Listing, match: ClassMatch, classes: list[str], stored: StoredFeatures
) -> dict[str, Any]:
    """Return the photos that are new, changed, moved and deleted, and what has become of the classes."""
    old_labels, old_paths = stored["labels"].tolist(), stored["paths"]
    then = list(
        zip([match.of_old_classes[label] for label in old_labels], stored["digests"].tolist(), strict=True)
    )
    now = list(zip(listing.labels.tolist(), listing.digests.tolist(), strict=True))
    same = set(then).intersection(now)
    left = {row for row, key in enumerate(then) if key not in same}
    by_content = {then[row][1]: row for row in left}
    by_path = {old_paths[row].removeprefix(EARLIER_FOLDER): row for row in left}
    arrived = [(key, path) for key, path in zip(now, listing.paths.tolist(), strict=True) if key not in same]
    found: dict[str, list[Any]] = {"new": [], "changed": [], "moved": []}
    # Known content first: a new photo may have taken the name of one that has moved.
    for (label, digest), path in sorted(arrived, key=lambda each: each[0][1] not in by_content):
        kind, row = "moved", by_content.get(digest)
        if row is None:
            kind, row = "changed", by_path.get(path)
        entry = {"path": path, "label": match.names[label]}
        if row in left:
            found[kind].append(entry | {"was": classes[old_labels[row]]})
            left.remove(row)
        else:
            found["new"].append(entry)
    deleted = [{"path": old_paths[row] or None, "label": classes[old_labels[row]]} for row in sorted(left)]
    fates = list(zip(classes, match.of_old_classes, strict=True))
    learnt = stored["digests"].numpy()[~stored["held_out"].numpy()]
    was_held_out = np.isin(listing.digests, np.setdiff1d(stored["digests"].numpy(), learnt))
    return found | {
        "deleted": deleted,
        "now_learnt": int(np.count_nonzero(was_held_out & ~listing.held_out)),
        "now_held_out": int(np.count_nonzero(np.isin(listing.digests, learnt) & listing.held_out)),
        "new_classes": [name for label, name in enumerate(match.names) if label not in match.of_old_classes],
        "vanished_classes": [name for name, label in fates if label < 0],
        "renamed_classes": {
            name: match.names[at] for name, at in fates if at >= 0 and match.names[at] != nfc(name)
        },
    }


def require_most_photos(changes: dict[str, Any], stored: StoredFeatures, folder: Path) -> None:
    """Refuse a folder that lacks most of the run's photos, which is more often a mistake than not."""
    # Cameras number their files alike, so another folder can have other photos under the same names.
    gone = [entry["label"] for entry in changes["deleted"]] + [entry["was"] for entry in changes["changed"]]
    if 2 * (missing := len(gone)) > (total := len(stored["labels"])):
        name, count = Counter(gone).most_common(1)[0]
        raise UserError(
            f"{folder} lacks {missing:,} of the run's {total:,} photos, such as {count:,} of {name}. "
            "Is it the right folder, and is its disk mounted? To forget those photos, add --allow-missing. "
            "To keep them and learn this folder too, use `cpns add`."
        )
