"""The names in a run's folder, which no command's output may take."""

import os
from pathlib import Path

from cpns.configs.errors import UserError

CHECKPOINTS, CONFIG, RESULTS, KEPT_IMAGES = "checkpoints", "config.yaml", "results.json", "images.zip"
FINGERPRINT, UNREADABLE, LOCK, TASKS = "fingerprint.npz", "unreadable.json", ".lock", "tasks"
_ALL = (CHECKPOINTS, CONFIG, RESULTS, KEPT_IMAGES, FINGERPRINT, UNREADABLE, LOCK, TASKS, "tensorboard")


def refuse_a_runs_file(out: Path) -> None:
    """Either the name itself or where it leads, since `checkpoints` may be a link to another disk."""
    for whole in (Path(os.path.abspath(out)), out.resolve()):
        for path in (whole, *whole.parents):
            if path.name.lower() in _ALL and any((path.parent / CHECKPOINTS).glob("task-*.pt")):
                raise UserError(f"{out} belongs to the run in {path.parent}. Choose another --out.")
