"""Whether the images at hand are those that a run began with."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.engine.storage.checkpoint import Checkpoint
from cpns.engine.storage.fingerprint import (
    SPLITS,
    Match,
    images_at,
    in_current_layout,
    match_images,
    read_fingerprint,
    read_unreadable,
    write_fingerprint,
    write_unreadable,
)
from cpns.pipelines.decode import UnreadableImages
from cpns.pipelines.index import ImageSet, name_list
from cpns.pipelines.scan import FileRecords, ScanResult, unreadable_files
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")
_CLASSES_NAMED = 20


def verify_images(
    folder: Path, scenario: Scenario, scan: ScanResult, checkpoint: Checkpoint | None, known_in: Path
) -> Match | None:
    """Refuses other images before it writes anything. None for a finished run that cannot vouch for them.

    `checkpoint` comes from the run in `known_in`, which is `folder` unless this one starts from another.
    """
    match, stored = compare(known_in, scenario, scan, checkpoint)
    if known_in != folder:
        stored = None
    elif checkpoint and not stored and len(checkpoint["history"]) == len(scenario.tasks):
        return None
    if not stored or not all(np.array_equal(stored[split], match.marks[split]) for split in SPLITS):
        write_fingerprint(folder, match.marks)
    excused = images_at(scenario, scan.faults)
    excused |= {mark[:2] for split in SPLITS for mark in match.marks[split][match.rows[split] < 0].tolist()}
    if excused != read_unreadable(folder):  # a file that can be read again is known as it is now
        write_unreadable(folder, excused)
    if scan.faults:
        raise UnreadableImages(scan.faults)
    return match


def compare(
    folder: Path, scenario: Scenario, scan: ScanResult, checkpoint: Checkpoint | None
) -> tuple[Match, dict[str, FileRecords] | None]:
    """Also returns the stored fingerprint, if the run has one."""
    counts = checkpoint["image_counts"] if checkpoint else []
    stored = read_fingerprint(folder) if checkpoint else None
    if stored is None or _counts(stored, len(counts)) != counts:
        triples = zip(scenario.class_names, counts, _counts(scan.records, len(counts)), strict=False)
        if lines := [
            f"{name}: {then} training images then, {now} now" for name, then, now in triples if then != now
        ]:
            _refuse(folder, lines)
        if checkpoint:
            log.warning("The run has no fingerprint of its images, so only their numbers are checked.")
        stored = None
    known, excused = (
        in_current_layout(scenario, stored, read_unreadable(folder)) if stored else (scan.records, set())
    )
    match = match_images(known, scan.records, len(counts), excused | images_at(scenario, scan.faults))
    if match.changes:
        _refuse(folder, [_describe(scenario, label, changes) for label, changes in match.changes.items()])
    return match, stored


def _counts(marks: dict[str, FileRecords], classes: int) -> list[int]:
    return np.bincount(marks["train"]["label"], minlength=classes)[:classes].tolist()


def _describe(scenario: Scenario, label: int, changes: list[tuple[str, int]]) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kind for kind, _ in changes).items())
    row, train, test = max(row for _, row in changes), scenario.train.paths, scenario.test.paths
    example = ""
    if row >= 0 and train and test:
        example = f", such as {train[row] if row < len(train) else test[row - len(train)]}"
    return f"{scenario.class_names[label]}: {counts}{example}"


def _refuse(folder: Path, lines: list[str]) -> None:
    heading = f"The run in {folder} began with other images. Put those back, or train in another folder."
    rest = [f"and others in {name_list([line.rpartition(': ')[0] for line in lines[_CLASSES_NAMED:]])}"]
    raise UserError("\n  ".join([heading, *lines[:_CLASSES_NAMED], *rest[: len(lines) > _CLASSES_NAMED]]))


def restore_split(scenario: Scenario, match: Match) -> Scenario:
    """Each image in the split and the order that the run knows it by."""
    removed = {}
    for label in np.unique(match.marks["train"]["label"][match.rows["train"] < 0]).tolist():
        is_gone = match.rows["train"][match.marks["train"]["label"] == label] < 0
        if is_gone.all():
            name = scenario.class_names[label]
            raise UserError(
                f"No training image of {name} is left. Put a picture back under a removed file's name."
            )
        removed[label] = np.flatnonzero(is_gone).tolist()
    rows = {split: match.rows[split][match.rows[split] >= 0] for split in SPLITS}
    labels = [np.argsort(images.labels, kind="stable") for images in scenario.splits.values()]
    if np.array_equal(rows["train"], labels[0]) and np.array_equal(
        rows["test"], len(scenario.train) + labels[1]
    ):
        scenario = replace(scenario, removed=removed)
    else:
        train, test = scenario.train, scenario.test
        both: ImageSet = replace(
            train,
            labels=np.concatenate([train.labels, test.labels]),
            paths=[*(train.paths or ()), *(test.paths or ())],
            given_keys=np.concatenate([train.keys(), test.keys()]),
        )
        scenario = replace(
            scenario, train=both.select(rows["train"]), test=both.select(rows["test"]), removed=removed
        )
    scenario.require_test_images()
    return scenario


@contextmanager
def reporting_unreadable(folder: Path, scenario: Scenario) -> Iterator[None]:
    """When a loader meets one, find all the others, and let the run go on without any of them."""
    try:
        yield
    except UnreadableImages as met:
        log.error("An image cannot be read. Checking all the others, to name every such file at once.")
        error = UnreadableImages(met.causes | unreadable_files(scenario))
        if folder.is_dir():
            write_unreadable(folder, images_at(scenario, error.causes), keep_earlier=True)
        else:
            error.add_note("First run the command on the first node alone: only there can the run note them.")
        raise error from None
