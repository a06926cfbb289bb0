"""Finds run folders and reads what they say of themselves, without PyTorch."""

import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from cpns.configs.datasets import DATASETS, Size
from cpns.configs.errors import UserError
from cpns.configs.fields import flatten
from cpns.configs.provenance import Provenance, digest, read_provenance
from cpns.configs.schema import effective_settings
from cpns.engine.analysis.names import short_names
from cpns.engine.storage.migrations import RESULTS_VERSION, require_known_version
from cpns.engine.storage.names import CONFIG, FINGERPRINT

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
    def is_user_data(self) -> bool:
        return self.settings["data.dataset"] in ("folder", "custom")

    @property
    def has_own_code(self) -> bool:
        targets = (value for key, value in self.settings.items() if key.endswith("._target_") and value)
        return any(not target.startswith("cpns.") for target in targets)

    @cached_property
    def provenance(self) -> Provenance:
        return read_provenance(self.results)

    @cached_property
    def _files(self) -> dict[str, Any]:
        """The fingerprint's records of the learnt classes' images, by split. Empty if it cannot be read."""
        try:
            with np.load(self.path / FINGERPRINT, allow_pickle=False) as arrays:
                records = {split: arrays[split] for split in ("train", "test")}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return {}
        return {split: rows[rows["label"] < len(self.results["classes"])] for split, rows in records.items()}

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the images, for comparing with a run of an earlier release, which recorded none."""
        parts = []
        for split, rows in self._files.items():
            # Of many files only a sample has digests.
            content = rows["digest"] if rows["digest"].all() else rows["size"]
            names = np.array(self.results["classes"], dtype=object)[rows["label"]]
            parts.append((split, sorted(zip(names, content.tolist(), strict=True))))
        return digest(parts) if parts else None

    @cached_property
    def data_root(self) -> str | None:
        """Where the images lay: the last resort in telling whether an old run had the same ones."""
        if not (file := self.path / CONFIG).exists():
            return self.dataset
        return _parse(file, {"data"})["data"].get("root")

    @property
    def _official(self) -> Size | None:
        return getattr(DATASETS.get(self.settings["data.dataset"]), "official", None)

    @property
    def has_every_class(self) -> bool:
        """Whether the run has learnt all classes of a benchmark."""
        return self._official is not None and len(self.results["classes"]) == self._official.classes

    @property
    def is_partial(self) -> bool:
        """Whether a benchmark had other numbers of images than the official ones."""
        if self.results.get("partial_benchmark"):
            return True
        # Earlier releases did not record that, but their fingerprints show it.
        if not self.has_every_class or self.settings["data.validation"]:
            return False
        return any(
            getattr(self._official, split) not in (None, len(rows)) for split, rows in self._files.items()
        )

    @property
    def is_whole_benchmark(self) -> bool:
        """Whether the scores are those of all of a benchmark's official test images, as papers' are."""
        on_test = self.results["finished"] and self.results.get("evaluated_on", "test") == "test"
        return on_test and self.has_every_class and not self.is_partial and not self.added_after

    @property
    def is_cross_validated(self) -> bool:
        return self.results.get("evaluated_on") == "cross-validation"

    @property
    def scored_on(self) -> str:
        """What the scores are of, such as "test images"."""
        return (
            "cross-validation"
            if self.is_cross_validated
            else f"{self.results.get('evaluated_on', 'test')} images"
        )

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
