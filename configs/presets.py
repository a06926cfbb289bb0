"""Registers with Hydra the options that have no file of their own. Its defaults lists then compose them."""

import re
from functools import cache
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from cpns.configs.datasets import BENCHMARKS, DATASETS
from cpns.configs.methods import ENTRIES, METHODS, PLUGINS, check_pair, default_settings
from cpns.configs.schema import Config

FOLDER = files("cpns.configs")
_PROTOCOLS = yaml.safe_load((FOLDER / "protocols.yaml").read_bytes())


def published_name(dataset: str, method: str, plugin: str) -> str:
    return f"{dataset}_{method}_{plugin}".removesuffix("_none")


_CELLS = {published_name(*cell): cell for cell in product(BENCHMARKS, METHODS, ["none", *PLUGINS])}
PUBLISHED = {
    name: (dataset, method, plugin)
    for name, (dataset, method, plugin) in _CELLS.items()
    if plugin in ("none", *METHODS[method].plugins) and METHODS[method].weights in DATASETS[dataset].weights
}


def why_unpublished(name: str) -> str | None:
    """Say why a name of the form <dataset>_<method>[_<plugin>] is no preset, and what to write instead."""
    if name in PUBLISHED or name not in _CELLS:
        return None
    dataset, method, plugin = _CELLS[name]
    check_pair(method, plugin)
    if METHODS[method].weights == "random":
        return (
            f"Papers use {dataset} with a pretrained backbone, which method={method} has no recipe for. "
            f"To train from scratch, write +exp=imagenet100_{method} dataset={dataset}."
        )
    return (
        f"The backbone of method={method} was trained on the classes of {dataset}. With one that was not, "
        f"write +exp=cub200_{method} dataset={dataset} model.backbone=timm/NAME."
    )


def options(group: str) -> list[str]:
    """Return the names of a config group's YAML files."""
    return sorted(entry.name.removesuffix(".yaml") for entry in (FOLDER / group).iterdir())


def choices(group: str, config_dir: Path | None = None) -> list[str]:
    """Return the options of a config group that need no further setting, with the user's in `config_dir`."""
    own = sorted(path.stem for path in config_dir.glob(f"{group}/*.yaml")) if config_dir else []
    datasets = [name for name, entry in DATASETS.items() if entry.reader]
    registered = {
        "exp": [*PUBLISHED],
        "dataset": datasets,
        "method": [*METHODS],
        "plugin": ["none", *PLUGINS],
    }
    return [*(options(group) if (FOLDER / group).is_dir() else []), *registered.get(group, []), *own]


def register(text: str) -> None:
    """Register the schema, the groups, and the published presets and protocols whose names occur in `text`.

    Hydra copies all that is registered each time that it composes, so the others are left out.
    """
    _register_groups()
    words = set(re.findall(r"\w+", text))
    for name in words & PUBLISHED.keys():
        picks = dict(zip(("dataset", "method", "plugin"), PUBLISHED[name], strict=True))
        picks |= {"split": "published", "protocol": "published"}
        _store("exp", name, {"defaults": [{f"override /{group}": picks[group]} for group in picks]})
        _register_protocol("published")
    for name in words & _PROTOCOLS.keys():
        _register_protocol(name)


@cache
def _register_groups() -> None:
    ConfigStore.instance().store("schema", Config)
    for name, dataset in DATASETS.items():
        node = {
            "data": {"dataset": name, "image_size": dataset.image_size},
            "augment": dataset.augment,
            "model": {"stem": dataset.stem},
            "memory": {"total": dataset.exemplars},
        }
        _store("dataset", name, node)
    for group, entries in ENTRIES.items():
        for name, settings in default_settings(group).items():
            _store(group, name, {group: settings, **(entries[name].defaults if name in entries else {})})
    _store("protocol", "none", {})


@cache
def _register_protocol(protocol: str) -> None:
    changes = _PROTOCOLS[protocol]
    defaults = [_optional_entry(f"changes/{protocol}/{name}", **changes[name]) for name in changes]
    _store("protocol", protocol, {})
    _store("changes", protocol, {"defaults": defaults})


def _optional_entry(group: str, when: dict[str, list[str]], set: dict[str, Any]) -> dict[str, str]:
    """Register a group with an option only for the choices that `when` lists, such as `foster_cifar100`."""
    for picks in product(*when.values()):
        _store(group, "_".join(picks), set)
    return {f"optional /{group}": "_".join(f"${{{choice}}}" for choice in when)}


def _store(group: str, name: str, node: dict[str, Any]) -> None:
    ConfigStore.instance().store(name, node, group, package="_global_")
