"""Names that a release showed and that have since moved. Each old one forwards to the new one from here."""

import sys
from collections.abc import Callable
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_NUMERICS = "cpns.engine.models.numerics"
_MOVED = {
    "cpns.engine.batch": {"Batch": "cpns.engine.methods.batch:Batch"},
    "cpns.engine.methods.losses": {
        "directions": f"{_NUMERICS}:l2_normalize",
        "precise": f"{_NUMERICS}:upcast",
        "without_autocast": f"{_NUMERICS}:without_autocast",
    },
    "cpns.pipelines.errors": {"UserError": "cpns.configs.errors:UserError"},
}
_RENAMED_METHODS = {"Batch": {"agreed": "all_reduce_mean"}}


def forwarder(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost names."""

    def forward(name: str) -> Any:
        if name not in _MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(_MOVED[module][name])

    return forward


def stand_in(module: str) -> ModuleType:
    """For a module that is gone. It imports nothing until one of its names is used."""
    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module])["__getattr__"] = forwarder(module)
    return sys.modules[module]


def keep_old_methods(kind: type) -> None:
    for old, new in _RENAMED_METHODS[kind.__name__].items():
        setattr(kind, old, getattr(kind, new))
