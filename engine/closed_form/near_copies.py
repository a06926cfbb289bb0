"""Finds the photos that are near copies of each other: resized, recompressed, cropped, or frames of a burst.

Two photos are compared by the mean of two cosines, that of their perceptual hashes and that of their
features. The hash alone misses a burst that shakes, and the features alone join different photos of one kind.
Both are taken after subtracting the mean over the classes, so a background that all photos share counts for
nothing.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from cpns.engine.closed_form.calibration import class_means
from cpns.engine.models.numerics import l2_normalize
from cpns.engine.storage.migrations import HASH_BYTES
from cpns.pipelines.decode import open_picture, rgb_picture
from cpns.pipelines.index import ImageSet
from cpns.pipelines.reading import decoding, thread_map

_SIDE, _FREQUENCIES = 32, 12
# A crop or a shake flips the signs of the higher frequencies first, so they count for less.
_BIT_WEIGHTS = (1 + (np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES))).ravel() / 7) ** 4) ** -0.5

# Photos that reach the first similarity are copies, whatever their labels and however long their chain. The
# lower ones are sometimes reached by chance. They join photos of one class only, and only a few of those
# sure groups, since chance would otherwise chain a large class into one.
_SIMILARITIES, _MOST_JOINED = (0.75, 0.7, 0.65, 0.6, 0.56), 12
_LEAST_HASH_COSINE = 0.3
_BLOCK, _ROUNDS, _SORTING_BITS = 256, 32, 24


def perceptual_hash(picture: Image.Image) -> NDArray[np.uint8]:
    """Return the signs of the picture's lowest 12 × 12 frequencies, as `HASH_BYTES` bytes."""
    grey = picture.convert("L").resize((_SIDE, _SIDE), Image.Resampling.LANCZOS, reducing_gap=3)
    signs = dctn(np.asarray(grey, np.float64))[:_FREQUENCIES, :_FREQUENCIES] > 1e-6
    signs[0, 0] = True  # so that zeros can stand for an image that has no hash
    return np.packbits(signs)


def hash_images(images: ImageSet) -> NDArray[np.uint8]:
    """Return the perceptual hashes of the images, [n, HASH_BYTES]."""

    def of_row(row: int) -> NDArray[np.uint8]:
        if images.paths is None:
            assert images.pixels is not None
            return perceptual_hash(Image.fromarray(images.pixels[row]))
        with open_picture(images.paths[row]) as picture, decoding:
            picture.draft(
                None, (2 * _SIDE, 2 * _SIDE)
            )  # a JPEG is then decoded at up to an eighth of its size
            return perceptual_hash(rgb_picture(picture, images.conversion))

    hashes = thread_map(of_row, range(len(images)), min(64, 1 + len(images) // 1000))
    return np.array(list(hashes), np.uint8).reshape(-1, HASH_BYTES)


def find_groups(hashes: Tensor, features: Tensor, labels: Tensor, digests: Tensor) -> Tensor:
    """Return a number [n] for each photo that it shares with its near copies, and with equal files.

    The groups do not depend on the order of the photos or of the classes.
    """
    files = digests.unique(return_inverse=True)[1].numpy()
    rows = np.flatnonzero(hashes.any(1).numpy())
    if len(rows) < 2:
        return torch.from_numpy(files)
    rows = rows[files[rows].argsort(kind="stable")]
    _, first_rows, classes = np.unique(labels.numpy()[rows], return_index=True, return_inverse=True)
    signs = torch.from_numpy(np.unpackbits(hashes.numpy()[rows], axis=1) * _BIT_WEIGHTS.astype(np.float32))
    signs, features = (
        _centred(part, torch.from_numpy(classes)) for part in (signs, l2_normalize(features[rows]))
    )

    levels = [files] * len(_SIMILARITIES)
    for pairs, similarity in _similar_pairs(signs, features, first_rows[classes]):
        is_one_class = classes[pairs[0]] == classes[pairs[1]]
        for level, least in enumerate(_SIMILARITIES):
            linked = (similarity >= _SIMILARITIES[0]) | (is_one_class & (similarity >= least))
            levels[level] = _joined(levels[level], rows[pairs[:, linked]])

    groups = sure = levels[0]
    one_row_of_each = np.unique(sure, return_index=True)[1]
    for level, looser in enumerate(levels[1:], 1):
        is_small = np.bincount(looser[one_row_of_each])[looser] <= _MOST_JOINED
        groups = np.where(is_small, level * len(files) + looser, groups)
    return torch.from_numpy(np.unique(groups, return_inverse=True)[1])


def _centred(rows: Tensor, classes: Tensor) -> Tensor:
    """Subtract the mean of the class means, which no single long burst can dominate, and normalise."""
    means = class_means(rows, classes)
    return l2_normalize(rows - means.mean(0).float())


def _similar_pairs(
    signs: Tensor, features: Tensor, class_keys: NDArray[np.intp]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """Yield similar pairs of rows [2, k] and their similarities [k], in a time that is linear in the rows.

    Each round sorts the photos by the side on which they lie of some random planes, which brings similar ones
    together (Charikar, 2002), and compares only those within a block. Every other round sorts by class first.
    """
    both, random = torch.cat([signs, features], 1), np.random.default_rng(0)
    for turn in range(_ROUNDS if len(both) > _BLOCK else 1):
        planes = torch.from_numpy(random.standard_normal((both.shape[1], _SORTING_BITS), np.float32))
        codes = (both @ planes > 0).numpy() @ (1 << np.arange(_SORTING_BITS))
        order = torch.from_numpy(np.lexsort((codes, class_keys * (turn % 2))))
        pairs, similarities = [], []
        for block in order.roll(turn * _BLOCK // _ROUNDS).split(_BLOCK):
            by_hash, by_features = ((part := whole[block]) @ part.T for whole in (signs, features))
            mean = ((by_hash + by_features) / 2).numpy()
            first, second = np.nonzero((mean >= _SIMILARITIES[-1]) & (by_hash.numpy() >= _LEAST_HASH_COSINE))
            first, second = first[first < second], second[first < second]
            pairs.append(block.numpy()[np.stack([first, second])])
            similarities.append(mean[first, second])
        yield np.concatenate(pairs, 1), np.concatenate(similarities)


def _joined(groups: NDArray[np.int64], pairs: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the groups after joining those of each pair of rows."""
    first, second = groups[pairs]
    new = first != second
    links = coo_array((np.ones(new.sum(), bool), (first[new], second[new])), shape=(len(groups),) * 2)
    return connected_components(links, directed=False)[1][groups].astype(np.int64)
