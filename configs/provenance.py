"""The record of what a run is of: its images, the user's own code, the package's version and its warnings.

Resuming, `eval` and `report` ask `differences` whether two such records describe the same thing.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypedDict


class Provenance(TypedDict):
    """Stored in every checkpoint, and at the top level of `results.json`. None stands for not recorded."""

    cpns_version: str | None  # of the package that computed the newest steps
    images_digest: str | None  # of the images' content, classes and split, and not of their paths
    code_digest: str | None  # of `code`; "" for a run that has no code of the user's
    code: dict[str, str]  # the digest of each of the user's own modules, by name
    warnings: list[str]  # all that were logged while it, or a run that it began from, was trained


def read_provenance(stored: Mapping[str, Any]) -> Provenance:
    """Return the record in a `results.json` of any version."""
    return Provenance(
        cpns_version=stored.get("cpns_version") or stored.get("runtime", {}).get("versions", {}).get("cpns"),
        images_digest=stored.get("images_digest"),
        code_digest=stored.get("code_digest"),
        code=stored.get("code", {}),
        warnings=stored.get("warnings", []),
    )


def differences(first: Provenance, second: Provenance) -> list[str]:
    """Return which of "images" and "code" differ. What a run did not record is not known to differ."""
    images = first["images_digest"], second["images_digest"]
    found = ["images"] if None not in images and images[0] != images[1] else []
    return [*found, "code"] if changed_modules(first["code"], second["code"]) else found


def changed_modules(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the modules whose source differs. One that came or went has changed the one that imports it."""
    return sorted(name for name in then.keys() & now.keys() if then[name] != now[name])


def digest(*parts: Any) -> str:
    """Return a short digest of JSON values."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()
