"""Checks that the images at hand are those that a run began with, and copes with unreadable files."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.provenance import digest
from cpns.engine.storage.checkpoint import Checkpoint
from cpns.engine.storage.fingerprint import (
    SPLITS,
    ImageKeys,
    read_fingerprint,
    read_unreadable,
    write_fingerprint,
    write_unreadable,
)
from cpns.pipelines.decode import UnreadableImages
from cpns.pipelines.index import ImageSet, hash64, name_list, nfc, rows_by_label
from cpns.pipelines.scan import FileRecords, ScanResult, unreadable_files
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")
_CLASSES_NAMED = 20


@dataclass
class Match:
    """Today's images against the stored ones. Rows count through the training, then the test images."""

    records: dict[str, FileRecords]  # the fingerprint from now on
    rows: dict[str, NDArray[np.intp]]  # of each of those records; −1 for a removed file
    changes: dict[int, list[tuple[str, int]]]  # by label: what happened, and to which row, or −1


@dataclass(frozen=True)
class LearntImages:
    """The content of the images that a run trains on, by which `cpns eval` knows them under any name."""

    records: FileRecords
    earlier: Tensor | None  # the digests in the checkpoint that the run starts from

    def digests(self, classes: int) -> Tensor:
        found = self.records["digest"][self.records["label"] < classes].view(np.int64)
        earlier = found[:0] if self.earlier is None else self.earlier.numpy()
        return torch.from_numpy(np.union1d(earlier, found[found != 0]))


def images_digest(records: dict[str, FileRecords], scenario: Scenario) -> str:
    """Digest the images' content, classes and split. Neither their names nor any order counts."""
    parts = []
    for split in SPLITS:
        own = records[split][records[split]["label"] >= scenario.unpacked_classes]
        # Of many files only a sample has digests, and names choose it. Their sizes tell them apart.
        by_size = not own["digest"].all() and len(np.unique(own["size"])) > 1
        content = own["size"] if by_size else own["digest"]
        for label, rows in rows_by_label(own["label"]).items():
            parts.append((split, nfc(scenario.class_names[label]), hash64(np.sort(content[rows]).tobytes())))
    return digest(sorted(parts))


def verify_images(
    folder: Path, scenario: Scenario, scan: ScanResult, checkpoint: Checkpoint | None, fingerprint_in: Path
) -> Match | None:
    """Check the images against the run's fingerprint, and only then bring the fingerprint up to date.

    `checkpoint` comes from the run in `fingerprint_in`, which is `folder` except under `run.start_from`.
    Return None, and write nothing, if the run is finished and has no fingerprint.
    """
    try:
        match, stored = compare_images(fingerprint_in, scenario, scan, checkpoint)
    except UserError as error:
        if checkpoint and checkpoint["features"]:
            error.add_note(
                "`cpns sync` makes a finished run match its folder, and reads only the new photos."
            )
        raise
    if fingerprint_in != folder:
        stored = None
    elif checkpoint and not stored and len(checkpoint["history"]) == len(scenario.tasks):
        return None
    if not stored or not all(np.array_equal(stored[split], match.records[split]) for split in SPLITS):
        write_fingerprint(folder, match.records)
    unreadable = _keys_of(scenario, scan.faults)
    unreadable |= {
        record[:2] for split in SPLITS for record in match.records[split][match.rows[split] < 0].tolist()
    }
    if unreadable != read_unreadable(folder):  # a file that can be read again is known as it is now
        write_unreadable(folder, unreadable)
    if scan.faults:
        raise UnreadableImages(scan.faults)
    return match


def compare_images(
    folder: Path, scenario: Scenario, scan: ScanResult, checkpoint: Checkpoint | None
) -> tuple[Match, dict[str, FileRecords] | None]:
    """Refuse images that differ from the run's. Return their match, and the stored fingerprint if any."""
    counts = checkpoint["image_counts"] if checkpoint else []
    stored = read_fingerprint(folder) if checkpoint else None
    if stored is None or _counts(stored, len(counts)) != counts:
        triples = zip(scenario.class_names, counts, _counts(scan.records, len(counts)), strict=False)
        if lines := [
            f"{name}: {then} training images then, {now} now" for name, then, now in triples if then != now
        ]:
            _refuse(folder, lines)
        if checkpoint:
            _compare_with_checkpoint(folder, scenario, scan, checkpoint)
        stored = None
    known, unreadable = (
        _in_current_layout(scenario, stored, read_unreadable(folder)) if stored else (scan.records, set())
    )
    unreadable |= _keys_of(scenario, scan.faults)
    unreadable |= _copied_for_training(known["test"], scan.records["train"], unreadable)
    is_our_split = scenario.evaluated_on in ("held-out", "validation")
    match = match_images(known, scan.records, len(counts), unreadable, is_our_split)
    if match.changes:
        _refuse(folder, [_describe(scenario, label, changes) for label, changes in match.changes.items()])
    return match, stored


def _copied_for_training(test: FileRecords, train: FileRecords, unreadable: ImageKeys) -> ImageKeys:
    """Return the test images that are no longer scored, since a copy has replaced a damaged training file."""
    candidates = train[np.isin(train["key"], np.array([key for _, key in unreadable], np.uint64))]
    copies = [content for label, key, _, content in candidates.tolist() if (label, key) in unreadable]
    copied = test[np.isin(test["digest"], np.array(copies, np.uint64)) & (test["digest"] != 0)]
    return {record[:2] for record in copied.tolist()}


def _compare_with_checkpoint(
    folder: Path, scenario: Scenario, scan: ScanResult, checkpoint: Checkpoint
) -> None:
    """Check the training images of a run that has lost its fingerprint, or never had one."""
    train, learnt = scan.records["train"], checkpoint["learnt_digests"]
    train = train[
        (train["label"] < len(checkpoint["classes"])) & (train["label"] >= scenario.unpacked_classes)
    ]
    if learnt is None or not train["digest"].all():
        log.warning("The run has no fingerprint of its images, so only their numbers are checked.")
        return
    changed = Counter(train["label"][~np.isin(train["digest"].view(np.int64), learnt.numpy())].tolist())
    if changed:
        _refuse(
            folder, [f"{scenario.class_names[label]}: {count} changed" for label, count in changed.items()]
        )


def _counts(records: dict[str, FileRecords], classes: int) -> list[int]:
    return np.bincount(records["train"]["label"], minlength=classes)[:classes].tolist()


def _describe(scenario: Scenario, label: int, changes: list[tuple[str, int]]) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kind for kind, _ in changes).items())
    row, train, test = max(row for _, row in changes), scenario.train.paths, scenario.test.paths
    example = ""
    if row >= 0 and train and test:
        example = f", such as {train[row] if row < len(train) else test[row - len(train)]}"
    return f"{scenario.class_names[label]}: {counts}{example}"


def _refuse(folder: Path, lines: list[str]) -> None:
    heading = f"The run in {folder} began with other images. Put those back, or train in another folder."
    if rest := [line.rpartition(": ")[0] for line in lines[_CLASSES_NAMED:]]:
        lines = [*lines[:_CLASSES_NAMED], f"and others in {name_list(rest)}"]
    raise UserError("\n  ".join([heading, *lines]))


def restore_split(scenario: Scenario, match: Match) -> Scenario:
    """Return the scenario with each image in the split and the place that it had when the run began."""
    removed = {}
    for label in np.unique(match.records["train"]["label"][match.rows["train"] < 0]).tolist():
        is_gone = match.rows["train"][match.records["train"]["label"] == label] < 0
        if is_gone.all():
            name = scenario.class_names[label]
            raise UserError(
                f"No training image of {name} is left. Put a picture back under a removed file's name."
            )
        removed[label] = np.flatnonzero(is_gone).tolist()
    rows = {split: match.rows[split][match.rows[split] >= 0] for split in SPLITS}
    train, test = scenario.train, scenario.test
    by_class = np.argsort(train.labels, kind="stable"), len(train) + np.argsort(test.labels, kind="stable")
    if not all(map(np.array_equal, rows.values(), by_class)):
        both: ImageSet = replace(
            train,
            labels=np.concatenate([train.labels, test.labels]),
            paths=[*(train.paths or ()), *(test.paths or ())],
            given_keys=np.concatenate([train.keys(), test.keys()]),
        )
        train, test = both.select(rows["train"]), both.select(rows["test"])
    scenario = replace(scenario, train=train, test=test, removed=removed)
    scenario.require_test_images()
    return scenario


@contextmanager
def reporting_unreadable(folder: Path, scenario: Scenario) -> Iterator[None]:
    """When a loader meets an unreadable file, find all the others, and note them so that they may change."""
    try:
        yield
    except UnreadableImages as met:
        log.error("An image cannot be read. Checking all the others, to name every such file at once.")
        error = UnreadableImages(met.causes | unreadable_files(scenario))
        if folder.is_dir():
            write_unreadable(folder, _keys_of(scenario, error.causes), keep_earlier=True)
        else:
            error.add_note("First run the command on the first node alone: only there can the run note them.")
        raise error from None


def _keys_of(scenario: Scenario, paths: dict[str, str]) -> ImageKeys:
    found: ImageKeys = set()
    for images in scenario.splits.values() if paths else ():
        rows = [row for row, path in enumerate(images.paths or ()) if path in paths]
        found |= set(zip(images.labels[rows].tolist(), images.keys()[rows].tolist(), strict=True))
    return found


def _in_current_layout(
    scenario: Scenario, stored: dict[str, FileRecords], unreadable: ImageKeys
) -> tuple[dict[str, FileRecords], ImageKeys]:
    """Rename the stored keys of test images that have since moved into class folders, or out of them."""
    test, records = scenario.test, stored["test"].copy()
    then = zip(test.labels.tolist(), test.keys_in_other_layout(scenario.class_names).tolist(), strict=True)
    now = dict(zip(then, test.keys().tolist(), strict=True))
    records["key"] = [now.get((label, key), key) for label, key, *_ in records.tolist()]
    return stored | {"test": records}, {(label, now.get((label, key), key)) for label, key in unreadable}


def match_images(
    stored: dict[str, FileRecords],
    found: dict[str, FileRecords],
    classes: int,
    unreadable: ImageKeys,
    is_our_split: bool = False,
) -> Match:
    """Match the `found` images with the `stored` ones, in the `classes` that the run has seen so far."""
    today = np.concatenate([found[split] for split in SPLITS])
    first_row = {"train": 0, "test": len(found["train"])}
    stored_rows, found_rows = (
        {split: rows_by_label(records[split]["label"]) for split in SPLITS} for records in (stored, found)
    )
    removed: dict[str, list[FileRecords]] = {split: [] for split in SPLITS}
    rows: dict[str, list[NDArray[np.intp]]] = {split: [] for split in SPLITS}
    changes, none = {}, np.empty(0, np.intp)
    for label in range(today["label"].max() + 1):
        then = {split: stored[split][stored_rows[split].get(label, none)] for split in SPLITS}
        now = {split: first_row[split] + found_rows[split].get(label, none) for split in SPLITS}
        if label < classes and not all(np.array_equal(then[split], today[now[split]]) for split in SPLITS):
            now, changes[label] = _match_class(then, now, today, unreadable, is_our_split)
        for split in SPLITS:
            rows[split].append(now[split])
            removed[split].append(then[split][np.flatnonzero(now[split] < 0)])
    # Gathered at once: the allocator would keep the memory of a thousand parts.
    all_rows = {split: np.concatenate(rows[split]) for split in SPLITS}
    records = {split: today[all_rows[split]] for split in SPLITS}
    for split in SPLITS:
        records[split][all_rows[split] < 0] = np.concatenate(removed[split])
    return Match(records, all_rows, {label: changed for label, changed in changes.items() if changed})


def _match_class(
    then: dict[str, FileRecords],
    now: dict[str, NDArray[np.intp]],
    today: FileRecords,
    unreadable: ImageKeys,
    is_our_split: bool,
) -> tuple[dict[str, NDArray[np.intp]], list[tuple[str, int]]]:
    spare = {
        split: dict(zip(today["key"][now[split]].tolist(), now[split].tolist(), strict=True))
        for split in SPLITS
    }
    rows = {split: [spare[split].pop(key, -1) for key in then[split]["key"].tolist()] for split in SPLITS}
    # Where we hold images out, a file more or less moves others across that line. They go back.
    may_move = any(record[:2] in unreadable for split in SPLITS for record in then[split].tolist())
    changes = []
    for split, other in (SPLITS, SPLITS[::-1]):
        for place, (label, key, size, content) in enumerate(then[split].tolist()):
            if (may_move or is_our_split) and rows[split][place] < 0:
                rows[split][place] = spare[other].pop(key, -1)
            if (label, key) in unreadable:
                continue
            if (row := rows[split][place]) < 0:
                changes.append(("missing", row))
            elif today["size"][row] != size or (content and today["digest"][row] not in (0, content)):
                changes.append(("changed", row))
    new = [row for split in SPLITS for row in spare[split].values()]
    # Under `data.validation`, a removal can also bring in an image of the unused test split. It stays out.
    if len(new) > (sum(rows[split].count(-1) for split in SPLITS) if may_move else 0):
        changes += [("new", row) for row in new]
    return {split: np.array(rows[split], np.intp) for split in SPLITS}, changes
