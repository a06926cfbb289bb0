"""ImageNet-R and ImageNet-A, in the split into `train/` and `test/` that class-incremental papers share."""

from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.folders import class_folders, index_class_folders, refuse_unknown_classes
from cpns.pipelines.index import Dataset


def load_imagenet_r(root: Path) -> Dataset:
    return _load(root, "ImageNet-R")


def load_imagenet_a(root: Path) -> Dataset:
    return _load(root, "ImageNet-A")


def _load(root: Path, name: str) -> Dataset:
    # The archives unpack into a folder such as imagenet-r.
    base = next((path for path in (root, root / name.lower()) if (path / "train").is_dir()), root)
    train, test = base / "train", base / "test"
    if not (train.is_dir() and test.is_dir()):
        raise UserError(
            f"{root} does not hold {name} as train/<class>/ and test/<class>/. Its original release has no "
            "split, so get the papers' copy, which https://github.com/LAMDA-CL/LAMDA-PILOT links to. For a "
            "split of our own, which is not comparable with theirs, add data.dataset=folder."
        )
    names = class_folders(train)
    refuse_unknown_classes(test, class_folders(test), names)
    return Dataset(names, index_class_folders(train, names), index_class_folders(test, names))
