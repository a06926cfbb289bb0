"""The names in a run's folder, which no command's output may take."""

import os
from pathlib import Path

from cpns.configs.errors import UserError

CHECKPOINTS, CONFIG, RESULTS, IMAGE_ARCHIVE = "checkpoints", "config.yaml", "results.json", "images.zip"
FINGERPRINT, UNREADABLE, LOCK, TASKS = "fingerprint.npz", "unreadable.json", ".lock", "tasks"
REQUESTED = "requested.yaml"  # the settings as the command gave them, in a folder that it did not name
LOGGER_ID = "logger_id.txt"  # of the run's entry in the services of `run.loggers`
_ALL = {CHECKPOINTS, CONFIG, RESULTS, IMAGE_ARCHIVE, FINGERPRINT, UNREADABLE, LOCK, TASKS}
_ALL |= {REQUESTED, LOGGER_ID, "tensorboard"}


def require_not_run_file(out: Path) -> None:
    """Refuse an output that is part of a run, by its name or by where a link leads."""
    for whole in (Path(os.path.abspath(out)), out.resolve()):
        for path in (whole, *whole.parents):
            if path.name.lower() in _ALL and any((path.parent / CHECKPOINTS).glob("task-*.pt")):
                raise UserError(f"{out} belongs to the run in {path.parent}. Choose another --out.")
