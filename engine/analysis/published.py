"""The papers' recipes, as the presets compose them, and the figures published for them."""

from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from cpns.configs.presets import PUBLISHED
from cpns.engine.analysis.runs import Run
from cpns.engine.settings import load_config, recipe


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
            if preset_recipe(arguments) | {"seed": run.seed} == run.settings:
                return Published(source["credit"], dict(zip(source["fields"], figures, strict=True)))
    return None


def default_recipe(run: Run) -> dict[str, Any]:
    """What the run's method and plug-in have when nothing is overridden. Empty for a user's own method."""
    names = (_preset_name(dataset, run) for dataset in (run.settings["data.dataset"], "cifar100"))
    return next((preset_recipe(name) for name in names if name in PUBLISHED), {})


@cache
def preset_recipe(arguments: str) -> dict[str, Any]:
    return recipe(asdict(load_config(f"+exp={arguments}".split())))


@cache
def published_table() -> dict[str, Any]:
    return yaml.safe_load((files("cpns.engine.analysis") / "published.yaml").read_bytes())


def _preset_name(dataset: str, run: Run) -> str:
    return f"{dataset}_{run.settings['method.name']}_{run.settings['plugin.name']}".removesuffix("_none")
