"""Builds `results.json`. It follows from a checkpoint alone, so dying between the two loses nothing."""

from collections import Counter
from typing import Any

from cpns.configs.machine_paths import without_paths
from cpns.configs.methods import ENTRIES
from cpns.configs.provenance import Provenance, digest
from cpns.configs.published import matching_preset
from cpns.configs.schema import learning_settings
from cpns.engine.evaluation.metrics import summarise
from cpns.engine.runtime.clock import PARTS
from cpns.engine.storage.checkpoint import Checkpoint, TaskRecord
from cpns.engine.storage.migrations import RESULTS_VERSION


def results_from(checkpoint: Checkpoint, rule: str, finished: bool) -> dict[str, Any]:
    config = without_paths(checkpoint["config"])
    history, settings = checkpoint["history"], learning_settings(config)
    rules = {name: summarise([record["scores"][name] for record in history]) for name in history[0]["scores"]}
    task_sizes = [record["classes"] for record in history]
    entries = {settings[f"{group}.name"]: ENTRIES[group].get(settings[f"{group}.name"]) for group in ENTRIES}
    data, run, last = config["data"], config["run"], history[-1]
    sizes: dict[str, float | None] = dict.fromkeys(("parameters", "model_mb", "exemplar_mb"))
    if "parameters" in last:
        # As papers count them: weights in fp32, and images as bytes at the size of a view.
        image_mb = 3 * data["image_size"] ** 2 / 1e6
        sizes["parameters"], sizes["model_mb"] = last["parameters"], 4 * last["parameters"] / 1e6
        sizes["exemplar_mb"] = last["stored_images"] * image_mb
    time = Counter(dict.fromkeys(PARTS, 0.0))
    for record in history:
        time.update(record["time"])
    return {
        "version": RESULTS_VERSION,
        "finished": finished,
        "name": run.get("name"),
        "dataset": data.get("name") or data["dataset"],
        "method": settings["method.name"],
        "plugin": settings["plugin.name"],
        "objective": settings.get("plugin.objective"),
        "reconstructed": [name for name, entry in entries.items() if entry and entry.reconstructed],
        "evaluated_on": evaluated_on(checkpoint),
        "evidence": _evidence(checkpoint),
        "partial_benchmark": checkpoint.get("partial_benchmark", False),
        "classes": checkpoint["classes"][: sum(task_sizes)],
        "task_sizes": task_sizes,
        "inherited_tasks": checkpoint["inherited_tasks"],
        "started_from": run.get("start_from"),
        **sizes,
        "chosen": last.get("chosen", {}),
        "rule": rule,
        **rules[rule],
        **rules,
        "seconds": sum(record["seconds"] for record in history),
        "time": dict(time),
        "pflop": _pflop(history),
        "task_seconds": [record["seconds"] for record in history],
        "runtime": checkpoint["runtime"],
        "recipe": settings,
        "preset": matching_preset(settings) if finished else None,
        **_provenance(checkpoint),
    }


def evaluated_on(checkpoint: Checkpoint) -> str:
    """Return what the last task's scores were measured on."""
    if (evidence := checkpoint["history"][-1].get("evidence")) and evidence["cross_validated"]:
        return "cross-validation"
    return checkpoint.get(
        "evaluated_on", "validation" if checkpoint["config"]["data"]["validation"] else "test"
    )


def _evidence(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if not (evidence := checkpoint["history"][-1].get("evidence")):
        return None
    return {**evidence, "too_few": [checkpoint["classes"][label] for label in evidence["too_few"]]}


def _provenance(checkpoint: Checkpoint) -> Provenance:
    """Return the run's record. Once features are edited, they alone say which images the run is of."""
    provenance, features = checkpoint["provenance"], checkpoint["features"]
    if not (checkpoint["edited"] and features):
        return provenance
    names = [checkpoint["classes"][label] for label in features["labels"].tolist()]
    rows = zip(names, features["digests"].tolist(), features["held_out"].tolist(), strict=True)
    return provenance | {"images_digest": digest(sorted(rows))}


def _pflop(history: list[TaskRecord]) -> float | None:
    """Return the run's PFLOP, or None unless every task was counted."""
    if not all("flops" in record for record in history):
        return None
    return sum(sum(record["flops"].values()) for record in history) / 1e15
