"""From a file to an RGB picture. Every loader follows this definition."""

import io
from typing import NoReturn

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cpns.pipelines.errors import UserError
from cpns.pipelines.index import ImageSet

JPEG_END = b"\xff\xd9"
PNG_END = b"IEND\xaeB`\x82"


def refuse_image(path: str, cause: str) -> NoReturn:
    raise UserError(f"Cannot read the image {path}: {cause}. Replace the file or remove it.") from None


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        refuse_image(path, error.strerror or str(error))


def decode(encoded: bytes, path: str, honour_exif: bool) -> Image.Image:
    """The RGB picture in a file's bytes, whatever the file's name says. `path` is for messages."""
    try:
        picture: Image.Image = Image.open(io.BytesIO(encoded))
        picture.load()
        if honour_exif:
            ImageOps.exif_transpose(picture, in_place=True)
        return _to_rgb(picture)
    except UnidentifiedImageError:
        refuse_image(path, "it is in no known image format" if encoded else "the file is empty")
    except Exception as error:  # Pillow's decoders report damage with many kinds of exception
        refuse_image(path, str(error).rstrip("."))


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        # 16-bit grey, which `convert` would clip at 255 and so turn white.
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    elif picture.mode == "P":
        picture = picture.convert("RGBA")  # the direct conversion warns about transparent palettes
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def load_picture(images: ImageSet, row: int) -> Image.Image:
    if images.pixels is not None:
        return Image.fromarray(images.pixels[row])
    assert images.paths is not None
    path = images.paths[row]
    return decode(read_file(path), path, images.honour_exif)


def require_size(images: ImageSet, row: int, shape: tuple[int, ...], size: int) -> None:
    """Pad-and-crop never resizes, so an image of `shape` (height, width) must be the size of its views."""
    if shape != (size, size):
        name = "Each image" if images.paths is None else images.paths[row]
        raise UserError(
            f"{name} is {shape[1]}×{shape[0]} pixels, but the 'pad' crop takes only {size}×{size}. "
            "Set the image size to the data's, or use the 'resized' crop."
        )
