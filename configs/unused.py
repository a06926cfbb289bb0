"""Tells the user of each setting on the command line that will not do what it seems to."""

import logging
from collections.abc import Collection
from typing import Any

from cpns.configs.datasets import DATASETS
from cpns.configs.fields import Settings
from cpns.configs.method_settings import MethodSettings
from cpns.configs.methods import ENTRIES, METHODS, default_settings
from cpns.configs.schema import Config

log = logging.getLogger("cpns")


def warn_of_unused(config: Config, given: Collection[str]) -> None:
    """Log a warning for each. They are no errors, since a sweep may give one setting to several methods."""
    reasons = _reasons(config)
    for key in given:
        for name, reason in reasons.items():
            if f"{key}.".startswith(f"{name}."):
                log.warning("%s has no effect: %s.", key, reason)


def unused_settings(settings: dict[str, Any]) -> set[str]:
    """Return those of a run's flat settings that had no effect on it."""
    chosen = {
        group: default_settings(group).get(settings[f"{group}.name"], MethodSettings()) for group in ENTRIES
    }
    config = Config(method=chosen["method"], plugin=chosen["plugin"])
    sections = {key: value for key, value, _ in config.walk() if isinstance(value, Settings)}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if section in sections:
            setattr(sections[section], name, value)
    unused = tuple(f"{name}." for name in _reasons(config))
    return {key for key in settings if f"{key}.".startswith(unused)}


def _reasons(config: Config) -> dict[str, str]:
    """Return each setting or section that has no effect, with the reason."""
    reasons: dict[str, str] = {}
    for prefix, section, _ in config.walk():
        if isinstance(section, Settings):
            reasons |= {f"{prefix}.{name}": reason for name, reason in section.unused().items()}
    if method := METHODS.get(config.method.name):
        reasons |= {key: f"method={config.method.name} {why}" for key, why in method.ignores.items()}
    if not getattr(DATASETS.get(config.data.dataset), "reads_files", True):
        reasons["data.root"] = f"{config.data.dataset} reads no files"
    return reasons
