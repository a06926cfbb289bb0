"""Public datasets whose split is in text files, by which `dataset=folder` recognises them."""

from collections.abc import Callable
from pathlib import Path

from cpns.pipelines.datasets.cub import load_cub200
from cpns.pipelines.datasets.folders import (
    class_folders,
    index_class_folders,
    index_listed,
    without_missing,
)
from cpns.pipelines.datasets.label_files import read_lines, read_mapping, read_text
from cpns.pipelines.decode import is_image
from cpns.pipelines.index import Dataset


def _load_tiny_imagenet(root: Path) -> Dataset:
    """Load Tiny ImageNet. It is scored on `val`, because its `test` has no labels."""
    names, labels = class_folders(root / "train"), root / "val/val_annotations.txt"
    pairs = [(file, rest.split()[0]) for file, rest in read_mapping(labels, "<file> <class> <box>").items()]
    train = index_class_folders(root / "train", names)
    test = index_listed(root / "val/images", names, pairs)
    return without_missing(Dataset(names, train, test, test_name="val"), root)


def _load_food101(root: Path) -> Dataset:
    names, splits = class_folders(root / "images"), []
    for split in ("train", "test"):
        pairs = [
            (f"{line}.jpg", line.partition("/")[0]) for _, line in read_lines(root / f"meta/{split}.txt")
        ]
        splits.append(index_listed(root / "images", names, pairs))
    return without_missing(Dataset(names, *splits), root)


_READERS = {
    ("val/val_annotations.txt",): _load_tiny_imagenet,
    ("meta/train.txt", "meta/test.txt"): _load_food101,
    ("train_test_split.txt", "images.txt"): load_cub200,
}


def public_reader(root: Path) -> Callable[[Path], Dataset] | None:
    """Return the function that loads the public dataset in `root`, if there is one."""
    found = (reader for files, reader in _READERS.items() if all((root / file).is_file() for file in files))
    if (listed := root / "meta/train.txt").is_file() and any(map(is_image, read_text(listed)[:500].split())):
        return None  # an ordinary list of files. Food-101's has neither suffixes nor labels
    # Class folders that somebody has made from one of them often keep its text files.
    return next(found, None) if (root / "images").is_dir() or (root / "val/images").is_dir() else None
