"""Datasets that are only listed, whose files hold a number in place of an image."""

import csv
import io
from pathlib import Path

from cpns.configs.schema import DataSettings
from cpns.pipelines.datasets.image_folder import load_folder


def put(root, name, content):
    """Listing decodes nothing, so a file's text can say which image it is."""
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(str(content).encode())
    return path


def csv_text(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def read(root, **settings):
    dataset = load_folder(root, settings=DataSettings(**settings)) if settings else load_folder(root)
    splits = {"train": dataset.train, "test": dataset.test}
    return sorted(
        (int(Path(path).read_text()), dataset.class_names[label], split if dataset.has_test_split else "")
        for split, images in splits.items()
        for path, label in zip(images.paths, images.labels, strict=True)
    )


def examples(names=("ant", "bee", "cat"), train=4, test=2):
    pairs = [(name, split) for name in names for split in ["train"] * train + ["test"] * test]
    return [(number, *pair) for number, pair in enumerate(pairs)]


def place(root, rows, pattern, train="train", test="test"):
    """Write the images, and return the rows with each one's path in place of its number."""
    paths = [pattern.format(n=n, c=name, s=train if split == "train" else test) for n, name, split in rows]
    for path, row in zip(paths, rows, strict=True):
        put(root, path, row[0])
    return [(path, *row[1:]) for path, row in zip(paths, rows, strict=True)]


ROWS = examples()
TRAINING = [row for row in ROWS if row[2] == "train"]
