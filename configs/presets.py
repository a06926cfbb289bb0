"""Gives Hydra the options that have no file of their own. Its defaults lists then compose everything."""

from functools import cache
from importlib.resources import files
from itertools import product
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from cpns.configs.datasets import BENCHMARKS, DATASETS
from cpns.configs.methods import ENTRIES, METHODS, PLUGINS, default_settings
from cpns.configs.schema import Config

FOLDER = files("cpns.configs")


def options(group: str) -> list[str]:
    """The YAML files of a config group."""
    return sorted(entry.name.removesuffix(".yaml") for entry in (FOLDER / group).iterdir())


@cache
def published_presets() -> dict[str, dict[str, str]]:
    """`<dataset>_<method>[_<plugin>]`, and the options that each stands for."""
    return {
        "_".join(cell).removesuffix("_none"): dict(zip(("dataset", "method", "plugin"), cell, strict=True))
        for cell in product(BENCHMARKS, METHODS, ["none", *PLUGINS])
    }


@cache
def register() -> None:
    ConfigStore.instance().store("schema", Config)
    for name, dataset in DATASETS.items():
        node = {
            "data": {"dataset": name, "image_size": dataset.image_size},
            "augment": dataset.augment,
            "model": {"stem": dataset.stem},
            "memory": {"total": dataset.exemplars},
        }
        _store("dataset", name, node)
    for group in ("method", "plugin"):
        for name, settings in default_settings(group).items():
            _store(group, name, {group: settings, **getattr(ENTRIES[group].get(name), "defaults", {})})
    for name, choices in published_presets().items():
        choices = choices | {"split": "published", "protocol": "published"}
        _store("exp", name, {"defaults": [{f"override /{group}": choices[group]} for group in choices]})
    _store("protocol", "none", {})
    for protocol, changes in yaml.safe_load((FOLDER / "protocols.yaml").read_bytes()).items():
        _store("protocol", protocol, {})
        entries = [_optional_entry(f"changes/{protocol}/{name}", **changes[name]) for name in changes]
        _store("changes", protocol, {"defaults": entries})


def _optional_entry(group: str, when: dict[str, list[str]], set: dict[str, Any]) -> dict[str, str]:
    """A group that has an option only for the choices that `when` lists, such as `foster_cifar100`."""
    for choices in product(*when.values()):
        _store(group, "_".join(choices), set)
    return {f"optional /{group}": "_".join(f"${{{choice}}}" for choice in when)}


def _store(group: str, name: str, node: dict[str, Any]) -> None:
    ConfigStore.instance().store(name, node, group, package="_global_")
