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
class Quote:
    """A paper's result."""

    arguments: str  # of `cpns train +exp=`, which give its recipe
    credit: str
    figures: dict[str, float]  # by the field of results.json that each stands beside

    @property
    def preset(self) -> str:
        return self.arguments.split()[0]

    @property
    def is_ablation(self) -> bool:
        return any(not argument.startswith("split=") for argument in self.arguments.split()[1:])

    @property
    def settings(self) -> dict[str, Any]:
        return preset_settings(self.arguments)

    @property
    def pflop(self) -> float | None:
        """The arithmetic of our preset for it, if we have counted that."""
        return published_table()["pflop"].get(self.arguments)


@cache
def published_table() -> dict[str, Any]:
    return yaml.safe_load((FOLDER / "published.yaml").read_bytes())


def all_quotes() -> list[Quote]:
    return [
        Quote(arguments, source["credit"], dict(zip(source["fields"], figures, strict=True)))
        for source in published_table()["sources"]
        for arguments, figures in source["figures"].items()
    ]


def benchmark_of(settings: dict[str, Any]) -> list[Any]:
    """Return what two results must share to be compared by their arithmetic, which leaves out pretraining."""
    return [*_tasks_and_images(settings), settings["model.pretrained"]]


def _tasks_and_images(settings: dict[str, Any]) -> list[Any]:
    base, increment = settings["scenario.base"], settings["scenario.increment"]
    return [base or increment, increment, settings["data.dataset"], settings["data.validation"]]


def quotes_on(run: Run) -> list[Quote]:
    """Return the published results on the benchmark and split that a run has completed, but no ablation."""
    if not run.is_whole_benchmark:
        return []
    of_dataset = (
        quote for quote in all_quotes() if PUBLISHED[quote.preset][0] == run.settings["data.dataset"]
    )
    return [
        quote
        for quote in of_dataset
        if not quote.is_ablation and _tasks_and_images(quote.settings) == _tasks_and_images(run.settings)
    ]


def peers_of(run: Run) -> list[Quote]:
    """Return the published results that can be drawn beside the run by their arithmetic."""
    counted = (quote for quote in quotes_on(run) if quote.pflop)
    return [quote for quote in counted if benchmark_of(quote.settings) == benchmark_of(run.settings)]


def published_for(run: Run) -> Quote | None:
    """Return the figures for a run on the whole benchmark that has a paper's settings in all but the seed."""
    name = published_name(*(run.settings[key] for key in ("data.dataset", "method.name", "plugin.name")))
    for quote in all_quotes() if run.is_whole_benchmark else ():
        # An older run has no record of its preset, and no run has one of a paper's ablation.
        if quote.preset == name and (
            quote.arguments == run.results.get("preset") or equals_preset(run.settings, quote.arguments)
        ):
            return quote
    return None


def default_settings(run: Run) -> dict[str, Any]:
    """Return the settings of the published preset of the run's method and plug-in.

    They hold what the run's split brings, but not its sizes, so that a label still names those. A user's
    method has the schema's defaults, which are DER's, and a user's plug-in has its host's.
    """
    if run.is_user_data:
        return {}  # no paper's values are the usual ones there
    method, plugin = run.settings["method.name"], run.settings["plugin.name"]
    parts = ("der", "none") if method == "custom" else (method, "none" if plugin == "custom" else plugin)
    dataset, increment = run.settings["data.dataset"], run.settings["scenario.increment"]
    if (name := published_name(dataset, *parts)) not in PUBLISHED:
        name = published_name("cifar100", *parts)
        return preset_settings(name) if name in PUBLISHED else {}
    defaults = preset_settings(name)
    if (split := f"{run.settings['scenario.base'] or increment}-{increment}") not in DATASETS[dataset].splits:
        return defaults
    sizes = {key: defaults[key] for key in ("scenario.base", "scenario.increment")}
    return preset_settings(f"{name} split={split}") | sizes
