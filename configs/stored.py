"""Turns the settings that a run has stored into a `Config` again."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import reduce
from typing import Any

import yaml

from cpns.configs import presets
from cpns.configs.compose import to_config
from cpns.configs.errors import UserError, did_you_mean
from cpns.configs.fields import flatten
from cpns.configs.overrides import parse_values, split_overrides
from cpns.configs.schema import Config, keys_where


def restore_config(stored: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Return the stored settings, changed by `runtime=` and by single keys.

    A setting that the run's release lacked gets its default.
    """
    given, values = split_overrides(overrides), deepcopy(stored)
    values["data"] = {"transparency": "drop", "bit_depth": 16} | values["data"]  # as the first release read
    if (runtime := given.pop("runtime", None)) is not None:
        if runtime not in (known := presets.options("runtime")):
            raise UserError(f"Unknown runtime {runtime!r}. Choose from {', '.join(known)}.")
        values["runtime"] = yaml.safe_load((presets.FOLDER / f"runtime/{runtime}.yaml").read_bytes()) or {}
    known = [*flatten(asdict(Config())), *flatten(stored)]
    for key, text in given.items():
        if key in ("method", "plugin"):
            raise UserError(f"{key} cannot change in a stored run. Start another with `cpns train`.")
        if key not in known:
            raise UserError(f"Unknown setting {key!r}.{did_you_mean(key, known)}")
        if not text:
            raise UserError(f"{key} cannot be empty.")
    for key, value in parse_values(given).items():
        *sections, name = key.split(".")
        reduce(lambda tree, section: tree.setdefault(section, {}), sections, values)[name] = value
    # Paths and class names go round OmegaConf, which would read a `${` in them.
    places = [key.split(".") for key in (*keys_where(path=True), "scenario.classes")]
    texts = {(section, name): values[section].pop(name, None) for section, name in places}
    config = to_config(values, given, is_stored=True)
    for (section, name), text in texts.items():
        setattr(getattr(config, section), name, text)
    return config
