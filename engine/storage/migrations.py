"""Brings what an earlier release has stored up to today's format. `tests/fixtures/` has a run in each."""

from pathlib import Path
from typing import Any

from cpns.configs.errors import UserError
from cpns.configs.provenance import digest, read_provenance

CHECKPOINT_VERSION = 5
RESULTS_VERSION = FINGERPRINT_VERSION = UNREADABLE_VERSION = IMAGE_ARCHIVE_VERSION = 1
HASH_BYTES = 18  # of a photo's perceptual hash


def require_known_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(f"{path} has format version {version}, from a later release. Upgrade cpns.")


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Change a checkpoint of any earlier version, in place, into one of the newest."""
    version, history, progress = checkpoint["version"], checkpoint["history"], checkpoint["progress"]
    if version < 2:  # the time was not divided into parts
        for record in filter(None, [*history, progress]):
            record["time"] = {"not_recorded": record["seconds"]}
    if version < 3:  # every task had a confusion matrix, and the length of an epoch was not stored
        for record in history[:-1]:
            for scores in record["scores"].values():
                scores.pop("confusion", None)
        if progress:
            progress |= {"steps_per_epoch": None, "ranks": checkpoint["runtime"]["ranks"]}
    if version < 4:  # there were no closed-form methods
        checkpoint |= {"features": None, "edited": False}
    if version < 5 and checkpoint["features"]:  # those had an empty memory, and a buffer of another name
        checkpoint["memory"] = None
        if "head.sharpness" in checkpoint["model"]:
            checkpoint["model"]["head.inverse_temperature"] = checkpoint["model"].pop("head.sharpness")
    if checkpoint["features"] and "inherited" in checkpoint["features"]:  # as version 4 had them
        _migrate_features(checkpoint["features"])
    checkpoint.setdefault("provenance", read_provenance(checkpoint))  # version 5 added these two
    checkpoint.setdefault("learnt_digests", None)
    checkpoint["version"] = CHECKPOINT_VERSION


def _migrate_features(features: dict[str, Any]) -> None:
    """Add what version 4 did not store. Its first rows, `inherited` of them, were from `cpns add`'s run."""
    count, inherited = len(features["labels"]), features.pop("inherited")
    origin = (
        digest(*(features[name][:inherited].tolist() for name in ("labels", "digests"))) if inherited else ""
    )
    # Made from a tensor at hand, because reports import this module without PyTorch.
    features |= {"hashes": features["labels"].new_zeros(count, HASH_BYTES).byte(), "paths": [""] * count}
    features |= {"groups": None, "left_out": None, "cross_validated": False, "aliases": {}, "origin": origin}
