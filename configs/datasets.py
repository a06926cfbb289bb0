"""The datasets that `dataset=` chooses from, and the settings that each brings.

To add one, write a function in `pipelines/datasets/` that reads it, and give it an entry in `DATASETS`.
"""

import os
from pathlib import Path
from typing import NamedTuple

from cpns.configs.about import About
from cpns.configs.schema import AugmentSettings

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json")  # a `data.root` with one of these is a table


class Size(NamedTuple):
    classes: int
    train: int | None  # images; None where we have not counted them
    test: int


class Entry(NamedTuple):
    """Describes one dataset without importing its reader. The defaults suit photos."""

    reader: str | None  # `module.function` in `pipelines/datasets/`, from `data.root` to a `Dataset`
    image_size: int = 224
    augment: AugmentSettings = AugmentSettings()
    stem: str = "standard"
    exemplars: int = 2000
    splits: tuple[str, ...] = ()  # published ones, in configs/split/. With any, it gets presets
    weights: tuple[str, ...] = ("random", "pretrained")  # it has presets for methods that start from these
    official: Size | None = None  # of a benchmark, so that no other data is reported under its name
    reads_files: bool = True
    about: About = About()


DATASETS = {
    "cifar100": Entry(
        "cifar.load_cifar100",
        image_size=32,
        augment=AugmentSettings(
            crop="pad",
            padding=4,
            autoaugment="cifar10",
            cutout=16,
            mean=[0.5071, 0.4867, 0.4408],
            std=[0.2675, 0.2565, 0.2761],
        ),
        stem="small",
        splits=("10-10", "50-10", "50-5", "50-2", "5-5"),
        official=Size(100, 50_000, 10_000),
        about=About("CIFAR-100", "100 classes of 32 × 32 pictures", "Krizhevsky, 2009"),
    ),
    "cub200": Entry(
        "cub.load_cub200",
        splits=("100-20", "20-20", "10-10"),
        official=Size(200, 5_994, 5_794),
        about=About("CUB-200", "200 species of birds, in the official split", "Wah et al., 2011"),
    ),
    "custom": Entry(
        None, about=About(summary="a class of your own, named by data._target_")
    ),  # read by the class that `data._target_` names
    "digits": Entry(
        "digits.load_digits",
        image_size=8,
        augment=AugmentSettings(
            crop="pad",
            padding=1,
            flip=False,
            brightness=0.25,
            autoaugment="none",
            cutout=2,
            mean=[0.3] * 3,
            std=[0.38] * 3,
        ),
        stem="small",
        reads_files=False,
        about=About("Digits", "scikit-learn's 8 × 8 digits, for trying things out", "Alpaydin and Kaynak"),
    ),
    "folder": Entry(
        "image_folder.load_folder", about=About(summary="your own images, in folders or listed in a table")
    ),
    "imagenet100": Entry(
        "imagenet.load_imagenet100",
        splits=("10-10", "50-10", "50-5", "50-2"),
        weights=("random",),  # the usual pretrained backbones have learnt these very classes
        official=Size(100, None, 5_000),
        about=About("ImageNet-100", "100 of ImageNet's classes, drawn with seed 1993", "Deng et al., 2009"),
    ),
    "imagenet1k": Entry(
        "imagenet.load_imagenet",
        exemplars=20_000,
        splits=("100-100", "500-100", "500-50", "500-20"),
        weights=("random",),
        official=Size(1000, 1_281_167, 50_000),
        about=About("ImageNet-1000", "all 1,000 classes of ILSVRC 2012", "Deng et al., 2009"),
    ),
    "imagenet_a": Entry(
        "imagenet_shifted.load_imagenet_a",
        splits=("20-20", "10-10", "100-20"),
        weights=("pretrained",),
        official=Size(200, 5_981, 1_519),
        about=About(
            "ImageNet-A", "200 classes of photos that fool ImageNet's models", "Hendrycks et al., 2021"
        ),
    ),
    "imagenet_r": Entry(
        "imagenet_shifted.load_imagenet_r",
        splits=("20-20", "10-10", "5-5", "100-20"),
        weights=("pretrained",),
        official=Size(200, 24_000, 6_000),
        about=About(
            "ImageNet-R", "200 classes as art, cartoons and other renditions", "Hendrycks et al., 2021"
        ),
    ),
}
BENCHMARKS = [name for name, entry in DATASETS.items() if entry.splits]


def dataset_root(dataset: str, root: str | None) -> Path:
    """Return `data.root`, or where the dataset is looked for without it."""
    # Unlike `Path.expanduser`, this leaves `~photos` as it is where there is no such user.
    return Path(os.path.expanduser(root or os.path.join(os.environ.get("CPNS_DATA", "data"), dataset)))
