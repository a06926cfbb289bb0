"""Starts a run from its settings, or from its folder."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cpns.configs.compose import by_key
from cpns.configs.errors import UserError
from cpns.configs.fields import Role, flatten
from cpns.configs.schema import Config, keys_where, learning_settings
from cpns.configs.stored import restore_config
from cpns.engine.runtime.ranks import Ranks, join_ranks
from cpns.engine.starting.extension import extend
from cpns.engine.storage.record import edited_run_error
from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training.progress import log_time
from cpns.engine.training.run import run

log = logging.getLogger("cpns")


def start_run(config: Config) -> dict[str, Any]:
    """Returns what `results.json` then holds."""
    if config.data.root:  # so that the run can be resumed from any working folder
        config.data.root = str(Path(config.data.root).expanduser().absolute())
    with join_ranks(config.runtime.device) as ranks:
        _require_same_settings(config, ranks)
        results = run(config, ranks)
    summary = "Last %.2f, Avg %.2f, forgetting %.2f. The run is in %s"
    log.info(summary, results["last"], results["avg"], results["forgetting"], config.run.dir)
    log_time(results)
    return results


def _require_same_settings(config: Config, ranks: Ranks) -> None:
    """Refuse tasks of srun that were meant as separate runs, and would otherwise train one model."""
    first, *others = ranks.gather(learning_settings(asdict(config)))
    keys = {
        key for other in others for key in first.keys() | other.keys() if first.get(key) != other.get(key)
    }
    if keys:
        raise UserError(
            f"The {ranks.world_size} processes train one run together, but their settings differ in "
            f"{', '.join(sorted(keys))}. To give each task of srun a run of its own, set WORLD_SIZE=1."
        )


def resume_run(folder: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    may_change = (keys_where(role=Role.COMPUTING) | keys_where(role=Role.WATCHING)) - {"run.dir"}
    record = RunFolder(folder)
    stored = record.read_config()
    config = restore_config(stored, overrides)
    then, now = (flatten(asdict(each)) for each in (restore_config(stored), config))
    for key in (key for key in by_key(overrides).keys() - may_change if then.get(key) != now.get(key)):
        raise UserError(
            f"{key} cannot change inside a run. These can: runtime, runtime.*, "
            f"{', '.join(sorted(key for key in may_change if '.' in key and not key.startswith('runtime')))}."
        )
    config.run.dir = str(record.path)
    if not config.run.source:
        checkpoint = record.read_checkpoint()
        if checkpoint and checkpoint["edited"]:
            raise edited_run_error(folder)
        if checkpoint and checkpoint["inherited_tasks"] and not config.run.start_from:
            raise UserError(f"`cpns add` began {folder} from another run. Name that one with run.source=RUN.")
        del checkpoint
        return start_run(config)
    try:
        return extend(config)
    except UserError as error:
        if not RunFolder(config.run.source).has_begun():
            error.add_note("That is the run that `cpns add` began from. If it has moved, set run.source=RUN.")
        raise
