"""From a file to an RGB picture. Every loader follows this definition."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NoReturn

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from cpns.configs.errors import UserError
from cpns.pipelines.archives import MemberPath
from cpns.pipelines.index import Conversion, ImageSet

JPEG_END = b"\xff\xd9"
PNG_END = b"IEND\xaeB`\x82"
# Photos that Pillow cannot read. Of some raw files it would read the thumbnail without a word.
FOREIGN_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw"),
    *(".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".exr", ".dcm"),
)

MAX_PIXELS = 210_000_000  # a phone's 200-megapixel mode gives up to 16,384 × 12,288
_MOST_METADATA = 2**28  # bytes of a PNG's text or colour profile, unpacked
_FILES_NAMED = 1000

# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on a mistyped one.
_TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))
_GROUNDS = (255, 128, 0)  # grey levels, the preferred first


class UnreadableImages(UserError):
    def __init__(self, causes: dict[str, str]) -> None:
        """`causes` is by path."""
        super().__init__(causes)
        self.causes = causes

    def __str__(self) -> str:
        lines = [f"{path}: {cause}" for path, cause in self.causes.items()]
        rest = [f"and {len(lines) - _FILES_NAMED:,} more"] if len(lines) > _FILES_NAMED else []
        if all(isinstance(path, MemberPath) for path in self.causes):
            heading = "Cannot read these images. Download or copy their archive again."
            return "\n  ".join([heading, *lines[:_FILES_NAMED], *rest])
        if len(lines) == 1:
            return f"Cannot read the image {lines[0]}. Replace the file, or move it out of its folder."
        heading = f"Cannot read {len(lines):,} images. Replace them, or move them out of their folders."
        return "\n  ".join([heading, *lines[:_FILES_NAMED], *rest])


@contextmanager
def pillow_limits() -> Iterator[None]:
    """For as long as a command runs. Pillow has them only for a whole process, which may be somebody else's.

    Its own refuse a phone's largest photos and an editor's long XMP, and it warns of every odd EXIF block.
    """
    before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MOST_METADATA
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = before


def refuse_image(path: str, cause: str) -> NoReturn:
    raise UnreadableImages({path: cause}) from None


def refuse_foreign(path: str) -> None:
    if path.lower().endswith(FOREIGN_SUFFIXES):
        kind = path.rpartition(".")[2].upper()
        refuse_image(path, f"Pillow does not decode {kind} files. Convert it to JPEG or PNG")


def open_file(path: str) -> IO[bytes]:
    """Open an image's file, on disk or in an archive, for reading."""
    return io.BytesIO(path.read()) if isinstance(path, MemberPath) else open(path, "rb")


def file_size(path: str) -> int:
    return path.size if isinstance(path, MemberPath) else os.stat(path).st_size


def read_file(path: str) -> bytes:
    try:
        if isinstance(path, MemberPath):
            return path.read()
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        refuse_image(path, error.strerror or str(error))


@contextmanager
def reporting_unreadable(path: str) -> Iterator[None]:
    """Turn whatever Pillow raises into a UserError that names the file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        refuse_image(path, f"it has more than the limit of {MAX_PIXELS:,} pixels")
    except UnidentifiedImageError:
        refuse_image(path, "it is damaged, or in no format that Pillow reads")
    except Exception as error:  # Pillow's decoders report damage with many kinds of exception
        refuse_image(path, getattr(error, "strerror", None) or str(error).rstrip(".") or repr(error))


@contextmanager
def open_picture(path: str) -> Iterator[Image.Image]:
    """`Image.open` for a file on disk or in an archive. Faults in the block become UserErrors."""
    with reporting_unreadable(path), open_file(path) as file, Image.open(file) as picture:
        picture.filename = path  # a model's `preprocess` names the file by it
        yield picture


def require_supported(picture: Image.Image) -> None:
    """Judge a picture by its header alone. For use under `reporting_unreadable`."""
    if picture.width * picture.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if picture.mode == "F":  # `convert` would turn the usual range, 0 to 1, black
        raise ValueError("its pixels are floating-point numbers, not 8 or 16 bits")


def decode(encoded: bytes, path: str, conversion: Conversion) -> Image.Image:
    """The RGB picture in a file's bytes, whatever the file's name says. `path` is for messages."""
    refuse_foreign(path)
    if not encoded:
        refuse_image(path, "the file is empty")
    with reporting_unreadable(path):
        return rgb_picture(Image.open(io.BytesIO(encoded)), conversion)


def rgb_picture(picture: Image.Image, conversion: Conversion) -> Image.Image:
    """What an opened picture shows, in 8-bit RGB. The argument is loaded, and otherwise left as it is."""
    require_supported(picture)
    picture.load()
    if conversion.honour_exif and (turn := turn_upright(picture)) is not None:
        picture = picture.transpose(turn)
    if picture.mode.startswith("I"):
        # 16-bit grey, which `convert` would clip at 255 and so turn white.
        levels = np.asarray(picture) >> (conversion.bit_depth - 8)
        picture = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    elif conversion.transparency == "show" and picture.has_transparency_data:
        picture = _on_a_ground(picture.convert("RGBA"))
    elif picture.mode == "P":
        picture = picture.convert("RGBA")  # the direct conversion warns about transparent palettes
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def turn_upright(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer, too, shows the pixels as they are if it cannot read the tag
        return None


def _on_a_ground(picture: Image.Image) -> Image.Image:
    """White, unless that hides over a twentieth of what is drawn. Then grey or black, if they hide less."""
    sample = np.asarray(picture.resize((128, 128), Image.Resampling.NEAREST), np.int32)
    colour, alpha = sample[..., :3], sample[..., 3]
    hidden = [alpha[np.abs(colour - ground).max(2) < 48].sum() for ground in _GROUNDS]
    level = _GROUNDS[int(np.argmin(np.maximum(hidden, alpha.sum() / 20)))]
    ground = Image.new("RGB", picture.size, (level,) * 3)
    ground.paste(picture, mask=picture)
    return ground


def load_picture(images: ImageSet, row: int, encoded: bytes | None = None) -> Image.Image:
    """`encoded` is the file's content, if that has been read already."""
    if images.pixels is not None:
        picture = Image.fromarray(images.pixels[row])
    else:
        assert images.paths is not None
        path = images.paths[row]
        picture = decode(read_file(path) if encoded is None else encoded, path, images.conversion)
    return images.fit(picture) if images.fit else picture


def require_size(images: ImageSet, row: int, shape: tuple[int, ...], size: int) -> None:
    """Pad-and-crop never resizes, so an image of `shape` (height, width) must be the size of its views."""
    if shape != (size, size):
        name = "Each image" if images.paths is None else images.paths[row]
        raise UserError(
            f"{name} is {shape[1]}×{shape[0]} pixels, but the 'pad' crop takes only {size}×{size}. "
            "Set data.image_size to the images' own, or set augment.crop=resized."
        )
