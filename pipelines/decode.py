"""From a file to an RGB picture. Every loader follows this definition."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cpns.configs.errors import UserError
from cpns.pipelines.index import ImageSet

JPEG_END = b"\xff\xd9"
PNG_END = b"IEND\xaeB`\x82"
# Photos that Pillow cannot read. Of some raw files it would read the thumbnail without a word.
FOREIGN_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw"),
    *(".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".exr", ".dcm"),
)

MAX_PIXELS = 210_000_000  # a phone's 200-megapixel mode gives up to 16,384 × 12,288
# Pillow's own guard, which is set for a whole process, would warn from 89 million and refuse from 179.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("error", category=Image.DecompressionBombWarning)


def refuse_image(path: str, cause: str) -> NoReturn:
    raise UserError(f"Cannot read the image {path}: {cause}. Replace the file or remove it.") from None


def refuse_foreign(path: str) -> None:
    if path.lower().endswith(FOREIGN_SUFFIXES):
        raise UserError(
            f"Cannot read the image {path}: Pillow does not decode {path.rpartition('.')[2].upper()} files. "
            "Convert such files to JPEG or PNG, and move the originals out of the folder."
        )


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        refuse_image(path, error.strerror or str(error))


@contextmanager
def naming_faults(path: str) -> Iterator[None]:
    """Turn whatever Pillow raises into a UserError that names the file."""
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UserError(
            f"The image {path} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down or remove it."
        ) from None
    except UnidentifiedImageError:
        refuse_image(path, "it is damaged, or in no format that Pillow reads")
    except Exception as error:  # Pillow's decoders report damage with many kinds of exception
        refuse_image(path, getattr(error, "strerror", None) or str(error).rstrip(".") or repr(error))


def require_supported(picture: Image.Image) -> None:
    """Judge a picture by its header alone. For use under `naming_faults`."""
    if picture.width * picture.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if picture.mode == "F":  # `convert` would turn the usual range, 0 to 1, black
        raise ValueError("its pixels are floating-point numbers, not 8 or 16 bits")


def decode(encoded: bytes, path: str, honour_exif: bool) -> Image.Image:
    """The RGB picture in a file's bytes, whatever the file's name says. `path` is for messages."""
    refuse_foreign(path)
    if not encoded:
        refuse_image(path, "the file is empty")
    with naming_faults(path):
        return rgb_picture(Image.open(io.BytesIO(encoded)), honour_exif)


def rgb_picture(picture: Image.Image, honour_exif: bool) -> Image.Image:
    """What an opened picture shows, in 8-bit RGB. The argument is loaded, and otherwise left as it is."""
    require_supported(picture)
    picture.load()
    if honour_exif and not is_upright(picture):
        picture = ImageOps.exif_transpose(picture)
    return _to_rgb(picture)


def is_upright(picture: Image.Image) -> bool:
    return picture.getexif().get(ExifTags.Base.Orientation) not in range(2, 9)


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        # 16-bit grey, which `convert` would clip at 255 and so turn white.
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    elif picture.mode == "P":
        picture = picture.convert("RGBA")  # the direct conversion warns about transparent palettes
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def load_picture(images: ImageSet, row: int, encoded: bytes | None = None) -> Image.Image:
    """`encoded` is the file's content, if that has been read already."""
    if images.pixels is not None:
        return Image.fromarray(images.pixels[row])
    assert images.paths is not None
    path = images.paths[row]
    return decode(read_file(path) if encoded is None else encoded, path, images.honour_exif)


def require_size(images: ImageSet, row: int, shape: tuple[int, ...], size: int) -> None:
    """Pad-and-crop never resizes, so an image of `shape` (height, width) must be the size of its views."""
    if shape != (size, size):
        name = "Each image" if images.paths is None else images.paths[row]
        raise UserError(
            f"{name} is {shape[1]}×{shape[0]} pixels, but the 'pad' crop takes only {size}×{size}. "
            "Set the image size to the data's, or use the 'resized' crop."
        )
