"""Checking one image file: its size, a digest of its content, and whether it can be read."""

import os
from enum import IntEnum
from typing import IO, NamedTuple

from PIL import Image

from cpns.pipelines.decode import (
    JPEG_END,
    PNG_END,
    UnreadableImages,
    convert_image_errors,
    file_size,
    open_file,
    refuse_foreign,
    refuse_image,
    require_supported,
)
from cpns.pipelines.index import hash64
from cpns.pipelines.reading import decoding

_LARGE_FILE = 1_000_000  # bytes; a photo past the pixel limit has many more
_PIECES, _PIECE = 4, 2**16  # a digest covers so many evenly spread pieces, of so many bytes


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
