"""Tells the user of each setting on the command line that will not do what it seems to."""

import logging
from collections.abc import Collection

from cpns.configs.datasets import DATASETS
from cpns.configs.fields import Settings
from cpns.configs.methods import METHODS
from cpns.configs.schema import Config

log = logging.getLogger("cpns")


def warn_of_unused(config: Config, given: Collection[str]) -> None:
    """Log a warning for each. They are no errors, since a sweep may give one setting to several methods."""
    reasons: dict[str, str] = {}
    for prefix, section, _ in config.walk():
        if isinstance(section, Settings):
            reasons |= {f"{prefix}.{name}": reason for name, reason in section.unused().items()}
    if method := METHODS.get(config.method.name):
        reasons |= {key: f"method={config.method.name} {why}" for key, why in method.ignores.items()}
    if not getattr(DATASETS.get(config.data.dataset), "reads_files", True):
        reasons["data.root"] = f"{config.data.dataset} reads no files"
    for key in given:
        for name, reason in reasons.items():
            if f"{key}.".startswith(f"{name}."):
                log.warning("%s has no effect: %s.", key, reason)
