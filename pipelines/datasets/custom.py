"""A dataset that is listed by a user's class, which `data._target_` names."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cpns.configs.errors import UserError
from cpns.configs.targets import instantiate
from cpns.pipelines.datasets.copies import with_test_split
from cpns.pipelines.datasets.names import order_classes
from cpns.pipelines.index import Dataset, ImageSet, hash64, name_list, nfc


class CustomDataset(ABC):
    """Base class for a user's dataset. It must list the same images in every process.

    Its constructor receives the entries of `data.options` as keywords.
    """

    @abstractmethod
    def samples(self, root: Path, split: str) -> Iterable[tuple[Any, Any]]:
        """Yield pairs of an image and its class's name, for the split "train" or "test".

        The images are all paths, or all uint8 arrays of one shape: [height, width, 3] or [height, width].
        """


def load_custom(root: Path, target: str, options: dict[str, Any], legacy: bool = False) -> Dataset:
    dataset = instantiate("data", target, CustomDataset, **options)
    train, test = (
        [(image, nfc(str(name))) for image, name in dataset.samples(root, split)]
        for split in ("train", "test")
    )
    names = order_classes({name for _, name in train})
    if not (train and test):
        raise UserError(f"{target} gives no {'test' if train else 'training'} image.")
    if unknown := sorted({name for _, name in test} - set(names)):
        raise UserError(f"{target} gives test classes that its training images lack: {name_list(unknown)}.")
    if _is_path(train[0][0]) != _is_path(test[0][0]):
        raise UserError(f"{target} must give paths in both splits, or arrays in both.")
    splits = _image_set(train, names, target), _image_set(test, names, target)
    return with_test_split(names, *splits, "test", legacy)


def _is_path(image: Any) -> bool:
    return isinstance(image, str | os.PathLike)


def _image_set(samples: list[tuple[Any, str]], names: list[str], target: str) -> ImageSet:
    label_of = {name: label for label, name in enumerate(names)}
    labels = np.array([label_of[name] for _, name in samples], np.int64)
    if all(_is_path(image) for image, _ in samples):
        keys, uses = [], Counter[tuple[str, str]]()
        for path, name in samples:  # by file name, since we cannot tell which part of a path moves
            uses[known_by := (name, os.path.basename(path))] += 1
            keys.append(hash64(ascii((known_by, uses[known_by])).encode()))
        paths = [os.path.abspath(path) for path, _ in samples]
        return ImageSet(labels, paths, given_keys=np.array(keys, np.uint64))
    arrays = [np.asarray(image) for image, _ in samples]
    kinds = sorted({f"{array.dtype} {list(array.shape)}" for array in arrays})
    is_picture = arrays[0].dtype == np.uint8 and arrays[0].ndim >= 2 and arrays[0].shape[2:] in ((), (3,))
    if len(kinds) > 1 or not is_picture:
        raise UserError(
            f"{target} gives images of {name_list(kinds)}. They must all be paths, or all uint8 arrays "
            "of one shape, [height, width, 3] or [height, width]."
        )
    pixels = np.stack(arrays)
    return ImageSet(labels, pixels=pixels if pixels.ndim == 4 else pixels[..., None].repeat(3, axis=3))
