"""The commands as functions. They raise `UserError` for a mistake, and leave the process as they found it.

`settings` are written as on the command line. The log goes to the logger "cpns".
A run that names a class from outside cpns is opened only with `trust_code`, since that executes its code.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cpns.configs.compose import load_config
from cpns.configs.errors import UserError
from cpns.configs.targets import trusting_code
from cpns.engine.analysis.review_page import require_page_name, write_page
from cpns.engine.inference import export as exporting
from cpns.engine.inference.predict import predictions
from cpns.engine.runs import add as adding
from cpns.engine.runs import edit as editing
from cpns.engine.runs import eval as scoring
from cpns.engine.runs import review as reviewing
from cpns.engine.runs import sync as syncing
from cpns.engine.runs.check import SMALL_RUN, check_method
from cpns.engine.runs.resume import resume_run
from cpns.engine.runs.train import start_run
from cpns.engine.runtime.process import preserve_global_state

__all__ = [
    "UserError",
    "add",
    "check",
    "edit",
    "evaluate",
    "export",
    "predict",
    "resume",
    "review",
    "sync",
    "train",
]
_Path = str | os.PathLike[str]


def _path(path: _Path) -> Path:
    return Path(os.path.expanduser(path))


def _paths(paths: _Path | Iterable[_Path]) -> list[Path]:
    return [_path(paths)] if isinstance(paths, str | os.PathLike) else list(map(_path, paths))


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@preserve_global_state()
def train(*settings: str, config_dir: _Path | None = None, trust_code: bool = False) -> dict[str, Any]:
    """Train a preset, or go on with it. Return the contents of `results.json`."""
    with trusting_code(trust_code):
        return start_run(load_config(settings, _path(config_dir) if config_dir else None))


@preserve_global_state()
def resume(run: _Path, *settings: str, trust_code: bool = False) -> dict[str, Any]:
    """Go on with the run in a folder. Return the contents of `results.json`."""
    with trusting_code(trust_code):
        return resume_run(_path(run), settings)


@preserve_global_state()
def add(run: _Path, data: _Path, out: _Path, *settings: str, trust_code: bool = False) -> dict[str, Any]:
    """Learn more classes or photos from a finished run. Return the contents of the new `results.json`.

    `held_out` has each task's number of test images.
    For a run on a frozen backbone, `by_class` has each class's `label`, its accuracy `before` and `after`
    on `held_out` images, and its `change` beyond chance: "better", "worse" or None.
    """
    with trusting_code(trust_code):
        return adding.add(_path(run), _path(data), _path(out), settings)


@preserve_global_state()
def edit(
    run: _Path,
    out: _Path,
    *,
    remove: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    merge: Mapping[str, Iterable[str]] | None = None,
    forget: _Path | Iterable[_Path] = (),
    trust_code: bool = False,
) -> dict[str, Any]:
    """Remove, rename or merge classes, or forget photos. `merge` maps a new name to its old classes.

    Return the new `results.json`, with `by_class` as `add` does. `outputs` has each class whose index
    has changed, with its `label` and the index `before` and `after`.
    """
    joined = {new: _names(olds) for new, olds in (merge or {}).items()}
    with trusting_code(trust_code):
        return editing.edit(_path(run), _path(out), _names(remove), rename or {}, joined, _paths(forget))


@preserve_global_state()
def sync(
    run: _Path, data: _Path, out: _Path, *settings: str, allow_missing: bool = False, trust_code: bool = False
) -> dict[str, Any]:
    """Make a run on a frozen backbone match the folder `data`. Return what `edit` does, and the `changes`."""
    with trusting_code(trust_code):
        return syncing.sync(_path(run), _path(data), _path(out), settings, allow_missing)


@preserve_global_state()
def review(
    run: _Path, out: _Path | None = None, *, data: _Path | Iterable[_Path] = (), trust_code: bool = False
) -> dict[str, Any]:
    """Find doubtful labels, and write a page of them to `out`. `data` says where photos that have moved are.

    Return the `photos` that `cpns review --json` prints, the `confused` classes, and how many were `learnt`.
    """
    if out:
        require_page_name(_path(out))
    with trusting_code(trust_code):
        found = reviewing.review(_path(run), _paths(data))
    if out:
        write_page(found, _path(out))
    return {"photos": found.photos, "confused": found.confused, "learnt": found.learnt}


@preserve_global_state()
def evaluate(
    run: _Path,
    data: _Path | None = None,
    *settings: str,
    task: int | None = None,
    rule: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Score a model on `data`, or on its run's test images. Return what `cpns eval --json` prints."""
    with trusting_code(trust_code):
        return scoring.evaluate(_path(run), _path(data) if data else None, task, rule, settings)


@preserve_global_state()
def predict(
    run: _Path,
    images: _Path | Iterable[_Path],
    *,
    task: int | None = None,
    top: int = 5,
    batch_size: int = 32,
    device: str = "auto",
    reject: bool = False,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Classify images, as `cpns predict --json` does. One that cannot be read has `path` and `error`."""
    paths = [images] if isinstance(images, str | os.PathLike) else images
    with trusting_code(trust_code):
        return list(predictions(_path(run), list(map(_path, paths)), task, top, batch_size, device, reject))


@preserve_global_state()
def export(
    run: _Path, out: _Path, *, task: int | None = None, self_contained: bool = False, trust_code: bool = False
) -> dict[str, Any]:
    """Write an ONNX file. Return its number of `classes`, and its largest `difference` from PyTorch."""
    with trusting_code(trust_code):
        return exporting.export(_path(run), _path(out), task, self_contained)


@preserve_global_state()
def check(*settings: str, config_dir: _Path | None = None) -> list[str]:
    """Test the method and the plug-in that the settings name. Return their problems, if they have any."""
    return check_method(load_config([*settings, *SMALL_RUN], _path(config_dir) if config_dir else None))
