"""Reads a dataset by its name in `configs/datasets.py`."""

import os
from pathlib import Path
from pkgutil import resolve_name

from cpns.configs.datasets import DATASETS
from cpns.configs.errors import UserError
from cpns.configs.schema import DataSettings
from cpns.pipelines.index import Dataset


def load_dataset(name: str, root: Path, settings: DataSettings | None = None) -> Dataset:
    if name not in DATASETS:
        raise UserError(f"There is no dataset named '{name}'. Choose from {', '.join(DATASETS)}.")
    read = resolve_name(f"cpns.pipelines.datasets.{DATASETS[name].reader}")
    root = Path(os.path.expanduser(root)).absolute()  # `Path.expanduser` raises on `~photos`
    return read(root, settings=settings) if name == "folder" else read(root)
