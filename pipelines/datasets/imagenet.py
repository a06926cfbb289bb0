"""ImageNet-1000, and the ImageNet-100 subset that the class-incremental literature uses."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.folders import (
    class_folders,
    image_files,
    index_class_folders,
    loose_images,
    refuse_unknown_classes,
    select_groups,
)
from cpns.pipelines.datasets.imagenet_val import find_labels, label_flat_val
from cpns.pipelines.datasets.tar_cache import list_archive
from cpns.pipelines.index import Dataset, PackedPaths, name_list

log = logging.getLogger("cpns")

# SHA-256 of the subset's sorted wnids, joined by spaces.
IMAGENET100_DIGEST = "d6400990280ac00adcdd068a2b449379574c4a637b1d5c9621965f13bb2c62ad"
_KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")


def load_imagenet100(root: Path) -> Dataset:
    return load_imagenet(root, classes=100)


def load_imagenet(root: Path, classes: int = 1000) -> Dataset:
    """Index ImageNet. Each split is read from its folder if it is unpacked, and else from its archive."""
    base = next((path for path in (root, root / _KAGGLE_IMAGES) if (path / "train").is_dir()), root)
    kaggle_top = [base.parents[2]] if base.match(str(_KAGGLE_IMAGES)) else []
    train = _find_split(base / "train", root, lambda folder: len(class_folders(folder)) in (1000, classes))
    val = _find_split(base / "val", root, lambda folder: bool(class_folders(folder) or loose_images(folder)))
    # The small split first, so that its faults show before a million files are listed.
    flat_val = None
    if val.is_file() or not class_folders(val):
        flat_val = _list_flat_val(val, [base, base / "val", *kaggle_top])
    members, rows = list_archive(train) if train.is_file() else (None, {})
    wnids = class_folders(train) if members is None else list(rows)
    names = _choose_classes(train, wnids, classes)
    if flat_val:
        test = label_flat_val(*flat_val, wnids, names)
    else:
        if len(wnids) == 1000:
            refuse_unknown_classes(val, class_folders(val), wnids)
        test = index_class_folders(val, names)
    if members is None:
        return Dataset(names, index_class_folders(train, names), test)
    if empty := [f"{name}.tar" for name in names if not rows[name]]:
        raise UserError(f"{train} has no images in {name_list(empty)}. Download or copy the archive again.")
    return Dataset(names, select_groups(members, [rows[name] for name in names]), test)


def _find_split(folder: Path, root: Path, is_unpacked: Callable[[Path], bool]) -> Path:
    """Return the split's folder, or its archive if the folder is absent or only partly unpacked."""
    name = f"ILSVRC2012_img_{folder.name}.tar"
    archive = next((place / name for place in (root, folder) if (place / name).is_file()), None)
    if archive and not (folder.is_dir() and is_unpacked(folder)):
        log.info("Reading the %s images from %s.", folder.name, archive)
        return archive
    if not folder.is_dir():
        raise UserError(
            f"There is no folder {folder}, and no file {root / name}. Set data.root to the ImageNet folder "
            "that holds both splits, each as its archive or unpacked into train/<wnid>/ and val/."
        )
    return folder


def _list_flat_val(val: Path, places: list[Path]) -> tuple[PackedPaths, Path]:
    """Return the images of a flat folder or an archive, and their label file."""
    paths = list_archive(val)[0] if val.is_file() else PackedPaths.pack(val, [image_files(val)])
    if not paths:
        raise UserError(f"{val} holds no images. Put the whole ILSVRC2012_img_val.tar in {places[0]}.")
    return paths, find_labels(val, places)


def _choose_classes(train: Path, wnids: list[str], classes: int) -> list[str]:
    """Return the wnids of the benchmark's classes, and raise a UserError if `wnids` are others."""
    if len(wnids) == 1000:
        return sorted(wnids[rank] for rank in np.random.RandomState(1993).permutation(1000)[:classes])
    if not len(wnids) == classes == 100:
        wanted = "1,000" if classes == 1000 else "1,000 (or the subset's own 100)"
        if train.is_file():
            raise UserError(
                f"{train} holds {len(wnids)} archives of classes, and ImageNet-{classes} needs {wanted}. "
                "Use the archive as it is distributed, with a <wnid>.tar for each class."
            )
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
