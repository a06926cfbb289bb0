"""The papers' settings, and the figures published for them.

Composing a preset imports its method, and so PyTorch. A report therefore reads the presets from a record,
`presets.json`, which a test keeps true. Each entry there holds what differs from `cifar100_der`.
"""

import json
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from cpns.configs.schema import AS_RELEASED
from cpns.engine.analysis.report.runs import Run

FOLDER = files("cpns.engine.analysis.report")


@dataclass(frozen=True)
class Published:
    credit: str
    figures: dict[str, float]  # by the field of results.json that each stands beside


@dataclass(frozen=True)
class Peer:
    """A published result, with the arithmetic of our preset of its recipe."""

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
    classes = published_table()["classes"].get(run.settings["data.dataset"])
    return run.results["finished"] and len(run.results["classes"]) == classes


def published_for(run: Run) -> Published | None:
    """Only for a run that has followed a paper's recipe in all but the seed, up to the last class."""
    if not _has_every_class(run):
        return None
    dataset = run.settings["data.dataset"]
    for source in published_table()["sources"]:
        for arguments, figures in source["figures"].items():
            if arguments.split()[0] != _preset_name(dataset, run):
                continue
            preset = preset_settings(arguments)
            unsaid = {key: values[0] for key, values in AS_RELEASED.items() if key in preset}
            if preset | {"seed": run.seed} == preset | unsaid | run.settings:
                return Published(source["credit"], dict(zip(source["fields"], figures, strict=True)))
    return None


def default_settings(run: Run) -> dict[str, Any]:
    """What the run's method and plug-in have when nothing is overridden. Empty for a user's own method."""
    names = (_preset_name(dataset, run) for dataset in (run.settings["data.dataset"], "cifar100"))
    return next((preset_settings(name) for name in names if name in _presets()), {})


def preset_settings(arguments: str) -> dict[str, Any]:
    return _presets()["cifar100_der"] | _presets()[arguments]


@cache
def _presets() -> dict[str, dict[str, Any]]:
    return json.loads((FOLDER / "presets.json").read_bytes())


@cache
def published_table() -> dict[str, Any]:
    return yaml.safe_load((FOLDER / "published.yaml").read_bytes())


def _preset_name(dataset: str, run: Run) -> str:
    return f"{dataset}_{run.settings['method.name']}_{run.settings['plugin.name']}".removesuffix("_none")
