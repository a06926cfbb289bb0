"""Which files are images, and how a file becomes an RGB picture. Every loader follows this definition."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NoReturn

import numpy as np
import pi_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from cpns.configs.errors import UserError
from cpns.pipelines.archives import MemberPath
from cpns.pipelines.index import Conversion, ImageSet, line_list

# The plug-in knows HEIC by its content, under any name. It turns the picture upright and resets the EXIF tag.
pi_heif.register_heif_opener()

JPEG_END = b"\xff\xd9"
PNG_END = b"IEND\xaeB`\x82"
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".avif", ".jp2"),
    *(".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif", ".hif"),
)
# Photos that Pillow cannot read. Of some raw files it would silently read the thumbnail.
FOREIGN_SUFFIXES = (
    *(".jxl", ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw"),
    *(".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".exr", ".dcm"),
)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})

MAX_PIXELS = 210_000_000  # a phone's 200-megapixel mode gives up to 16,384 × 12,288
_MAX_METADATA = 2**28  # bytes of a PNG's text or colour profile, unpacked
_FILES_NAMED = 1000

# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the other tags, and fails on a mistyped one.
_TRANSPOSES = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))
_BACKGROUNDS = (255, 128, 0)  # grey levels, the preferred first


class UnreadableImages(UserError):
    """Some image files cannot be read. `causes` gives the reason for each path."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes

    def __str__(self) -> str:
        lines = [f"{path}: {cause}" for path, cause in self.causes.items()]
        if all(isinstance(path, MemberPath) for path in self.causes):
            heading = "Cannot read these images. Download or copy their archive again."
        elif len(lines) == 1:
            return f"Cannot read the image {lines[0]}. Replace the file, or move it out of its folder."
        else:
            heading = f"Cannot read {len(lines):,} images. Replace them, or move them out of their folders."
        return line_list(heading, lines, _FILES_NAMED)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES + FOREIGN_SUFFIXES)


def holds_picture(path: str) -> bool:
    """Return whether a file of any name starts as a photo does."""
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP", "HEIF", "TIFF", "GIF", "BMP")):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def is_hidden(name: str) -> bool:
    # iCloud leaves a hidden placeholder for a file that it has taken off the disk.
    return (name.startswith(".") and not name.endswith(".icloud")) or name in _SYSTEM_FOLDERS


@contextmanager
def pillow_limits() -> Iterator[None]:
    """Raise Pillow's size limits and silence its warnings, and restore both afterwards.

    Its defaults refuse a phone's largest photos and an editor's long XMP, and it warns of every odd EXIF
    block. The limits hold for the whole process, which may be the program of a user who calls our API.
    """
    before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_METADATA
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = before


def refuse_image(path: str, cause: str) -> NoReturn:
    raise UnreadableImages({path: cause}) from None


def refuse_foreign(path: str) -> None:
    """Raise UnreadableImages if the file's name says that it is in a format that Pillow cannot read."""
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
def convert_image_errors(path: str) -> Iterator[None]:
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
    """Open an image on disk or in an archive. Errors inside the block become UserErrors."""
    with convert_image_errors(path), open_file(path) as file, Image.open(file) as picture:
        picture.filename = path  # a model's `preprocess` names the file by it
        yield picture


def require_supported(picture: Image.Image) -> None:
    """Raise if the header shows a picture that we cannot use. Call it under `convert_image_errors`."""
    if picture.width * picture.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if picture.mode == "F":  # `convert` would turn the usual range, 0 to 1, black
        raise ValueError("its pixels are floating-point numbers, not 8 or 16 bits")


def decode(encoded: bytes, path: str, conversion: Conversion) -> Image.Image:
    """Decode a file's bytes to an RGB picture, whatever its extension. `path` is for error messages."""
    refuse_foreign(path)
    if not encoded:
        refuse_image(path, "the file is empty")
    with convert_image_errors(path):
        return rgb_picture(Image.open(io.BytesIO(encoded)), conversion)


def rgb_picture(picture: Image.Image, conversion: Conversion) -> Image.Image:
    """Convert an opened picture to 8-bit RGB. The argument is loaded, and otherwise left as it is."""
    require_supported(picture)
    picture.load()
    if conversion.honour_exif and (turn := turn_upright(picture)) is not None:
        picture = picture.transpose(turn)
    if picture.mode.startswith("I"):
        # 16-bit grey, which `convert` would clip at 255 and so turn white.
        levels = np.asarray(picture) >> (conversion.bit_depth - 8)
        picture = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    elif conversion.transparency == "show" and picture.has_transparency_data:
        picture = _on_background(picture.convert("RGBA"))
    elif picture.mode == "P":
        picture = picture.convert("RGBA")  # the direct conversion warns about transparent palettes
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def turn_upright(picture: Image.Image) -> Image.Transpose | None:
    """Return the transposition that the EXIF orientation asks for, if any."""
    try:
        return _TRANSPOSES.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer, too, shows the pixels as they are if it cannot read the tag
        return None


def _on_background(picture: Image.Image) -> Image.Image:
    """Paste a transparent picture on white, or on grey or black if white hides over 5 % of it."""
    sample = np.asarray(picture.resize((128, 128), Image.Resampling.NEAREST), np.int32)
    colour, alpha = sample[..., :3], sample[..., 3]
    hidden = [alpha[np.abs(colour - background).max(2) < 48].sum() for background in _BACKGROUNDS]
    level = _BACKGROUNDS[int(np.argmin(np.maximum(hidden, alpha.sum() / 20)))]
    background = Image.new("RGB", picture.size, (level,) * 3)
    background.paste(picture, mask=picture)
    return background


def load_picture(images: ImageSet, row: int, encoded: bytes | None = None) -> Image.Image:
    """Return one image of the set in RGB. Pass the file's content as `encoded` if it is already read."""
    if images.pixels is not None:
        picture = Image.fromarray(images.pixels[row])
    else:
        assert images.paths is not None
        path = images.paths[row]
        picture = decode(read_file(path) if encoded is None else encoded, path, images.conversion)
    return images.fit(picture) if images.fit else picture


def require_size(images: ImageSet, row: int, shape: tuple[int, ...], size: int) -> None:
    """Raise a UserError unless `shape` is `size` × `size`, because pad-and-crop never resizes."""
    if shape != (size, size):
        name = "Each image" if images.paths is None else images.paths[row]
        raise UserError(
            f"{name} is {shape[1]}×{shape[0]} pixels, but the 'pad' crop takes only {size}×{size}. "
            "Set data.image_size to the images' own, or set augment.crop=resized."
        )
