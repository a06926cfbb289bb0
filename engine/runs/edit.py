"""`cpns edit`: writes a copy of a run with classes removed, renamed or merged, or with photos forgotten."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cpns.configs.errors import UserError, did_you_mean
from cpns.configs.stored import restore_config
from cpns.configs.targets import MODEL_SECTIONS
from cpns.engine.closed_form.aliases import after_edit
from cpns.engine.closed_form.comparison import changed_outputs, compare_by_class
from cpns.engine.closed_form.fitting import needs_cross_validation
from cpns.engine.closed_form.listing import EARLIER_FOLDER, file_digest, folder_of
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.inference.trained import rebuild_method
from cpns.engine.runs.refit import (
    detach_config,
    named,
    read_source,
    refitted,
    require_features,
    require_untrained_backbone,
    write_run,
)
from cpns.engine.storage.checkpoint import StoredFeatures
from cpns.engine.storage.image_archive import copy_images
from cpns.engine.storage.run_folder import RunFolder, new_run_folder
from cpns.pipelines.datasets.folders import find_images
from cpns.pipelines.index import name_list, nfc
from cpns.pipelines.reading import thread_map

log = logging.getLogger("cpns")


def edit(
    run: Path,
    out: Path,
    remove: Sequence[str],
    rename: Mapping[str, str],
    merge: Mapping[str, Sequence[str]],
    forget: Sequence[Path],
) -> dict[str, Any]:
    """Write the edited run into `out`, whole or not at all, and return its results."""
    if not (remove or rename or merge or forget):
        raise UserError("Say what to change, with --remove, --rename, --merge or --forget.")
    source, before = RunFolder(run), read_source(run, out)
    classes = list(map(nfc, before["classes"]))
    changes = _class_changes(classes, remove, rename, merge)
    targets = [changes.get(name, name) for name in classes]
    option = "--forget" if forget else "--merge" if merge else "--remove" if remove else None
    store = require_features(before, option) if option else FeatureStore(before["features"])
    if forget:
        store = store.selected(~_to_forget(store, forget, before["config"]["data"]["root"]))
        learnt = {targets[label] for label in store.counts(len(classes))[0].nonzero()[:, 0].tolist()}
        targets = [name if name in learnt else None for name in targets]
    names = list(dict.fromkeys(filter(None, targets)))
    if len(names) < 2:
        raise UserError("A model needs at least 2 classes, and fewer would be left.")
    label_of = {name: label for label, name in enumerate(names)}
    new_labels = [label_of[name] if name else -1 for name in targets]
    store.update(aliases=after_edit(store.state()["aliases"], changes))

    config = restore_config(before["config"], builds=MODEL_SECTIONS)
    method, after = rebuild_method(before, config), before
    if forget:
        require_untrained_backbone(method, "--forget")
    if option:
        store = store.relabelled(new_labels)
        tested, had_split = store.counts(len(names))[1].numpy(), not store.state()["cross_validated"]
        store.update(cross_validated=needs_cross_validation(tested, had_split))
        after, config.run.name = refitted(before, method, store), None
    elif before["features"]:
        after = before | {"features": store.state()}
    detach_config(config, after, names, out)
    after = named(after, names, config)
    with new_run_folder(out) as folder:
        results = write_run(folder, after, config, method.rule)
        for task in () if option else source.stored_tasks():
            folder.write_task(named(source.read_task(task), names, config))
        if source.image_archive.exists():
            copy_images(source.image_archive, folder.image_archive, before["classes"], names)
    results["outputs"] = changed_outputs(before["classes"], new_labels)
    if after["features"]:
        results["by_class"] = compare_by_class(before, after, new_labels)
    return results


def _class_changes(
    classes: list[str], remove: Sequence[str], rename: Mapping[str, str], merge: Mapping[str, Sequence[str]]
) -> dict[str, str | None]:
    """Return the new name of each class that changes, or None for one that is removed."""
    requests: dict[str, list[tuple[str, str | None]]] = {
        "removed": [(nfc(old), None) for old in remove],
        "renamed": [(nfc(old), nfc(new)) for old, new in rename.items()],
        "merged": [(nfc(old), nfc(new)) for new, olds in merge.items() for old in olds],
    }
    changes: dict[str, str | None] = {}
    verbs: dict[str, str] = {}
    for verb, pairs in requests.items():
        for old, new in pairs:
            if old not in classes:
                hint = did_you_mean(old, classes) or f" It has {name_list(list(map(repr, classes)))}."
                raise UserError(f"The run has no class {old!r}.{hint}")
            if new is not None and not new.strip():
                raise UserError("A class needs a name.")
            if verbs.setdefault(old, verb) != verb:
                raise UserError(f"{old!r} cannot be both {verbs[old]} and {verb}.")
            if changes.setdefault(old, new) != new:
                raise UserError(f"{old!r} cannot be merged into both {changes[old]!r} and {new!r}.")
    merged = {new for _, new in requests["merged"]}
    for name, count in Counter(changes.get(name, name) for name in classes).items():
        if name in merged and count == 1:
            raise UserError(f"A merge into {name!r} needs two classes or more. --rename renames one.")
        if name and name not in merged and count > 1:
            raise UserError(f"Two classes would be named {name!r}. --merge joins classes.")
    return changes


def _to_forget(store: FeatureStore, paths: Sequence[Path], root: str | None) -> Tensor:
    """Mark the stored photos that these files or folders hold, or held when they were learnt."""
    state = store.state()
    marked, files = torch.zeros_like(state["held_out"]), []
    for path in paths:
        found = list(find_images([path])) if path.is_file() or any(path.glob("*")) else []
        digests = [*thread_map(file_digest, found), *_digests_by_name(state, path, root)]
        if not (rows := torch.isin(state["digests"], torch.tensor(digests, dtype=torch.int64))).any():
            raise UserError(f"The run has no photo from {path}.{'' if found else _naming_hint(state)}")
        marked |= rows
        files += found
    log.info("Forgetting %s of the %s photos.", f"{int(marked.sum()):,}", f"{len(marked):,}")
    copies = (torch.isin(store.groups(), store.groups()[marked]) & ~marked).nonzero()[:, 0].tolist()
    if names := [state["paths"][row] for row in copies]:
        log.warning("Near copies of them are still learnt: %s.", name_list(names, 10))
    if files:
        log.info("No trace of them is kept, so `cpns sync` learns them again unless they leave its folder.")
    return marked


def _digests_by_name(state: StoredFeatures, path: Path, root: str | None) -> set[int]:
    """Return the digests of the photos that were at or under `path` when they were learnt."""
    photos = list(zip(map(nfc, state["paths"]), state["digests"].tolist(), strict=True))
    digests: set[int] = set()
    if root:
        place = nfc(Path(os.path.relpath(path, folder_of(root))).as_posix())
        in_root = [(name, digest) for name, digest in photos if not name.startswith(EARLIER_FOLDER)]
        digests |= {digest for name, digest in in_root if _is_within(name, place)}
    if (
        not path.exists()
    ):  # it may be a stored name, which `cpns review` prints for a file that it cannot find
        place = nfc(path.as_posix())
        if len({digest for name, digest in photos if name == place}) > 1:
            raise UserError(f"Several photos have had the name {path}. Give the file itself.")
        digests |= {digest for name, digest in photos if _is_within(name, place)}
    return digests


def _is_within(name: str, place: str) -> bool:
    return bool(name) and (place in (name, ".") or name.startswith(f"{place}/"))


def _naming_hint(state: StoredFeatures) -> str:
    if not all(state["paths"]):
        return " It stores no name of some photos, so give the file itself, or use `cpns sync`."
    if example := next((name for name in state["paths"] if name.startswith(EARLIER_FOLDER)), None):
        return f" A photo that came before the last `cpns add` has a name such as {example}."
    return ""
