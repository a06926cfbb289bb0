"""Recognises the images that a run has learnt, or was given, by their content and under any name."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.stored import restore_config
from cpns.engine.runs.data import make_scenario
from cpns.engine.storage.checkpoint import Checkpoint
from cpns.engine.storage.fingerprint import read_fingerprint
from cpns.engine.storage.run_folder import RunFolder
from cpns.pipelines.decode import UnreadableImages, load_picture, read_file
from cpns.pipelines.index import ImageSet, hash64
from cpns.pipelines.reading import thread_map
from cpns.pipelines.scan import FILE_RECORD, CheckLevel, FileRecords, check_file

log = logging.getLogger("cpns")


def were_learnt(images: ImageSet, run: Path, checkpoint: Checkpoint) -> NDArray[np.bool_]:
    """Return which of the files the checkpoint's model was trained on. Their labels must be the run's."""
    config, paths = checkpoint["config"], images.paths or ()
    digests = []  # [ways, n]: of the files, and of their pixels if the run may have had those as arrays
    if config["augment"]["crop"] == "pad" or config["data"]["dataset"] == "custom":
        digests.append(_digest_each(lambda row: load_picture(images, row).tobytes(), len(images)))
    if features := checkpoint["features"]:
        digests.append(_digest_each(lambda row: read_file(paths[row]), len(images)))
        known = features["digests"][~features["held_out"]].numpy()
        return np.asarray(np.isin((np.stack(digests) >> 1).view(np.int64), known).any(0))
    records, learnt = _records(images), learnt_digests(run, checkpoint).numpy().view(np.uint64)
    if not len(learnt):
        log.warning("The run has no record of its images, so any that it has learnt are scored too.")
    for folder, stored in _fingerprints(run):
        learnt = np.union1d(learnt, _read_unsampled(folder, stored["train"], records))
        if folder == run and config["data"]["dataset"] not in ("folder", "custom"):
            learnt = np.setdiff1d(learnt, stored["test"]["digest"])  # a benchmark is scored with its copies
    return np.asarray(np.isin(np.stack([*digests, records["digest"]]), learnt[learnt != 0]).any(0))


def learnt_digests(run: Path, checkpoint: Checkpoint) -> Tensor:
    """Return the digests of a trained network's images. An earlier release has them in its fingerprints."""
    stored = checkpoint["learnt_digests"]
    found = np.empty(0, np.int64) if stored is None else stored.numpy()
    for _, fingerprint in _fingerprints(run) if stored is None else ():
        train = fingerprint["train"][fingerprint["train"]["label"] < len(checkpoint["classes"])]
        found = np.union1d(found, train["digest"].view(np.int64))
    return torch.from_numpy(found[found != 0])


def were_given(images: ImageSet, run: Path) -> NDArray[np.bool_]:
    """Return which files the run, or one that it was added to, had in the same class, in either split."""
    columns, given = ["label", "size", "digest"], set()
    for _, fingerprint in _fingerprints(run) if len(images) else ():
        for records in fingerprint.values():
            given.update(records[np.isin(records["label"], images.labels)][columns].tolist())
    return np.array(
        [row in given or (*row[:2], 0) in given for row in _records(images)[columns].tolist()], bool
    )


def _fingerprints(run: Path) -> Iterator[tuple[Path, dict[str, FileRecords]]]:
    """Yield the fingerprints of the run and of those that it was added to, as far as they are still there."""
    seen = set()
    while run not in seen:
        seen.add(run)
        if fingerprint := read_fingerprint(run):
            yield run, fingerprint
        settings = RunFolder(run).read_config_file()
        run = Path((settings and settings["run"].get("source")) or run)


def _records(images: ImageSet) -> FileRecords:
    checks = thread_map(lambda path: check_file(path, CheckLevel.HEADER), images.paths or ())
    rows = zip(images.labels.tolist(), images.keys().tolist(), checks, strict=True)
    return np.array([(label, key, check.size, check.digest) for label, key, check in rows], FILE_RECORD)


def _digest_each(content_of: Callable[[int], bytes], count: int) -> NDArray[np.uint64]:
    def digest(row: int) -> int:
        with suppress(UnreadableImages):  # scoring names all such files at once
            return hash64(content_of(row))
        return 0

    return np.fromiter(thread_map(digest, range(count)), np.uint64)


def _read_unsampled(run: Path, train: FileRecords, given: FileRecords) -> NDArray[np.uint64]:
    """Return the digests that a large run did not take, of its files with a given one's class and size."""
    alike = train[(train["digest"] == 0) & np.isin(_class_and_size(train), _class_and_size(given))]
    if not len(alike):
        return alike["digest"]
    with suppress(UserError):
        images = make_scenario(restore_config(RunFolder(run).read_config(), builds=["data"])).train
        if len(rows := np.flatnonzero(np.isin(images.keys(), alike["key"]))) >= len(alike):
            return np.asarray(_records(images.select(rows))["digest"])
    log.warning("The data of %s is not at hand, so most of its images are known only by name and size.", run)
    columns = ["label", "key", "size"]
    names = set(alike[columns].tolist())
    return np.asarray(given["digest"][[row in names for row in given[columns].tolist()]])


def _class_and_size(records: FileRecords) -> NDArray[np.int64]:
    return np.asarray(records["size"] << 17 | records["label"])  # there are at most 100,000 classes
