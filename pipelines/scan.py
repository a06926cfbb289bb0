"""Checking a scenario's files before training, to fingerprint them and to find those that cannot be read."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cpns.pipelines.archives import ArchivePaths
from cpns.pipelines.decode import (
    JPEG_END,
    PNG_END,
    UnreadableImages,
    convert_image_errors,
    file_size,
    open_file,
    open_picture,
    refuse_foreign,
    refuse_image,
    require_supported,
)
from cpns.pipelines.index import ImageSet, hash64
from cpns.pipelines.reading import decoding, thread_map
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")

FEW_FILES = 20_000  # so many take a few seconds to read
_SAMPLED_FILES = 4_000  # of a larger set, though never under two of each class in each split
_DEEP_FILES_DECODED = 256
_LARGE_FILE = 1_000_000  # bytes; a photo past the pixel limit has many more
_PIECES, _PIECE = 4, 2**16  # a digest covers so many evenly spread pieces, of so many bytes

FILE_RECORD = np.dtype([("label", "<i4"), ("key", "<u8"), ("size", "<i8"), ("digest", "<u8")])
FileRecords = NDArray[np.void]  # a FILE_RECORD for each image


class CheckLevel(IntEnum):
    """How thoroughly a file is checked. Each level includes those before it."""

    SIZE = 0  # the file is not opened
    ENDING = 1  # a JPEG or PNG is not cut short
    HEADER = 2  # also a PNG's checksums and the digest. Formats with no closing bytes are decoded
    PIXELS = 3


class FileCheck(NamedTuple):
    size: int = 0
    digest: int = 0  # 0 where none was taken
    is_deep: bool = False  # it has more than 8 bits a channel
    fault: str | None = None


@dataclass(frozen=True)
class ScanResult:
    records: dict[str, FileRecords]  # by split
    faults: dict[str, str]  # the causes, by path
    grey_bits: int | None  # how many the 16-bit grey files use, if there are any
    colour_bits: int | None = None  # and the 16-bit colour files


def scan_images(scenario: Scenario, own_images: bool) -> ScanResult:
    """Record and check every image. A user's images (`own_images`) are checked more than a benchmark's."""
    count = len(scenario.train) + len(scenario.test)
    sampled = count if count <= FEW_FILES else max(2, _SAMPLED_FILES // (2 * len(scenario.class_names)))
    if count > FEW_FILES and scenario.train.paths:
        log.info("Checking %s image files.", f"{count:,}")
    faults: dict[str, str] = {}
    records, deep = {}, []
    for split, images in scenario.splits.items():
        records[split], split_faults, split_deep = _scan_split(images, sampled, own_images)
        faults |= split_faults
        deep += split_deep
    if faults and count <= FEW_FILES:
        faults |= unreadable_files(scenario)
    if own_images and not faults:
        _warn_of_copies(records["train"], records["test"])
    for split_records in records.values():
        is_unpacked = split_records["label"] < scenario.unpacked_classes
        split_records["size"][is_unpacked] = split_records["digest"][is_unpacked] = 0
    return ScanResult(records, faults, *_used_bits(deep if own_images and not faults else []))


def _scan_split(
    images: ImageSet, sampled: int, own_images: bool
) -> tuple[FileRecords, dict[str, str], list[str]]:
    """Return the records, faults and 16-bit files of a split. `sampled` files a class get a digest."""
    records = np.zeros(len(images), FILE_RECORD)
    records["label"], records["key"] = images.labels, images.keys()
    if images.paths is None:
        assert images.pixels is not None
        records["digest"] = [hash64(pixels.tobytes()) for pixels in images.pixels]
        return records, {}, []
    opens_all = own_images or len(images) <= FEW_FILES
    levels = np.full(len(images), CheckLevel.ENDING if opens_all else CheckLevel.SIZE)
    for rows in images.rows_by_label().values():
        # The lowest keys, so that a sample of any size holds every smaller one.
        levels[rows[np.argsort(records["key"][rows])[:sampled]]] = CheckLevel.HEADER
    sizes, digests, faults, deep = records["size"], records["digest"], {}, []
    if isinstance(images.paths, ArchivePaths):
        sizes[:] = images.paths.extents[:, 1]  # its index has them, which spares a million calls
    rows = np.flatnonzero((levels > CheckLevel.SIZE) | (sizes == 0))
    for row, check in zip(rows.tolist(), _check_all(images.select(rows), levels[rows].tolist()), strict=True):
        sizes[row], digests[row] = check.size, check.digest
        if check.fault:
            faults[images.paths[row]] = check.fault
        if check.is_deep:
            deep.append(images.paths[row])
    return records, faults, deep


def unreadable_files(scenario: Scenario) -> dict[str, str]:
    """Decode every file, and return the cause for each path that fails."""
    faults: dict[str, str] = {}
    for images in scenario.splits.values():
        checks = zip(images.paths or (), _check_all(images, [CheckLevel.PIXELS] * len(images)), strict=True)
        faults |= {path: check.fault for path, check in checks if check.fault}
    return faults


def _check_all(images: ImageSet, levels: list[CheckLevel]) -> Iterator[FileCheck]:
    # Few files are shared out singly, so that all the readers wait at once.
    each = min(64, 1 + len(images) // 1000)
    return thread_map(lambda pair: check_file(*pair), zip(images.paths or (), levels, strict=False), each)


def check_file(path: str, level: CheckLevel) -> FileCheck:
    """Check a file. If it cannot be read, the result's `fault` says why."""
    try:
        refuse_foreign(path)
        with convert_image_errors(path):
            return _check(path, level)
    except UnreadableImages as error:
        is_broken_link = os.path.islink(path) and not os.path.exists(path)
        return FileCheck(fault="it is a broken link" if is_broken_link else error.causes[path])


def _check(path: str, level: CheckLevel) -> FileCheck:
    if level == CheckLevel.SIZE:
        return FileCheck(file_size(path) or refuse_image(path, "the file is empty"))
    with open_file(path) as file:
        size = file.seek(0, os.SEEK_END) or refuse_image(path, "the file is empty")
        file.seek(max(size - len(PNG_END), 0))
        closed = file.read().endswith((JPEG_END, PNG_END))
        if closed and level == CheckLevel.ENDING and size < _LARGE_FILE:
            return FileCheck(size)
        digest = _digest(file, size) if level >= CheckLevel.HEADER else 0
        picture = Image.open(file)
        require_supported(picture)
        # Pillow reads 16-bit colour as 8-bit RGB, and only its decoder's arguments tell.
        is_deep = picture.mode.startswith("I") or (picture.format != "BMP" and ";16" in str(picture.tile))
        # Only a decoder can tell a cut file from one with a trailer, such as a motion photo's video.
        in_doubt = not closed and (level >= CheckLevel.HEADER or picture.format in ("JPEG", "MPO", "PNG"))
        if in_doubt or level == CheckLevel.PIXELS or (level == CheckLevel.HEADER and not _verifies(picture)):
            picture = Image.open(file)
            picture.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            with decoding:
                picture.load()
    return FileCheck(size, digest, is_deep)


def _digest(file: IO[bytes], size: int) -> int:
    pieces, count = [], min(_PIECES, -(-size // _PIECE))
    for index in range(count):
        file.seek(index * (size - _PIECE) // (count - 1) if index else 0)
        pieces.append(file.read(_PIECE))
    return hash64(b"".join(pieces))


def _verifies(picture: Image.Image) -> bool:
    try:
        picture.verify()
    except Exception:  # the damage may be only in the metadata, so the caller tries to decode it
        return False
    return True


def _warn_of_copies(train: FileRecords, test: FileRecords) -> None:
    read = test["digest"][test["digest"] != 0]
    if copies := np.count_nonzero(np.isin(read, train["digest"])):
        log.warning(
            "%s of the %s test images%s are copies of training images, so accuracy will be too high.",
            *(f"{copies:,}", f"{len(read):,}", " that were sampled" if len(read) < len(test) else ""),
        )


def _used_bits(paths: list[str]) -> tuple[int | None, int | None]:
    """Return how many bits the 16-bit grey and colour files use. No header says that it is 10 to 14."""
    grey, colour = [], []
    for path in paths[:: 1 + len(paths) // _DEEP_FILES_DECODED]:
        with open_picture(path) as picture:
            if picture.mode.startswith("I"):
                grey.append(np.asarray(picture).max())
            else:
                colour.append(256 * int(np.asarray(picture.convert("RGB")).max()) + 255)
    return _bits(grey), _bits(colour)


def _bits(maxima: list[int]) -> int | None:
    return next((bits for bits in (8, 10, 12, 14) if max(maxima) < 2**bits), 16) if maxima else None
