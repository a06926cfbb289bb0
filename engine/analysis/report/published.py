"""Finds the published figures that belong beside a run."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from cpns.configs.datasets import DATASETS
from cpns.configs.presets import PUBLISHED, published_name
from cpns.configs.published import equals_preset, preset_settings
from cpns.engine.analysis.report.runs import Run

FOLDER = files("cpns.engine.analysis.report")


@dataclass(frozen=True)
class Published:
    credit: str
    figures: dict[str, float]  # by the field of results.json that each stands beside


@dataclass(frozen=True)
class Peer:
    """A published result, with the arithmetic of our preset for it."""

    settings: dict[str, Any]
    figures: dict[str, float]
    pflop: float


def benchmark_of(settings: dict[str, Any]) -> list[Any]:
    """Return what two results must share to be compared by their arithmetic, which leaves out pretraining."""
    base, increment = settings["scenario.base"], settings["scenario.increment"]
    keys = ("data.dataset", "data.validation", "model.pretrained")
    return [base or increment, increment, *(settings[key] for key in keys)]


def peers_of(run: Run) -> list[Peer]:
    """Return the published results on the benchmark that the run has completed."""
    table = published_table()
    peers = [
        Peer(preset_settings(name), dict(zip(source["fields"], figures, strict=True)), table["pflop"][name])
        for source in table["sources"]
        for name, figures in source["figures"].items()
        if name in table["pflop"] and _has_every_class(run)
    ]
    return [peer for peer in peers if benchmark_of(peer.settings) == benchmark_of(run.settings)]


def _has_every_class(run: Run) -> bool:
    official = getattr(DATASETS.get(run.settings["data.dataset"]), "official", None)
    return bool(official and run.results["finished"] and len(run.results["classes"]) == official.classes)


def published_for(run: Run) -> Published | None:
    """Return the figures for a run that has a paper's settings in all but the seed, and every class."""
    if not _has_every_class(run):
        return None
    name = _preset_name(run.settings["data.dataset"], run)
    for source in published_table()["sources"]:
        for arguments, figures in source["figures"].items():
            if arguments.split()[0] != name:
                continue
            # An older run has no record of its preset, and no run has one of a paper's ablation.
            if arguments == run.results.get("preset") or equals_preset(run.settings, arguments):
                return Published(source["credit"], dict(zip(source["fields"], figures, strict=True)))
    return None


def default_settings(run: Run) -> dict[str, Any]:
    """Return the settings of the published preset of the run's method and plug-in, or none for a user's."""
    names = (_preset_name(dataset, run) for dataset in (run.settings["data.dataset"], "cifar100"))
    return next((preset_settings(name) for name in names if name in PUBLISHED), {})


@cache
def published_table() -> dict[str, Any]:
    return yaml.safe_load((FOLDER / "published.yaml").read_bytes())


def _preset_name(dataset: str, run: Run) -> str:
    return published_name(dataset, run.settings["method.name"], run.settings["plugin.name"])
