"""Imports the class that a `_target_` setting names."""

import inspect
import pkgutil
from typing import Any

from cpns.configs.errors import UserError


def instantiate(group: str, target: str, base: type, /, *arguments: Any, **keywords: Any) -> Any:
    """Build the class `target`. It must derive from `base`, so that a checkpoint can call nothing else."""
    try:
        kind: Any = pkgutil.resolve_name(target)
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise TypeError(f"it is no subclass of {base.__module__}.{base.__name__}")
        inspect.signature(kind).bind(*arguments, **keywords)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"Cannot build {group}._target_={target}: {error}") from error
    return kind(*arguments, **keywords)
