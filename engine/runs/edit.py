"""`cpns edit`: writes a copy of a run with classes removed or renamed."""

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cpns.configs.compose import require_outside
from cpns.configs.errors import UserError, did_you_mean
from cpns.configs.schema import Config, ScenarioSettings
from cpns.configs.stored import restore_config
from cpns.engine.closed_form.comparison import compare_by_class
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.metrics import score
from cpns.engine.inference.trained import rebuild_method
from cpns.engine.methods.base import Method
from cpns.engine.storage.checkpoint import Checkpoint, TaskRecord
from cpns.engine.storage.image_archive import copy_images
from cpns.engine.storage.names import require_not_run_file
from cpns.engine.storage.results import results_from
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.pipelines.index import name_list, nfc
from cpns.pipelines.scenario import Task


def edit(run: Path, out: Path, remove: Sequence[str], rename: Mapping[str, str]) -> dict[str, Any]:
    """Write the edited run into `out`, whole or not at all, and return its results."""
    if not (remove or rename):
        raise UserError("Say what to change, with --remove CLASS or --rename OLD=NEW.")
    require_outside(out, run, "--out")
    require_not_run_file(out)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists already. Choose another --out.")
    source, before = RunFolder(run), finished_checkpoint(run)
    source.require_finished()
    staying, names = _new_classes(before["classes"], remove, rename)
    config = restore_config(before["config"])
    method, after = rebuild_method(before, config), before
    if remove:
        after, config.run.name = _without_classes(before, method, staying), None
    config.run.dir, config.run.source, config.run.start_from = str(out), None, None
    sizes = [record["classes"] for record in after["history"]]
    # So that no report takes it for a run of the settings that it came from.
    config.scenario = ScenarioSettings(increment=sizes, classes=names)
    after = _named(after, names, config)
    results = results_from(after, method.rule, finished=True)

    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.resolve().parent, prefix=f".{out.name}.") as scratch:
        folder = RunFolder(Path(scratch) / "run")
        with folder.claim():
            folder.write_config(config)
            folder.write_checkpoint(after)
            folder.write_results(results)
            for task in () if remove else source.stored_tasks():
                folder.write_task(_named(source.read_task(task), names, config))
            if source.image_archive.exists():
                copy_images(source.image_archive, folder.image_archive, before["classes"], names)
        os.replace(folder.path, out.resolve())
    if after["features"]:
        results["by_class"] = compare_by_class(before, after, staying)
    return results


def _new_classes(
    classes: list[str], remove: Sequence[str], rename: Mapping[str, str]
) -> tuple[list[int], list[str]]:
    """Return the labels that stay, and their names from now on."""
    known = list(map(nfc, classes))
    gone, renamed = set(map(nfc, remove)), {nfc(old): nfc(new) for old, new in rename.items()}
    if unknown := {*gone, *renamed} - {*known}:
        name = min(unknown)
        hint = did_you_mean(name, known) or f" It has {name_list(list(map(repr, known)))}."
        raise UserError(f"The run has no class {name!r}.{hint}")
    if both := gone & renamed.keys():
        raise UserError(f"{min(both)!r} cannot be both removed and renamed.")
    staying = [label for label, name in enumerate(known) if name not in gone]
    names = [renamed.get(known[label], classes[label]) for label in staying]
    if len(staying) < 2:
        raise UserError("A model needs at least 2 classes, and fewer would be left.")
    for name, count in Counter(map(nfc, names)).items():
        if count > 1 or not name:
            raise UserError(f"Two classes would be named {name!r}." if name else "A class needs a name.")
    return staying, names


def _without_classes(checkpoint: Checkpoint, method: Method, staying: list[int]) -> Checkpoint:
    """Solve the head for the classes that stay. They form one task, since older scores knew the others."""
    if not checkpoint["features"]:
        raise UserError(
            f"method={checkpoint['config']['method']['name']} has trained each class into its network, "
            "so none can be removed. Train anew without it. A run of +exp=photos can remove classes."
        )
    started, store = time.perf_counter(), FeatureStore(checkpoint["features"]).of_classes(staying)
    learnt, held_out = store.split(held_out=False), store.split(held_out=True)
    if not len(held_out.labels):
        raise UserError(
            "The classes that would be left have no held-out image. Add more photos of them first."
        )
    with torch.no_grad():
        chosen = method.fit(learnt, held_out)
    logits, labels = store.held_out_logits(method)
    seconds = time.perf_counter() - started
    record = TaskRecord(
        classes=len(staying),
        scores={"head": score(logits, labels, [Task(0, 0, len(staying))])},
        parameters=method.classifier().size(),
        stored_images=0,
        chosen=chosen,
        seconds=seconds,
        time={"solving": seconds},
        steps=0,
    )
    return checkpoint | {
        "model": dict(method.state_dict()),
        "features": store.state(),
        "history": [record],
        "image_counts": torch.bincount(learnt.labels).tolist(),
    }


def _named(checkpoint: Checkpoint, names: list[str], config: Config) -> Checkpoint:
    return checkpoint | {
        "classes": names[: sum(record["classes"] for record in checkpoint["history"])],
        "config": asdict(config),
        "inherited_tasks": len(checkpoint["history"]),
        "edited": True,
    }
