"""Finds run folders and reads what they say of themselves, without PyTorch."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any

import yaml

from cpns.configs.errors import UserError
from cpns.configs.fields import flatten
from cpns.configs.schema import effective_settings
from cpns.engine.analysis.names import short_names
from cpns.engine.storage.migrations import RESULTS_VERSION, require_known_version

_NEEDED = {"finished", "classes", "rule", "accuracy", "last", "avg", "matrix", "seconds", "runtime", "recipe"}


@dataclass(frozen=True)
class Run:
    path: Path
    name: str
    settings: dict[str, Any]  # the recipe, by dotted name
    results: dict[str, Any]  # empty until the first task has ended

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def dataset(self) -> str:
        return self.results.get("dataset") or self.settings["data.dataset"]

    @property
    def added_after(self) -> int:
        """The number of tasks that `cpns add` began from. Those of `run.start_from` do not count."""
        return 0 if self.results.get("started_from") else self.results.get("inherited_tasks", 0)

    @property
    def classes_seen(self) -> list[int]:
        """The number of classes seen after each finished task."""
        sizes = self.results.get("task_sizes")
        if sizes is None:  # older runs do not store them
            base, increment = self.settings["scenario.base"], self.settings["scenario.increment"]
            tasks = len(self.results["accuracy"])
            later = increment if isinstance(increment, list) else repeat(increment, tasks)
            sizes = [*([base] if base else []), *later][:tasks]
        return [min(seen, len(self.results["classes"])) for seen in accumulate(sizes)]

    @property
    def length(self) -> str:
        return "1 task" if len(self.classes_seen) == 1 else f"{len(self.classes_seen)} tasks"

    @property
    def task_classes(self) -> list[list[str]]:
        ends = self.classes_seen
        return [self.results["classes"][start:end] for start, end in zip([0, *ends], ends, strict=False)]

    @property
    def rules(self) -> dict[str, dict[str, Any]]:
        """The scores by each prediction rule."""
        fields = self.results.items()
        return {name: field for name, field in fields if isinstance(field, dict) and "matrix" in field}

    @property
    def hardware(self) -> str:
        runtime = self.results["runtime"]
        device = f"CPU, threads={runtime['threads']}" if runtime["device"] == "cpu" else runtime["device"]
        return device if runtime["ranks"] == 1 else f"{device}, {runtime['ranks']} ranks"


def read_runs(arguments: Sequence[Path]) -> list[Run]:
    """Read the runs in these folders and below them. A run that is named twice counts once."""
    folders: dict[Path, Path] = {}
    for argument in arguments:
        if not argument.is_dir():
            raise UserError(f"{argument} is not a folder. Name a run's folder, or a folder of runs.")
        found = list(_find(argument))
        if not found:
            raise UserError(f"{argument} holds no run: no results.json or config.yaml of `cpns train`.")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    paths = list(folders.values())
    return [_read(path, name) for path, name in zip(paths, short_names(paths), strict=True)]


def _find(root: Path) -> Iterator[Path]:
    visited = set()  # links can form a loop
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        subfolders[:] = [] if real in visited else sorted(name for name in subfolders if name[0] != ".")
        visited.add(real)
        if "results.json" in files or ("config.yaml" in files and "checkpoints" in subfolders):
            subfolders.clear()
            yield Path(folder)


def _read(folder: Path, name: str) -> Run:
    file = folder / "results.json"
    if not file.exists():
        return Run(folder, name, flatten(_parse(folder / "config.yaml", {"seed", "method", "plugin"})), {})
    results = _parse(file, _NEEDED)
    return Run(folder, name, effective_settings(results["recipe"]), results)


def _parse(file: Path, needed: set[str]) -> dict[str, Any]:
    remedy = "Restore the file, or leave this folder out."
    try:
        content = (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{file} is damaged: {str(error).splitlines()[0]}. {remedy}") from error
    fields = content if isinstance(content, dict) else {}
    if isinstance(version := fields.get("version"), int):
        require_known_version(file, version, RESULTS_VERSION)
    if missing := sorted(needed - fields.keys()):
        raise UserError(f"{file} is not from `cpns train`: it has no `{missing[0]}`. {remedy}")
    return fields
