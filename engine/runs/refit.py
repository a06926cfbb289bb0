"""What `cpns edit` and `cpns sync` share: solving a head again from changed features, and writing the run."""

import os
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from cpns.configs.compose import require_outside
from cpns.configs.errors import UserError
from cpns.configs.schema import Config, ScenarioSettings
from cpns.engine.closed_form.fitting import fit_head, near_copy_groups, score_head, weigh_evidence
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.methods.base import Method
from cpns.engine.storage.checkpoint import Checkpoint, TaskRecord
from cpns.engine.storage.names import require_not_run_file
from cpns.engine.storage.results import results_from
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.pipelines.scenario import Task


def read_source(run: Path, out: Path) -> Checkpoint:
    """Return the finished run's checkpoint, after checking that a new run can be written to `out`."""
    require_outside(out, run, "--out")
    require_not_run_file(out)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} exists already. Choose another --out.")
    checkpoint = finished_checkpoint(run)
    RunFolder(run).require_finished()
    return checkpoint


def require_features(checkpoint: Checkpoint, command: str) -> FeatureStore:
    """Return the run's features, or refuse a run that has trained its images into a network."""
    if not checkpoint["features"]:
        raise UserError(
            f"{command} needs a run on a frozen backbone, such as one of +exp=photos. "
            f"method={checkpoint['config']['method']['name']} has trained its images into its network, "
            "so none can be removed. Train anew on the folder as it should be."
        )
    return FeatureStore(checkpoint["features"])


def require_untrained_backbone(method: Method, command: str) -> None:
    """Refuse a method that adapts its backbone to the first task, whose photos then cannot be forgotten."""
    if not method.can_cross_validate():
        raise UserError(
            f"{command} needs a frozen backbone, and {type(method).__name__} has trained it on "
            "the first task's photos. Train anew on the folder as it should be."
        )


def refitted(
    before: Checkpoint, method: Method, store: FeatureStore, device: torch.device | str = "cpu"
) -> Checkpoint:
    """Solve the head for `store`. Its classes form one task, since older scores were of other photos."""
    started, classes = time.perf_counter(), int(store.state()["labels"].max()) + 1
    store.update(groups=near_copy_groups(store), origin="")
    chosen = fit_head(method, store, device)
    scores = score_head(method, store, [Task(0, 0, classes)], device)
    seconds = time.perf_counter() - started
    record = TaskRecord(
        classes=classes,
        scores={"head": scores},
        evidence=weigh_evidence(store, scores["top1"]),
        parameters=method.classifier().size(),
        stored_images=0,
        chosen=chosen,
        seconds=seconds,
        time={"solving": seconds},
        steps=0,
    )
    gone = {*FeatureStore(before["features"]).state()["paths"]} - {*store.state()["paths"], ""}
    warnings = _not_naming(before["provenance"]["warnings"], gone)
    return before | {
        "model": {name: tensor.cpu() for name, tensor in method.state_dict().items()},
        "features": store.state(),
        "history": [record],
        "image_counts": store.counts(classes)[0].tolist(),
        "provenance": before["provenance"] | {"warnings": warnings},
    }


def _not_naming(warnings: list[str], paths: Iterable[str]) -> list[str]:
    names = set(map(os.path.basename, paths))
    return [warning for warning in warnings if not any(name in warning for name in names)]


def detach_config(config: Config, checkpoint: Checkpoint, names: list[str], out: Path) -> None:
    """Make `config` that of a run in `out`, which no report takes for a run of the settings it came from."""
    config.run.dir, config.run.source, config.run.start_from = str(out), None, None
    sizes = [record["classes"] for record in checkpoint["history"]]
    config.scenario = ScenarioSettings(increment=sizes, classes=names)


def named(checkpoint: Checkpoint, names: list[str], config: Config) -> Checkpoint:
    """Return the checkpoint as one of an edited run with these classes and settings."""
    return checkpoint | {
        "classes": names[: sum(record["classes"] for record in checkpoint["history"])],
        "config": asdict(config),
        "inherited_tasks": len(checkpoint["history"]),
        "edited": True,
    }


def write_run(folder: RunFolder, checkpoint: Checkpoint, config: Config, rule: str) -> dict[str, Any]:
    """Write a finished run, and return what its `results.json` holds."""
    results = results_from(checkpoint, rule, finished=True)
    provenance = checkpoint["provenance"] | {"images_digest": results["images_digest"]}
    folder.write_config(config)
    folder.write_checkpoint(checkpoint | {"provenance": provenance})
    folder.write_results(results)
    return results
