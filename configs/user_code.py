"""Digests the source of the user's own classes, with their bases and the user's modules that they import."""

import ast
import hashlib
import inspect
import logging
import os
import sys
import sysconfig
import tokenize
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from io import StringIO
from itertools import accumulate
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cpns.configs.machine_paths import LOCAL_WEIGHTS
from cpns.configs.provenance import digest
from cpns.configs.targets import CODE_SECTIONS, import_target, user_targets

log = logging.getLogger("cpns")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".npz")
_PLAIN_VALUES = (bool, int, float, str, bytes, type(None))
_SET_BY_PYTHON = ("__doc__", "__firstlineno__", "__static_attributes__", "__annotations__", "_abc_impl")
# By module: the import that is running, and its source when we first read it. A reload makes a new spec.
_RUNNING: dict[str, tuple[ModuleSpec, str]] = {}


def source_digests(settings: dict[str, Any]) -> dict[str, str]:
    """Return the `code_digests`, and one of a backbone's local weights if they are at hand."""
    backbone, weights = settings["model"]["backbone"], {}
    if backbone.startswith(LOCAL_WEIGHTS):
        folder = Path(os.path.expanduser(backbone.removeprefix(LOCAL_WEIGHTS)))
        if files := sorted(path for path in folder.glob("*") if path.suffix in _WEIGHT_SUFFIXES):
            weights["the backbone's weights"] = digest([_file_digest(path) for path in files])
    return code_digests(settings) | weights


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def code_digests(settings: dict[str, Any], sections: Collection[str] = CODE_SECTIONS) -> dict[str, str]:
    """Return a digest of each of the user's modules that these settings run. It imports their classes."""
    digests: dict[str, str] = {}
    modules, packages = [], set()
    for key, target in user_targets(settings, sections).items():
        kind = import_target(key.partition(".")[0], target)
        packages.add(kind.__module__.partition(".")[0])  # which is the user's even where pip has installed it
        modules += [target.replace(":", ".").rpartition(".")[0]]
        modules += [base.__module__ for base in getattr(kind, "__mro__", ())]
        if kind.__module__ == "__main__":
            digests[target] = digest(_definition(kind, modules, set()))
    seen = {"__main__"}
    while modules:
        if (name := modules.pop()) in seen:
            continue
        seen.add(name)
        if (spec := _user_spec(name, packages)) and (source := _source(spec)) is not None:
            digests[name] = digest(_tokens(source))
            modules += [name.rpartition(".")[0], *_imports(source, spec.parent or "")]
    return dict(sorted(digests.items()))


def _user_spec(name: str, packages: set[str]) -> ModuleSpec | None:
    """Find a module of the user's without importing it. Return None for a library's, or for no module."""
    parent, _, _ = name.rpartition(".")
    if parent:
        above = _user_spec(parent, packages)
        folders = above and above.submodule_search_locations
        return PathFinder.find_spec(name, list(folders)) if folders else None
    if name in ("", "cpns", "__main__"):
        return None
    try:
        spec = find_spec(name)
    except ValueError:  # a module that a program has made in memory
        return None
    places = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    if not places or (name not in packages and all(_is_library(Path(str(place))) for place in places)):
        return None
    return spec


def _is_library(path: Path) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))


def _source(spec: ModuleSpec) -> str | None:
    """Return the source that this process runs, which an edit after the import does not change."""
    try:
        source: str | None = spec.loader.get_source(spec.name)  # type: ignore[union-attr]
    except (AttributeError, ImportError, SyntaxError, UnicodeError):  # a folder, or nothing that Python runs
        return None
    running = getattr(sys.modules.get(spec.name), "__spec__", None)
    if source is None or running is None:
        return source
    if _RUNNING.get(spec.name, (None,))[0] is not running:
        _RUNNING[spec.name] = running, source
    if _tokens(source) != _tokens(imported := _RUNNING[spec.name][1]):
        log.warning("%s was edited after Python imported it, so this run has its earlier code.", spec.name)
    return imported


def _tokens(source: str) -> list[str]:
    """Return the source without comments and layout. A syntax tree would depend on Python's version."""
    layout = {tokenize.NEWLINE: ";", tokenize.INDENT: "<indent>", tokenize.DEDENT: "<dedent>"}
    lines = StringIO(source).readlines()
    line_starts = [0, *accumulate(map(len, lines))]
    found, opened = [], []  # Python 3.12 takes f-strings apart, so they are put together again
    try:
        for token in tokenize.generate_tokens(StringIO(source).readline):
            kind = tokenize.tok_name[token.type]
            if kind.endswith("STRING_START"):
                opened.append(line_starts[token.start[0] - 1] + token.start[1])
            elif kind.endswith("STRING_END"):
                text = source[opened.pop() : line_starts[token.end[0] - 1] + token.end[1]]
                found += [] if opened else [text]
            elif not opened and kind not in ("COMMENT", "NL"):
                found.append(layout.get(token.type, token.string))
    except (tokenize.TokenError, SyntaxError):
        return [source]
    return found


def _imports(source: str, package: str) -> Iterator[str]:
    """Yield every name that may be a module which the source imports, inside functions too."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _definition(thing: Any, modules: list[str], seen: set[int]) -> Any:
    """Describe what a script or a notebook defines, and all that it uses. Note other modules in `modules`.

    The rest of a script says what to train, and a change of its seed must not make this other code.
    """
    if isinstance(thing, _PLAIN_VALUES):
        return repr(thing)
    if id(thing) in seen:
        return None
    if isinstance(thing, list | tuple | dict):
        items = thing.items() if isinstance(thing, dict) else thing
        return [_definition(item, modules, seen | {id(thing)}) for item in items]
    if isinstance(thing, property | staticmethod | classmethod):
        return _definition(thing.fget if isinstance(thing, property) else thing.__func__, modules, seen)
    module = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    if module != "__main__" or isinstance(thing, ModuleType):
        modules.append(module or "")
        return None
    seen.add(id(thing))
    if inspect.isfunction(function := inspect.unwrap(thing)):
        code, known = function.__code__, function.__globals__
        used = [known[name] for name in _names(code) if name in known]
        parts = [function.__defaults__, function.__kwdefaults__, used]
        return [_body(code), _definition(parts, modules, seen)]
    members = {name: value for name, value in vars(thing).items() if name not in _SET_BY_PYTHON}
    return _definition([getattr(thing, "__bases__", type(thing)), members], modules, seen)


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return sorted({*code.co_names, *inner})


def _body(code: CodeType) -> Any:
    with suppress(OSError):
        return _tokens(inspect.getsource(code))
    constants = [_body(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]  # typed at a prompt, which keeps no source
