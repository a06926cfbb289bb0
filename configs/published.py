"""Tells whether a run's settings are those of a published preset."""

from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any

from cpns.configs.compose import load_config
from cpns.configs.datasets import DATASETS
from cpns.configs.errors import UserError
from cpns.configs.presets import PUBLISHED, options, published_name
from cpns.configs.schema import NEUTRAL_VALUES, learning_settings


@cache
def preset_settings(arguments: str) -> dict[str, Any]:
    """Return the settings that decide what `cpns train +exp=<arguments>` learns, by dotted name."""
    return learning_settings(asdict(load_config(f"+exp={arguments}".split())))


def equals_preset(settings: dict[str, Any], arguments: str) -> bool:
    """Return whether a run's `learning_settings` are those of `+exp=<arguments>` in all but the seed."""
    preset = preset_settings(arguments)
    left_out = {key: values[0] for key, values in NEUTRAL_VALUES.items() if key in preset}
    return preset | {"seed": settings["seed"]} == preset | left_out | settings


def matching_preset(settings: dict[str, Any]) -> str | None:
    """Return the published preset that a run equals, such as "cifar100_der split=50-10", or None."""
    dataset, increment = settings["data.dataset"], settings["scenario.increment"]
    name = published_name(dataset, settings["method.name"], settings["plugin.name"])
    if name not in PUBLISHED:
        return None
    split = f"{settings['scenario.base'] or increment}-{increment}"
    candidates = [f"{name} split={split}", name] if split in DATASETS[dataset].splits else [name]
    return next((arguments for arguments in candidates if equals_preset(settings, arguments)), None)


def matching_own_preset(settings: dict[str, Any]) -> str | None:
    """Return the preset of configs/exp/ that a run equals, given its method and plug-in, or None."""
    choices = f"method={settings['method.name']} plugin={settings['plugin.name']}"
    for name in options("exp"):
        with suppress(UserError):  # the preset needs a further setting, such as data.root
            if equals_preset(settings, f"{name} {choices}"):
                return name
    return None
