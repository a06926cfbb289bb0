"""Keeps this machine's paths out of the files that people pass on. Only a run's `config.yaml` has them."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

LOCAL_WEIGHTS = "timm/local-dir:"
# Where things lie may change, so a run's `config.yaml` has the last word on these.
_PLACES = ("data.root", "run.dir", "run.source", "run.start_from")
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w.<>/])~?(/[^\s/'\"]+)+/(?=[^\s/])")


def without_paths(settings: Any, key: str = "") -> Any:
    """Return nested settings with each path cut down to its last name."""
    if isinstance(settings, dict):
        return {name: without_paths(value, f"{key}.{name}".lstrip(".")) for name, value in settings.items()}
    if isinstance(settings, list):
        return [without_paths(value, key) for value in settings]
    if key in ("data.root", "run.dir"):
        return None
    if not isinstance(settings, str):
        return settings
    if key == "model.backbone" and settings.startswith(LOCAL_WEIGHTS):
        return LOCAL_WEIGHTS + _last_name(settings.removeprefix(LOCAL_WEIGHTS))
    may_be_absolute = ".options." in key or key == "data.image_folder"
    is_path = key in (*_PLACES, "scenario.order") or (may_be_absolute and settings.startswith(("/", "~/")))
    return _last_name(settings) if is_path else settings


def _last_name(path: str) -> str:
    return PurePath(os.path.normpath(path)).name or path


def with_paths(settings: Any, local: Any, key: str = "") -> Any:
    """Return a checkpoint's settings with their paths again, from the `local` settings in `config.yaml`."""
    if isinstance(settings, dict) and isinstance(local, dict):
        return {
            name: with_paths(value, local.get(name), f"{key}.{name}".lstrip("."))
            for name, value in settings.items()
        }
    has_moved = key in _PLACES and isinstance(local, str) and (settings or key in ("data.root", "run.dir"))
    return local if has_moved or without_paths(local, key) == settings else settings


def text_without_paths(text: str, paths: Iterable[str | None] = ()) -> str:
    """Cut each absolute path in a message down to its end. `paths` are known ones, which may hold spaces."""
    known = [os.path.abspath(os.path.expanduser(path)) for path in paths if path]
    folders = {*map(os.path.dirname, known), os.path.expanduser("~")}
    with suppress(OSError):
        folders.add(os.getcwd())
    for folder in sorted(folders - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w./]){re.escape(folder)}/", "", text)
    return _FOLDERS_OF_A_PATH.sub("", text)
