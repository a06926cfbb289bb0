"""Public datasets whose split is in text files. `dataset=folder` knows each by one of those files."""

from collections.abc import Callable, Iterable
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.cub import load_cub200
from cpns.pipelines.datasets.folders import (
    class_folders,
    index_class_folders,
    pack_listed,
    require_training_images,
)
from cpns.pipelines.datasets.label_files import read_lines, read_pairs
from cpns.pipelines.index import Dataset, ImageSet


def _load_tiny_imagenet(root: Path) -> Dataset:
    """Its `test` has no labels."""
    names, labels = class_folders(root / "train"), root / "val/val_annotations.txt"
    pairs = ((file, rest.split()[0]) for file, rest in read_pairs(labels, "<file> <class> <box>").items())
    return Dataset(
        names, index_class_folders(root / "train", names), _pack(root / "val/images", names, pairs)
    )


def _load_food101(root: Path) -> Dataset:
    names = class_folders(root / "images")
    train, test = (
        _pack(
            root / "images", names, ((f"{line}.jpg", line.partition("/")[0]) for _, line in read_lines(path))
        )
        for path in (root / "meta/train.txt", root / "meta/test.txt")
    )
    return require_training_images(Dataset(names, train, test), root)


def _pack(folder: Path, names: list[str], pairs: Iterable[tuple[str, str]]) -> ImageSet:
    groups: dict[str, list[str]] = {name: [] for name in names}
    for file, name in pairs:
        if name not in groups:
            raise UserError(f"{folder / file} is listed in the class {name}, which has no folder.")
        groups[name].append(file)
    return pack_listed(folder, groups.values())


_READERS = {
    "val/val_annotations.txt": _load_tiny_imagenet,
    "meta/train.txt": _load_food101,
    "train_test_split.txt": load_cub200,
}


def public_reader(root: Path) -> Callable[[Path], Dataset] | None:
    found = (reader for file, reader in _READERS.items() if (root / file).is_file())
    # Class folders that somebody has made from one of them often keep its text files.
    return next(found, None) if (root / "images").is_dir() or (root / "val/images").is_dir() else None
