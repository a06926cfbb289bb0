"""Registers the schemas with Hydra, and composes the presets `<dataset>_<method>[_<plugin>]`."""

from importlib.resources import files
from itertools import product

from hydra.core.config_store import ConfigStore

from cpns.configs import schema

# The first split of a dataset is its default.
PUBLISHED_SPLITS = {
    "cifar100": ["10-10", "50-10"],
    "imagenet100": ["10-10", "50-10"],
    "imagenet1k": ["100-100"],
    "cub200": ["100-20"],
}


def options(group: str) -> list[str]:
    """The YAML files of a config group."""
    entries = (files("cpns.configs") / group).iterdir()
    return sorted(entry.name.removesuffix(".yaml") for entry in entries if entry.name.endswith(".yaml"))


def register() -> None:
    store = ConfigStore.instance()
    store.store(name="schema", node=schema.Config)
    store.store(group="schema", name="component", node=schema.Component)
    store.store(group="schema", name="tagfex", node=schema.TagFexConfig)
    store.store(group="schema", name="cpns", node=schema.CpnsConfig)
    for dataset, method, plugin in product(PUBLISHED_SPLITS, options("method"), options("plugin")):
        groups = {
            "dataset": dataset,
            "split": PUBLISHED_SPLITS[dataset][0],
            "method": method,
            "plugin": plugin,
        }
        store.store(
            group="exp",
            name=f"{dataset}_{method}_{plugin}".removesuffix("_none"),
            node={"defaults": [{f"override /{group}": option} for group, option in groups.items()]},
            package="_global_",
        )
