"""Decoding tens of thousands of tiny PNG files, where Pillow's cost per file far exceeds that per pixel."""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cpns.pipelines.decode import PNG_END


def scanlines(encoded: bytes, size: int) -> bytes | None:
    """The filtered rows of an intact, untagged 8-bit RGB PNG of `size` × `size`; None for any other file."""
    header = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sIIBBBBB", 13, b"IHDR", size, size, 8, 2, 0, 0, 0)
    if not (encoded.startswith(header) and encoded.endswith(PNG_END)):
        return None
    chunks, position = [], len(header) + 4
    while position + 8 <= len(encoded):
        length, kind = struct.unpack_from(">I4s", encoded, position)
        if kind == b"IDAT":
            chunks.append(encoded[position + 8 : position + 8 + length])
        elif kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):  # any of these can hold an orientation
            return None
        position += length + 12
    stride = 1 + 3 * size  # a row starts with the number of its filter, 0 to 4
    try:
        rows = zlib.decompressobj().decompress(b"".join(chunks), size * stride + 1)
    except zlib.error:
        return None
    return rows if len(rows) == size * stride and max(rows[::stride]) <= 4 else None


def unfilter(images: list[bytes], size: int) -> NDArray[np.uint8]:
    """Pixels [n, size, size, 3] from `scanlines`, decoded by Pillow as one tall image."""
    black_row = bytes(1 + 3 * size)  # what the filters take to lie above an image's first row
    stream = zlib.compress(black_row + black_row.join(images), level=0)
    tall = Image.frombytes("RGB", (size, len(images) * (size + 1)), stream, "zip", "RGB")
    return np.asarray(tall).reshape(len(images), size + 1, size, 3)[:, 1:]
