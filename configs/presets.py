"""Registers with Hydra the options that have no file of their own. Its defaults lists then compose them."""

import re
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


def published_name(dataset: str, method: str, plugin: str) -> str:
    return f"{dataset}_{method}_{plugin}".removesuffix("_none")


PUBLISHED = {published_name(*cell): cell for cell in product(BENCHMARKS, METHODS, ["none", *PLUGINS])}


def options(group: str) -> list[str]:
    """Return the names of a config group's YAML files."""
    return sorted(entry.name.removesuffix(".yaml") for entry in (FOLDER / group).iterdir())


def register(text: str) -> None:
    """Register the schema, the groups, and the published presets and protocols whose names occur in `text`.

    Hydra copies all that is registered each time that it composes, so the others are left out.
    """
    _register_groups()
    words = set(re.findall(r"\w+", text))
    for name in words & PUBLISHED.keys():
        choices = dict(zip(("dataset", "method", "plugin"), PUBLISHED[name], strict=True))
        choices |= {"split": "published", "protocol": "published"}
        _store("exp", name, {"defaults": [{f"override /{group}": choices[group]} for group in choices]})
        _register_protocol("published")
    for name in words & _protocols().keys():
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
def _protocols() -> dict[str, Any]:
    return yaml.safe_load((FOLDER / "protocols.yaml").read_bytes())


@cache
def _register_protocol(protocol: str) -> None:
    changes = _protocols()[protocol]
    defaults = [_optional_entry(f"changes/{protocol}/{name}", **changes[name]) for name in changes]
    _store("protocol", protocol, {})
    _store("changes", protocol, {"defaults": defaults})


def _optional_entry(group: str, when: dict[str, list[str]], set: dict[str, Any]) -> dict[str, str]:
    """Register a group with an option only for the choices that `when` lists, such as `foster_cifar100`."""
    for choices in product(*when.values()):
        _store(group, "_".join(choices), set)
    return {f"optional /{group}": "_".join(f"${{{choice}}}" for choice in when)}


def _store(group: str, name: str, node: dict[str, Any]) -> None:
    ConfigStore.instance().store(name, node, group, package="_global_")
