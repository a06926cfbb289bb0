"""Reads `key=value` arguments. Every command uses Hydra's grammar, in which paths need no quotes here."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from cpns.configs.errors import UserError, did_you_mean
from cpns.configs.schema import Config, keys_where

GROUPS = ("exp", "dataset", "split", "method", "plugin", "runtime")
PRESET_KEY = "exp@_global_"  # so that a user's preset needs no `# @package` line
# In a name or a path, `${` is text unless a setting or a resolver follows.
_SECTIONS = "|".join(field.name for field in fields(Config))
_NO_INTERPOLATION = re.compile(rf"(?<!\\)\$\{{(?!({_SECTIONS})[.}}]|\.|[\w.]+:)")


def split_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Return the text of each value by its key."""
    given = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if key.startswith("-"):
            raise UserError(
                f"Unknown option {key}. Settings are written key=value, and --help lists the options."
            )
        if not equals:
            raise UserError(f"Cannot read {override!r}. Settings are written key=value.")
        given[key.lstrip("+").replace(PRESET_KEY, "exp")] = value
    return given


def to_hydra(override: str) -> str:
    """Return the argument as Hydra needs it."""
    ((key, value),) = split_overrides([override]).items()
    if key == "exp":
        return f"+{PRESET_KEY}={value}"
    if key not in (*keys_where(path=True), "scenario.classes"):
        return override
    value = _NO_INTERPOLATION.sub(r"\\${", value)
    return f"{key}={quoted(value) if is_bare_text(key, value) else value}"


def quoted(text: str) -> str:
    """Quote a path for Hydra, whose grammar rejects bare accents, brackets and commas."""
    doubled = re.sub(r"\\+(?='|$)", r"\g<0>\g<0>", text)  # backslashes escape only before a quote
    return "'{}'".format(doubled.replace("'", "\\'"))


def as_plain_text(value: Any) -> Any:
    """Return a copy in which every `${` is escaped for OmegaConf, with the backslashes before it."""
    if isinstance(value, dict):
        return {key: as_plain_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_text(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def is_bare_text(key: str, value: str) -> bool:
    """Return whether the value is a path or a name that is meant as it is written."""
    return key in keys_where(path=True) and value != "null" and not value.startswith(("'", '"'))


def parse_values(given: Mapping[str, str]) -> dict[str, Any]:
    """Return the value that each text stands for. Interpolations are left as they are."""
    values: dict[str, Any] = dict(given)
    if keys := [key for key in given if not is_bare_text(key, given[key])]:
        try:
            tree = compose(None, [f"++{key}={given[key]}" for key in keys])
        except (HydraException, OmegaConfBaseException) as error:
            raise explain(error, given) from error
        for key in keys:
            section, _, name = key.rpartition(".")
            parsed: Any = OmegaConf.to_container(OmegaConf.select(tree, section))
            values[key] = parsed[name]
    return values


def compose(config_name: str | None, overrides: Sequence[str]) -> DictConfig:
    with _separate_hydra(), hydra.initialize_config_module("cpns.configs", version_base="1.3"):
        return hydra.compose(config_name, list(overrides))


@contextmanager
def _separate_hydra() -> Iterator[None]:
    """Set aside the Hydra of a program that calls us, since a process can have only one."""
    callers = copy(GlobalHydra.instance())
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.set_instance(callers)


def explain(error: Exception, given: Iterable[str]) -> UserError:
    """Turn an error of Hydra's or OmegaConf's about the settings `given` into one line for the user."""
    if isinstance(error, OverrideParseException):
        return UserError(
            f"Cannot read {error.override.lstrip('+')!r}. Put quotes inside the argument around text with "
            """special characters: "scenario.classes=['café','a=b']"."""
        )
    cause = error if isinstance(error, OmegaConfBaseException) else error.__context__
    if not isinstance(cause, OmegaConfBaseException):
        return UserError(str(error).strip().partition("\n")[0])
    if not isinstance(cause, ConfigKeyError | ConfigAttributeError):
        reason = str(cause).partition("\n")[0]
        if not cause.full_key:  # OmegaConf does not say where a mapping has met a list
            return UserError(f"Cannot read one of {', '.join(given)}: {reason}.")
        return UserError(f"Bad setting {cause.full_key}: {reason}.")
    known = [*GROUPS, *(key for key, _, _ in Config().walk())]
    section = str(cause.full_key).rpartition(".")[0]
    if section and is_dataclass(cause.object_type):
        known += [f"{section}.{field.name}" for field in fields(cause.object_type)]
    key = next((key for key in given if f"{key}.".startswith(f"{cause.full_key}.")), None)
    if key and cause.object_type is dict:
        return UserError(f"Unknown setting {key!r}. To add it as a keyword of your class, write +{key}=...")
    where = "" if key else " in the preset or the stored run"
    key = key or str(cause.full_key)
    return UserError(f"Unknown setting {key!r}{where}.{did_you_mean(key, known)}")
