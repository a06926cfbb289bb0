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


def published_for(run: Run) -> Published | None:
    """Only for a run that has followed a paper's recipe in all but the seed, up to the last class."""
    table, dataset = published_table(), run.settings["data.dataset"]
    if not run.results["finished"] or len(run.results["classes"]) != table["classes"].get(dataset):
        return None
    for source in table["sources"]:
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
