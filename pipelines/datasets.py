"""The datasets, by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from cpns.pipelines.cifar import load_cifar100
from cpns.pipelines.cub import load_cub200
from cpns.pipelines.errors import UserError
from cpns.pipelines.imagenet import load_imagenet
from cpns.pipelines.index import Dataset, ImageSet
from cpns.pipelines.own_images import load_folder


def _load_digits(_root: Path) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    images = ImageSet(digits.target.astype(np.int64), pixels=np.repeat(grey[..., None], 3, axis=-1))
    # Every fifth image of each class: a split that no library's random stream can change.
    held_out = np.zeros(len(images), dtype=bool)
    for digit in range(10):
        held_out[np.flatnonzero(images.labels == digit)[4::5]] = True
    return Dataset([str(digit) for digit in range(10)], *images.partition(held_out))


_DATASETS: dict[str, Callable[[Path], Dataset]] = {
    "digits": _load_digits,
    "cifar100": load_cifar100,
    "imagenet100": partial(load_imagenet, classes=100),
    "imagenet1k": partial(load_imagenet, classes=1000),
    "cub200": load_cub200,
    "folder": load_folder,
}


def load_dataset(name: str, root: Path) -> Dataset:
    if name not in _DATASETS:
        raise UserError(f"There is no dataset named '{name}'. Choose from {', '.join(_DATASETS)}.")
    return _DATASETS[name](Path(root).expanduser().absolute())
