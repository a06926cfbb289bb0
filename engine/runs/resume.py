"""`cpns resume`: goes on with a run from the settings in its folder."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cpns.configs.errors import UserError
from cpns.configs.fields import flatten
from cpns.configs.overrides import split_overrides
from cpns.configs.stored import restore_config, stored_settings
from cpns.engine.runs.add import run_added
from cpns.engine.runs.changes import require_changeable
from cpns.engine.runs.train import start_run
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.engine.training.loggers import loggers_to_resume


def resume_run(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train what the run still lacks, and return what `results.json` then holds."""
    folder = RunFolder(path)
    stored = folder.read_config()
    config = restore_config(stored, overrides)
    then, now = flatten(stored_settings(stored)), flatten(asdict(config))
    require_changeable("resume", (key for key in split_overrides(overrides) if then.get(key) != now.get(key)))
    config.run.dir = str(folder.path)
    if "run.loggers" not in split_overrides(overrides):
        config.run.loggers = loggers_to_resume(folder.path, stored["run"].get("loggers") or [])
    if not config.run.source:
        return start_run(config)
    try:
        source = finished_checkpoint(config.run.source)
    except UserError as error:
        error.add_note("That is the run that `cpns add` began from. If it has moved, set run.source=RUN.")
        raise
    return run_added(config, source)
