"""Starts a run from its settings, or from its folder."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cpns.configs.errors import UserError
from cpns.configs.fields import Role, flatten
from cpns.configs.overrides import split_overrides
from cpns.configs.schema import keys_where
from cpns.configs.stored import restore_config
from cpns.engine.runs.add import extend
from cpns.engine.runs.record import edited_run_error
from cpns.engine.runs.train import start_run
from cpns.engine.storage.run_folder import RunFolder


def resume_run(folder: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    may_change = (keys_where(role=Role.COMPUTING) | keys_where(role=Role.WATCHING)) - {"run.dir"}
    record = RunFolder(folder)
    stored = record.read_config()
    config = restore_config(stored, overrides)
    then, now = (flatten(asdict(each)) for each in (restore_config(stored), config))
    for key in (
        key for key in split_overrides(overrides).keys() - may_change if then.get(key) != now.get(key)
    ):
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
