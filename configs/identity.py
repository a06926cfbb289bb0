"""Says which settings make two commands the same run."""

import os
from pathlib import Path
from typing import Any

from cpns.configs.datasets import DATASETS, dataset_root
from cpns.configs.machine_paths import LOCAL_WEIGHTS
from cpns.configs.schema import Config, learning_settings

# A `run.dir` that ends in this stands for the run with the command's settings, or else for a new number.
ANY_NUMBER = "_*"
# The settings that a command may leave to the run's start, and the values that do so.
AUTOMATIC = {"data.transparency": "auto", "data.bit_depth": None, "augment.mean": None, "augment.std": None}


def run_identity(tree: dict[str, Any]) -> dict[str, Any]:
    """Return, of a `Config` as a dict, what is learnt, from which images, and from which other run."""
    data, run = tree["data"], tree["run"]
    reads_files = getattr(DATASETS.get(data["dataset"]), "reads_files", True)
    return with_real_paths(learning_settings(tree)) | {
        "data.transparency": data.get("transparency"),
        "data.bit_depth": data.get("bit_depth"),
        "data.root": _real_path(dataset_root(data["dataset"], data["root"])) if reads_files else None,
        "run.source": _real_path(run.get("source")),
        "run.start_from": _real_path(run.get("start_from")),
        "run.start_after": run["start_after"] if run.get("start_from") else None,
    }


def with_real_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return flat settings with one spelling for the file of the class order, and for local weights."""
    order, backbone = settings["scenario.order"], settings["model.backbone"]
    if order not in ("native", "shuffled"):
        order = _real_path(order)
    if backbone.startswith(LOCAL_WEIGHTS):
        backbone = f"{LOCAL_WEIGHTS}{_real_path(backbone.removeprefix(LOCAL_WEIGHTS))}"
    return settings | {"scenario.order": order, "model.backbone": backbone}


def make_paths_absolute(config: Config) -> None:
    """Spell out the paths that a run reads, so that it can be resumed from any working folder."""

    def absolute(path: str | None) -> Any:
        return str(Path(os.path.expanduser(path)).absolute()) if path else None

    config.data.root, config.run.start_from = absolute(config.data.root), absolute(config.run.start_from)
    if config.scenario.order not in ("native", "shuffled"):
        config.scenario.order = absolute(config.scenario.order)
    if config.model.backbone.startswith(LOCAL_WEIGHTS):
        config.model.backbone = LOCAL_WEIGHTS + absolute(config.model.backbone.removeprefix(LOCAL_WEIGHTS))


def _real_path(path: str | os.PathLike[str] | None) -> str | None:
    return os.path.realpath(os.path.expanduser(path)) if path else None
