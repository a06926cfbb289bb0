"""The faults of image files that show before training, without decoding every file."""

import os
from collections.abc import Sequence
from functools import partial

from PIL import Image

from cpns.pipelines.decode import JPEG_END, PNG_END, naming_faults, require_supported
from cpns.pipelines.reading import decoding, in_threads

FEW_FILES = 20_000  # so many take a second or two
_LARGE_FILE = 1_000_000  # bytes; a photo past the pixel limit has many more


def screen_files(paths: Sequence[str], thorough: bool) -> None:
    """Name the first file that is cut short, is no image, or is past the pixel limit.

    A small file with the closing bytes of a JPEG or a PNG passes unless `thorough`, which reads every
    header and decodes the formats that have no such bytes.
    """
    # Few files are shared out singly, so that all the readers wait at once.
    for _ in in_threads(partial(_screen, thorough=thorough), paths, each=min(64, 1 + len(paths) // 1000)):
        pass


def _screen(path: str, thorough: bool) -> None:
    with naming_faults(path), open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - len(PNG_END), 0))
        closed = file.read().endswith((JPEG_END, PNG_END))
        if closed and not thorough and size < _LARGE_FILE:
            return
        picture = Image.open(file)
        require_supported(picture)
        # Only a decoder can tell a cut file from one with a trailer, such as a motion photo's video.
        if not closed and (thorough or picture.format in ("JPEG", "MPO", "PNG")):
            picture.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            with decoding:
                picture.load()
