"""Turns the settings that a run has stored into a `Config` again."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import reduce
from typing import Any

import yaml

from cpns.configs import presets
from cpns.configs.compose import to_config
from cpns.configs.epochs import follow_epochs
from cpns.configs.errors import UserError, did_you_mean
from cpns.configs.fields import flatten
from cpns.configs.overrides import as_plain_text, parse_values, split_overrides
from cpns.configs.schema import Config, keys_where
from cpns.configs.targets import CODE_SECTIONS, require_trusted

_AS_EARLIER_RELEASES_READ = {"transparency": "drop", "bit_depth": 16, "layout": "legacy"}


def restore_config(
    stored: dict[str, Any],
    overrides: Sequence[str] = (),
    *,
    builds: Collection[str] = CODE_SECTIONS,
    named: Collection[str] = (),
) -> Config:
    """Return the stored settings, changed by `runtime=` and by single keys.

    A setting that the run's release lacked gets its default. A run may be a stranger's, so its text is never
    interpolated, and it is refused if it names outside code in a section whose class the caller `builds`.
    That code is allowed under `trusting_code`, or if it is `named` here or in the overrides.
    """
    given, values = split_overrides(overrides), as_plain_text(stored)
    values["data"] = _AS_EARLIER_RELEASES_READ | values["data"]
    if values["plugin"]["name"] == "cafeboost":
        values["plugin"].setdefault("condition_on_task", False)  # as earlier releases trained
    values["run"].pop("loggers", None)  # only a user's own request may send anything anywhere
    if (runtime := given.pop("runtime", None)) is not None:
        if runtime not in (known := presets.options("runtime")):
            raise UserError(f"Unknown runtime {runtime!r}. Choose from {', '.join(known)}.")
        values["runtime"] = yaml.safe_load((presets.FOLDER / f"runtime/{runtime}.yaml").read_bytes()) or {}
        values["runtime"]["sync_batchnorm"] = stored["runtime"].get(
            "sync_batchnorm", False
        )  # no mere rounding
    known = [*flatten(asdict(Config())), *flatten(stored)]
    for key, text in given.items():
        if key in ("method", "plugin"):
            raise UserError(f"{key} cannot change in a stored run. Start another with `cpns train`.")
        if key.endswith("._target_") and text != flatten(stored).get(key):
            raise UserError(f"{key} is {flatten(stored).get(key)!r} in this run, and cannot change.")
        if key not in known:
            raise UserError(f"Unknown setting {key!r}.{did_you_mean(key, known)}")
        if not text:
            raise UserError(f"{key} cannot be empty.")
    parsed = parse_values(given)
    for key, value in parsed.items():
        *sections, name = key.split(".")
        reduce(lambda tree, section: tree.setdefault(section, {}), sections, values)[name] = value
    # Paths and class names go round OmegaConf, which would read a `${` in them.
    places = [key.split(".") for key in (*keys_where(path=True), "scenario.classes")]
    for section, name in places:
        values[section].pop(name, None)
    config = to_config(values, given, is_stored=True)
    follow_epochs(config, flatten(stored), given)
    for section, name in places:
        text = parsed.get(f"{section}.{name}", stored[section].get(name))
        setattr(getattr(config, section), name, deepcopy(text))
    named = [*named, *(value for key, value in parsed.items() if key.endswith("._target_"))]
    require_trusted(asdict(config), builds, named)
    return config


def stored_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings with today's defaults, to be compared or shown, and never to be built."""
    return asdict(restore_config(stored, builds=()))
