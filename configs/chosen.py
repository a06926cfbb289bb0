"""Tells the values that a user has chosen, in the command or in a preset of their own, from our defaults."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from cpns.configs.fields import flatten
from cpns.configs.overrides import GROUPS, parse_values

OwnFiles = dict[Path, dict[str, Any]]  # the content of each, by its path below `--config-dir`


def own_files(given: Mapping[str, str], config_dir: Path | None) -> OwnFiles:
    """Return the user's files that a command names, and those that their defaults lists name in turn."""
    found: OwnFiles = {}
    waiting = [Path(group, given[group]) for group in GROUPS if group in given]
    while config_dir and waiting:
        name = Path(str(waiting.pop()).removesuffix(".yaml") + ".yaml")
        if name not in found and (config_dir / name).is_file():
            found[name] = yaml.safe_load((config_dir / name).read_bytes()) or {}
            waiting += _named_in(found[name].get("defaults", []), name.parent)
    return found


def _named_in(defaults: list[Any], folder: Path) -> Iterator[Path]:
    """Yield what the entries of a defaults list name. They look like `base` or `override /group: option`."""
    for entry in defaults:
        ((group, options),) = entry.items() if isinstance(entry, dict) else [(entry, "")]
        group = group.split()[-1].partition("@")[0]
        for option in options if isinstance(options, list) else [options]:
            yield Path(group[1:], str(option)) if group.startswith("/") else folder / group / str(option)


def chosen_keys(given: Mapping[str, str], files: OwnFiles) -> set[str]:
    """Return the dotted names of the settings that the command or the user's files give a value."""
    sections = {key: text for key, text in given.items() if text.startswith("{")}
    trees = [parse_values(sections), *files.values()]
    return {*given, *(key for tree in trees for key in flatten(tree))}


@contextmanager
def without_values(files: OwnFiles) -> Iterator[Path | None]:
    """Yield a `--config-dir` whose files make the same choices of our presets, and set nothing themselves."""
    with TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_text(yaml.safe_dump({"defaults": content.get("defaults", [])}))
        yield Path(scratch) if any(name.parent == Path("exp") for name in files) else None
