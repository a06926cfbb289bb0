"""Imports go down the layers that docs/architecture.md draws, and form no cycle."""

import ast
from graphlib import TopologicalSorter

from support import ROOT

# From the bottom up. `engine` itself holds only the version, and `load`, which imports when it is called.
# The engine reaches a method only through `_target_`, so a closed-form one can sit above the code it uses.
LAYERS = [
    *("configs", "kernels", "pipelines", "engine", "engine.models", "engine.runtime", "engine.methods"),
    *("engine.plugins", "engine.memory", "engine.evaluation", "engine.storage", "engine.training"),
    *("engine.closed_form", "engine.methods.closed_form", "engine.methods.aper"),
    *("engine.inference", "engine.runs", "engine.analysis", "engine.api", "engine.commands", "engine.cli"),
    "engine.train",
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("configs", "kernels", "pipelines", "engine")
    for path in (ROOT / top).rglob("*.py")
}


def imported(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cpns."):
            module = node.module.removeprefix("cpns.")
            yield from (name if (name := f"{module}.{each.name}") in FILES else module for each in node.names)


def layer(module):
    package = ".".join(module.split(".")[: 1 + module.startswith("engine")])
    return LAYERS.index(module if module in LAYERS else package)


IMPORTS = {module: set(imported(path)) for module, path in FILES.items()}
IMPORTS["engine"].remove("engine.inference.trained")


def test_no_module_imports_from_a_layer_above_its_own():
    assert not [(user, used) for user in IMPORTS for used in IMPORTS[user] if layer(used) > layer(user)]


def test_there_is_no_import_cycle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(FILES)
