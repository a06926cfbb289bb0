"""scikit-learn's 8 × 8 digits, which need no download."""

from pathlib import Path

import numpy as np

from cpns.pipelines.index import Dataset, ImageSet


def load_digits(_root: Path) -> Dataset:
    from sklearn import datasets

    digits = datasets.load_digits()
    grey = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    images = ImageSet(digits.target.astype(np.int64), pixels=np.repeat(grey[..., None], 3, axis=-1))
    # Every fifth image of each class: a split that no library's random stream can change.
    held_out = np.zeros(len(images), dtype=bool)
    for digit in range(10):
        held_out[np.flatnonzero(images.labels == digit)[4::5]] = True
    return Dataset([str(digit) for digit in range(10)], *images.partition(held_out))
