"""Imports the class that a `_target_` setting names, and decides whether a stored run may name it."""

import inspect
import pkgutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cpns.configs.errors import UserError
from cpns.configs.methods import ENTRIES, default_settings

MODEL_SECTIONS = ("method", "plugin", "model")
CODE_SECTIONS = (*MODEL_SECTIONS, "data")  # those that have a `_target_`
_TRUSTS_CODE = ContextVar("trusts_code", default=False)


@contextmanager
def trusting_code(trust: bool = True) -> Iterator[None]:
    """Let the runs that are opened meanwhile import the classes that they name. False changes nothing."""
    token = _TRUSTS_CODE.set(trust or _TRUSTS_CODE.get())
    try:
        yield
    finally:
        _TRUSTS_CODE.reset(token)


def user_targets(settings: dict[str, Any], sections: Collection[str] = CODE_SECTIONS) -> dict[str, str]:
    """Return, by dotted key, each section's `_target_` that is none of the package's methods or plug-ins."""
    found = {}
    for section in sections:
        ours = [each._target_ for each in default_settings(section).values()] if section in ENTRIES else []
        if (target := settings[section].get("_target_")) and target not in ours:
            found[f"{section}._target_"] = target
    return found


def require_trusted(settings: dict[str, Any], sections: Collection[str], named: Collection[str]) -> None:
    """Refuse stored settings that name outside code, unless the command has `named` it too or trusts it."""
    targets = list(user_targets(settings, sections).values())
    targets += [
        target for section in sections for target in _nested_targets(settings[section].get("options"))
    ]
    if not _TRUSTS_CODE.get() and (unnamed := [target for target in targets if target not in named]):
        raise UserError(
            f"This run names code from outside cpns, which opening it would execute: "
            f"{', '.join(map(ascii, unnamed))}. If you trust that code, add --trust-code, "
            "or trust_code=True in Python."
        )


def named_targets(settings: dict[str, Any]) -> list[str]:
    """Return every `_target_` in a command's settings."""
    return list(_nested_targets(settings))


def _nested_targets(value: Any) -> Iterator[str]:
    """Yield the `_target_`s at any depth, since a user's class may hand its options to Hydra."""
    if isinstance(value, dict) and value.get("_target_"):
        yield str(value["_target_"])
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _nested_targets(item)


def import_target(group: str, target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"Cannot build {group}._target_={target}: {error}") from error


def instantiate(group: str, target: str, base: type, /, *arguments: Any, **keywords: Any) -> Any:
    """Build the class `target`, which must derive from `base`."""
    kind = import_target(group, target)
    try:
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise TypeError(f"it is no subclass of {base.__module__}.{base.__name__}")
        inspect.signature(kind).bind(*arguments, **keywords)
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot build {group}._target_={target}: {error}") from error
    return kind(*arguments, **keywords)
