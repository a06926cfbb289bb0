"""Registers the schemas with Hydra, and composes the presets `<dataset>_<method>[_<plugin>]`."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from cpns.configs.components import EXPANDING, HOSTS, SCHEMAS
from cpns.configs.schema import Config

# The CPNS paper's split, then half the classes followed by 5, 10 and 25 tasks.
PUBLISHED_SPLITS = {
    "cifar100": ["10-10", "50-10", "50-5", "50-2"],
    "imagenet100": ["10-10", "50-10", "50-5", "50-2"],
    "imagenet1k": ["100-100", "500-100", "500-50", "500-20"],
    "cub200": ["100-20"],
}
# Each name, and the groups that it stands for.
PUBLISHED = {
    f"{dataset}_{method}_{plugin}".removesuffix("_none"): {
        "dataset": dataset,
        "method": method,
        "plugin": plugin,
    }
    for dataset in PUBLISHED_SPLITS
    for plugin in HOSTS
    for method in HOSTS["none"]
}


def options(group: str) -> list[str]:
    """The YAML files of a config group."""
    entries = (files("cpns.configs") / group).iterdir()
    return sorted(entry.name.removesuffix(".yaml") for entry in entries if entry.name.endswith(".yaml"))


def register(given: Mapping[str, str]) -> None:
    """`given` is the command line by key. A published preset is composed for the groups that it names."""
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    for name, schema in SCHEMAS.items():
        store.store(group="schema", name=name, node=schema)
    if given["exp"] not in PUBLISHED:
        return
    groups = {group: given.get(group, option) for group, option in PUBLISHED[given["exp"]].items()}
    splits = PUBLISHED_SPLITS.get(groups["dataset"], ["10-10"])
    starts_with_half = groups["method"] not in (*EXPANDING, "custom") and len(splits) > 1
    groups["split"] = given.get("split", splits[starts_with_half])
    node = OmegaConf.merge(
        {"defaults": [{f"override /{group}": option} for group, option in groups.items()]},
        *(rule["set"] for rule in _rules() if all(groups[key] in rule["when"][key] for key in rule["when"])),
    )
    store.store(group="exp", name=given["exp"], node=node, package="_global_")


@cache
def _rules() -> list[dict[str, Any]]:
    return yaml.safe_load((files("cpns.configs") / "published.yaml").read_bytes())
