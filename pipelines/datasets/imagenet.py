"""ImageNet-1000, and the ImageNet-100 subset that the class-incremental literature uses."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.base import Size, Source
from cpns.pipelines.datasets.folders import class_folders, index_class_folders, refuse_unknown_classes
from cpns.pipelines.datasets.imagenet_val import index_flat_val
from cpns.pipelines.index import Dataset

# SHA-256 of the subset's sorted wnids, joined by spaces.
IMAGENET100_DIGEST = "d6400990280ac00adcdd068a2b449379574c4a637b1d5c9621965f13bb2c62ad"
_KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")


def load_imagenet(root: Path, classes: int) -> Dataset:
    home = next((path for path in (root, root / _KAGGLE_IMAGES) if (path / "train").is_dir()), None)
    if home is None:
        raise UserError(
            f"There is no folder {root / 'train'}. Set data.root to the ImageNet folder that holds "
            "train/<wnid>/ and val/."
        )
    train, val = home / "train", home / "val"
    wnids = class_folders(train)
    names = _choose_classes(train, wnids, classes)
    # The small split first, so that its faults show before a million files are listed.
    if class_folders(val):
        if len(wnids) == 1000:
            refuse_unknown_classes(val, wnids)
        test = index_class_folders(val, names)
    else:
        kaggle_top = [home.parents[2]] if home.match(str(_KAGGLE_IMAGES)) else []
        test = index_flat_val(val, [home, val, *kaggle_top], wnids, names)
    return Dataset(names, index_class_folders(train, names), test)


def _choose_classes(train: Path, wnids: list[str], classes: int) -> list[str]:
    if len(wnids) == 1000:
        return sorted(wnids[rank] for rank in np.random.RandomState(1993).permutation(1000)[:classes])
    if not len(wnids) == classes == 100:
        wanted = "1,000" if classes == 1000 else "1,000 (or the subset's own 100)"
        raise UserError(
            f"{train} has {len(wnids)} class folders, and ImageNet-{classes} needs {wanted}. "
            "Check data.root, and that each class's archive is unpacked into train/<wnid>/."
        )
    if hashlib.sha256(" ".join(wnids).encode()).hexdigest() != IMAGENET100_DIGEST:
        raise UserError(
            f"{train} holds other classes than the ImageNet-100 of DER, FOSTER and PyCIL (the first 100 of "
            "the seed-1993 order). Several subsets share that name, and their results are not comparable. "
            "Set data.root to the full ImageNet, from which the right classes are taken."
        )
    return wnids


class ImageNet100(Source):
    name, load = "imagenet100", partial(load_imagenet, classes=100)
    splits = ("10-10", "50-10", "50-5", "50-2")
    official = Size(100, None, 5_000)


class ImageNet1000(Source):
    name, load, exemplars = "imagenet1k", partial(load_imagenet, classes=1000), 20_000
    splits = ("100-100", "500-100", "500-50", "500-20")
    official = Size(1000, 1_281_167, 50_000)
