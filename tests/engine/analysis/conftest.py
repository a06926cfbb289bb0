import json
from dataclasses import asdict
from functools import cache

import pytest
import yaml

from cpns.configs.compose import load_config
from cpns.configs.schema import learning_settings


@cache
def _config(arguments):
    return asdict(load_config(f"+exp={arguments}".split()))


def _write_run(folder, preset="cifar100_der", *, settings=None, accuracy=(80, 60), sizes=None, **fields):
    """A run with made-up scores. `settings` changes the preset's recipe, and `fields` results.json."""
    config, tasks = _config(preset), len(accuracy)
    sizes = sizes or [10] * tasks
    scores = {
        "accuracy": list(accuracy),
        "last": float(accuracy[-1]),
        "avg": sum(accuracy) / tasks,
        "matrix": [[value] * (task + 1) for task, value in enumerate(accuracy)],
        "forgetting": 5.0,
        "base_forgetting": float(accuracy[0] - accuracy[-1]),
        "confusion": [[100 / tasks] * tasks] * tasks,
    }
    results = {
        "version": 1,
        "finished": True,
        "evaluated_on": "test",
        "classes": [f"c{label}" for label in range(sum(sizes))],
        "task_sizes": sizes,
        "reconstructed": [],
        "rule": "head",
        **scores,
        "head": scores,
        "nme": scores,
        "seconds": 120.0,
        "runtime": {"device": "cpu", "ranks": 1, "threads": 1},
        "recipe": learning_settings(config) | (settings or {}),
    } | fields
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    kept = {name: value for name, value in results.items() if value is not None}
    (folder / "results.json").write_text(json.dumps(kept))
    return folder


@pytest.fixture(scope="session")
def write_run():
    return _write_run
