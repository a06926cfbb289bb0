"""`results.json`. It follows from a checkpoint alone, so dying between the two files loses nothing."""

from collections import Counter
from typing import Any

from cpns.configs.components import RECONSTRUCTED
from cpns.engine.checkpoint import Checkpoint
from cpns.engine.clock import PARTS
from cpns.engine.evaluation import summarise
from cpns.engine.settings import recipe

RESULTS_VERSION = 1


def results_from(checkpoint: Checkpoint, rule: str, finished: bool) -> dict[str, Any]:
    history, settings = checkpoint["history"], recipe(checkpoint["config"])
    rules = {name: summarise([record["scores"][name] for record in history]) for name in history[0]["scores"]}
    task_sizes, parts = (
        [record["classes"] for record in history],
        (settings["method.name"], settings["plugin.name"]),
    )
    time = Counter(dict.fromkeys(PARTS, 0.0))
    for record in history:
        time.update(record["time"])
    return {
        "version": RESULTS_VERSION,
        "finished": finished,
        "method": settings["method.name"],
        "plugin": settings["plugin.name"],
        "objective": settings.get("plugin.objective"),
        "reconstructed": [name for name in parts if name in RECONSTRUCTED],
        "evaluated_on": "validation" if settings["data.validation"] else "test",
        "classes": checkpoint["classes"][: sum(task_sizes)],
        "task_sizes": task_sizes,
        "inherited_tasks": checkpoint["inherited_tasks"],
        "rule": rule,
        **rules[rule],
        **rules,
        "seconds": sum(record["seconds"] for record in history),
        "time": dict(time),
        "task_seconds": [record["seconds"] for record in history],
        "runtime": checkpoint["runtime"],
        "recipe": settings,
    }
