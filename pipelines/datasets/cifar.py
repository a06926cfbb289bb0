"""CIFAR-100, from class folders or from its official archive."""

import os
import tarfile
from contextlib import nullcontext
from http.client import HTTPException
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.folders import class_folders, index_class_folders, refuse_unknown_classes
from cpns.pipelines.index import Dataset, ImageSet
from cpns.pipelines.locking import locked


def load_cifar100(root: Path) -> Dataset:
    train, test = root / "train", root / "test"
    if not (train.is_dir() or test.is_dir()):
        # In the unpacked archive `train` and `test` are files, and torchvision wants the folder above.
        return _load_archive(root.parent if root.name == "cifar-100-python" else root)
    names = class_folders(train)
    refuse_unknown_classes(test, class_folders(test), names)
    return Dataset(names, index_class_folders(train, names), index_class_folders(test, names))


def _load_archive(root: Path) -> Dataset:
    # torchvision compares each file's checksum with the official one before it unpickles the file.
    from torchvision.datasets import CIFAR100

    try:
        root.mkdir(parents=True, exist_ok=True)
        # One rank downloads while the others wait. A read-only copy needs no lock, and allows none.
        with locked(root / ".download.lock") if os.access(root, os.W_OK) else nullcontext():
            train = CIFAR100(root, train=True, download=True)
        test = CIFAR100(root, train=False)
    except (OSError, RuntimeError, EOFError, HTTPException, tarfile.TarError) as error:
        raise UserError(
            f"{root} holds no intact CIFAR-100, and downloading it failed: {error}\n"
            f"Put {CIFAR100.url} in that folder, or set data.root to a folder with "
            "train/<class>/ and test/<class>/."
        ) from None
    splits = (
        ImageSet(np.asarray(split.targets, dtype=np.int64), pixels=np.ascontiguousarray(split.data))
        for split in (train, test)
    )
    return Dataset(list(train.classes), *splits)
