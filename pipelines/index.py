"""A dataset as an index: which images there are, and the class of each."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Fit = Callable[[Image.Image], Image.Image]  # brings a converted picture to a model's size


def nfc(name: str) -> str:
    """Normalise a name's Unicode, because macOS may store é as e and a combining accent."""
    return unicodedata.normalize("NFC", name)


def hash64(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _hash_names(names: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter((hash64(os.fsencode(nfc(name))) for name in names), np.uint64)


def rows_by_label(labels: NDArray[np.integer]) -> dict[int, NDArray[np.intp]]:
    """Return the rows of each label, in rising order. It sorts once instead of passing over each class."""
    rows = np.argsort(labels, kind="stable")
    occurring, starts = np.unique(labels[rows], return_index=True)
    return dict(zip(occurring.tolist(), np.split(rows, starts)[1:], strict=True))


def name_list(names: Sequence[str], shown: int = 3) -> str:
    """Join the first few names for a message, and count the rest."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(name if name.isprintable() else repr(name) for name in names[:shown]) + rest


def line_list(heading: str, lines: Sequence[str], shown: int) -> str:
    """Put the first lines below a heading, and count the rest."""
    rest = [f"and {len(lines) - shown:,} more"] if len(lines) > shown else []
    return "\n  ".join([heading, *lines[:shown], *rest])


@dataclass(frozen=True, eq=False)
class PackedPaths(Sequence[str]):
    """A sequence of file paths, stored in one buffer.

    A list of a million strings is several times larger, and every forked worker would copy it page by
    page, because reading a string writes its reference count.
    """

    prefix: str
    buffer: bytes
    spans: NDArray[np.int64]  # [N, 2]: where each name starts and ends in `buffer`

    @classmethod
    def pack(cls, folder: os.PathLike[str], groups: Iterable[Sequence[str]]) -> "PackedPaths":
        """Pack names that are relative to `folder`, holding only one group of strings at a time."""
        chunks, lengths = [], [np.zeros(1, np.int64)]
        for group in groups:
            encoded = [os.fsencode(name) for name in group]
            chunks.append(b"".join(encoded))
            lengths.append(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        edges = np.concatenate(lengths).cumsum()
        prefix = os.path.join(os.path.abspath(folder), "")
        return cls(prefix, b"".join(chunks), np.stack([edges[:-1], edges[1:]], axis=1))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: Any) -> Any:
        """Return one path for an integer, and a `PackedPaths` on the same buffer for a slice or an array."""
        spans = self.spans[rows]
        if spans.ndim == 2:
            return PackedPaths(self.prefix, self.buffer, spans)
        return self.prefix + os.fsdecode(self.buffer[spans[0] : spans[1]])

    def names(self) -> Iterable[str]:
        """Yield the paths without their common prefix."""
        for block in np.array_split(self.spans, 1 + len(self) // 10_000):
            yield from (os.fsdecode(self.buffer[start:end]) for start, end in block.tolist())

    def __repr__(self) -> str:
        return f"<{len(self)} paths under {self.prefix}>"


@dataclass(frozen=True)
class Conversion:
    """How a file's picture becomes 8-bit RGB. The defaults are those of the benchmarks' papers."""

    honour_exif: bool = False
    transparency: str = "drop"
    bit_depth: int = 16  # the bits that a 16-bit grey file uses


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Labelled images, held either as files or as one array of pixels."""

    labels: NDArray[np.int64]  # [N]
    paths: Sequence[str] | None = None
    pixels: NDArray[np.uint8] | None = None  # [N, H, W, 3]
    conversion: Conversion = Conversion()
    fit: Fit | None = None
    given_keys: NDArray[np.uint64] | None = None  # [N], where the paths alone do not give the `keys`

    def __post_init__(self) -> None:
        lengths = [len(source) for source in (self.paths, self.pixels) if source is not None]
        if lengths != [len(self.labels)]:
            raise ValueError("An ImageSet takes either paths or pixels, one for each label.")

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, ids: Sequence[int] | NDArray[np.integer]) -> "ImageSet":
        """Return the subset with the rows `ids`, in that order."""
        rows = np.asarray(ids, dtype=np.int64)
        paths = self.paths
        if isinstance(paths, PackedPaths):
            paths = paths[rows]
        elif paths is not None:
            paths = [paths[row] for row in rows.tolist()]
        pixels = None if self.pixels is None else self.pixels[rows]
        keys = None if self.given_keys is None else self.given_keys[rows]
        return replace(self, labels=self.labels[rows], paths=paths, pixels=pixels, given_keys=keys)

    def keys(self) -> NDArray[np.uint64]:
        """Return an id for each image that survives moving the dataset: a hash of its name, or its row.

        Images without names are numbered within their class.
        """
        if self.given_keys is not None:
            return self.given_keys
        if isinstance(self.paths, PackedPaths):
            return _hash_names(self.paths.names())
        positions = np.zeros(len(self), np.uint64)
        for rows in self.rows_by_label().values():
            positions[rows] = np.arange(len(rows))
        return positions

    def keys_in_other_layout(self, class_names: Sequence[str]) -> NDArray[np.uint64]:
        """Return the keys that images in class folders would have in one flat folder, and the reverse.

        ImageNet's validation images are kept in either way, and its archive is flat.
        """
        if self.given_keys is not None or not isinstance(self.paths, PackedPaths):
            return self.keys()
        names = (
            name.rpartition("/")[2] if "/" in name else f"{class_names[label]}/{name}"
            for name, label in zip(self.paths.names(), self.labels.tolist(), strict=True)
        )
        return _hash_names(names)

    def rows_by_label(self) -> dict[int, NDArray[np.intp]]:
        return rows_by_label(self.labels)

    def distinct_rows(self, originals: NDArray[np.intp]) -> dict[int, NDArray[np.intp]]:
        """Return each label's rows that a split may hold out: the first of each image's copies.

        `originals` has one number for all copies. An image with copies in two classes is never held out.
        """
        _, first, group = np.unique(originals, return_index=True, return_inverse=True)
        rows = np.sort(np.delete(first, group[self.labels != self.labels[first[group]]]))
        return {label: rows[places] for label, places in rows_by_label(self.labels[rows]).items()}

    def partition(self, held: NDArray[np.bool_]) -> tuple["ImageSet", "ImageSet"]:
        """Split the set into the rows where `held` is false, and those where it is true."""
        return self.select(np.flatnonzero(~held)), self.select(np.flatnonzero(held))


@dataclass(frozen=True)
class Dataset:
    class_names: list[str]  # in the dataset's native order; labels index this list
    train: ImageSet
    test: ImageSet
    has_test_split: bool = field(default=True, kw_only=True)  # False if `test` was held out of `train`
    test_name: str = field(default="test", kw_only=True)  # "val" if the user's validation split is scored
    # [training images]: copies of one image share a number. None where they were not looked for.
    originals: NDArray[np.intp] | None = field(default=None, kw_only=True)
    missing: Sequence[str] = field(default=(), kw_only=True)  # files that a public dataset lists and lacks
