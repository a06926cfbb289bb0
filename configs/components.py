"""Methods, plug-ins and datasets. Each is a class with a `name`, and is found by the folder of its file."""

import inspect
import pkgutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

from omegaconf import MISSING

from cpns.configs.errors import UserError
from cpns.configs.fields import Settings, setting

_PACKAGES = {
    "dataset": "cpns.pipelines.datasets",
    "method": "cpns.engine.methods",
    "plugin": "cpns.engine.plugins",
}


@dataclass
class ComponentSettings(Settings):
    """Of a method or a plug-in. The further fields are passed to the `_target_` class as keywords."""

    name: str = "none"
    _target_: str | None = None


@dataclass
class CustomSettings(ComponentSettings):
    """Of a class from outside the package. The entries of `options` are its keywords."""

    name: str = "custom"
    _target_: str | None = MISSING
    options: dict[str, Any] = setting({})


class Component:
    name: ClassVar[str]  # as in `method=NAME`


@cache
def components(group: str) -> dict[str, Any]:
    """The classes of a group, by name."""
    package = import_module(_PACKAGES[group])
    modules = [
        import_module(f"{package.__name__}.{file.name}") for file in pkgutil.iter_modules(package.__path__)
    ]
    found: dict[str, Any] = {}
    for module in modules:
        for kind in vars(module).values():
            is_named = isinstance(kind, type) and issubclass(kind, Component) and "name" in vars(kind)
            if (
                is_named
                and kind.__module__ == module.__name__
                and found.setdefault(kind.name, kind) is not kind
            ):
                raise UserError(f"{kind} and {found[kind.name]} are both named {kind.name}.")
    return dict(sorted(found.items()))


def default_settings(group: str) -> dict[str, ComponentSettings]:
    """For each choice of `method=` or `plugin=`."""
    ours = {
        name: kind.Settings(name, f"{kind.__module__}.{kind.__name__}")
        for name, kind in components(group).items()
    }
    return ours | {"custom": CustomSettings()} | ({"none": ComponentSettings()} if group == "plugin" else {})


def hosts() -> dict[str, list[str]]:
    """For each plug-in, the methods that it suits."""
    methods = components("method")
    return {"none": list(methods)} | {
        name: [method for method, host in methods.items() if plugin.suits(host)]
        for name, plugin in components("plugin").items()
    }


def check_pair(method: str, plugin: str) -> None:
    if "custom" not in (method, plugin) and method not in (suited := hosts())[plugin]:
        fitting = ", ".join(name for name in suited if method in suited[name])
        raise UserError(
            f"plugin={plugin} does not go with method={method}. It needs method={', '.join(suited[plugin])}; "
            f"method={method} takes plugin={fitting}."
        )


def own_class(group: str, target: str, base: type, /, *arguments: Any, **keywords: Any) -> Any:
    """A class that settings name. A checkpoint names it too, so nothing else may be called."""
    try:
        kind: Any = pkgutil.resolve_name(target)
        if not (isinstance(kind, type) and issubclass(kind, base)):
            raise TypeError(f"it is no subclass of {base.__module__}.{base.__name__}")
        inspect.signature(kind).bind(*arguments, **keywords)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"Cannot build {group}._target_={target}: {error}") from error
    return kind
