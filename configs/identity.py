"""Says which settings make two commands the same run."""

import os
from typing import Any

from cpns.configs.datasets import DATASETS, dataset_root
from cpns.configs.schema import learning_settings

# A `run.dir` that ends in this stands for the run with the command's settings, or else for a new number.
ANY_NUMBER = "_*"
# The settings that a command may leave to the run's start, and the values that do so.
AUTOMATIC = {"data.transparency": "auto", "data.bit_depth": None, "augment.mean": None, "augment.std": None}


def run_identity(tree: dict[str, Any]) -> dict[str, Any]:
    """Return, of a `Config` as a dict, what is learnt, from which images, and from which other run."""
    data, run = tree["data"], tree["run"]
    reads_files = getattr(DATASETS.get(data["dataset"]), "reads_files", True)
    return learning_settings(tree) | {
        "data.transparency": data.get("transparency"),
        "data.bit_depth": data.get("bit_depth"),
        "data.root": _real_path(dataset_root(data["dataset"], data["root"])) if reads_files else None,
        "run.source": _real_path(run.get("source")),
        "run.start_from": _real_path(run.get("start_from")),
        "run.start_after": run["start_after"] if run.get("start_from") else None,
    }


def _real_path(path: str | os.PathLike[str] | None) -> str | None:
    return os.path.realpath(os.path.expanduser(path)) if path else None
