"""Finding the images in folders."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.screening import FEW_FILES, screen_files
from cpns.pipelines.decode import FOREIGN_SUFFIXES, refuse_foreign, refuse_image
from cpns.pipelines.index import ImageSet, PackedPaths
from cpns.pipelines.reading import in_threads

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".avif", ".jp2"),
    *(".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"})


def name_some(names: Sequence[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return [item for item in listing if item.name[0] != "." and item.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}. Check its path.") from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a cycle


def class_folders(split: Path) -> list[str]:
    """The sorted names of the class folders in `split`."""
    entries = _entries(split)
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry.path):  # perhaps a class on an unmounted disk
            raise UserError(f"{entry.path} is a broken link. Mend it or remove it.")
    return sorted(entry.name for entry in entries if _is_folder(entry))


def loose_images(folder: Path) -> list[str]:
    """The sorted names of the images that lie in `folder` itself."""
    names = sorted(entry.name for entry in _entries(folder) if not _is_folder(entry) and _is_image(entry))
    for name in names:
        refuse_foreign(os.path.join(folder, name))
    return names


def require_content(path: str) -> None:
    try:
        size = os.stat(path).st_size
    except OSError as error:
        refuse_image(path, "it is a broken link" if os.path.islink(path) else str(error.strerror))
    if size == 0:
        refuse_image(path, "the file is empty")


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(IMAGE_SUFFIXES + FOREIGN_SUFFIXES)


def image_files(folder: str | Path) -> list[str]:
    """The sorted names, relative to `folder`, of the images in and below it. None is empty or foreign."""
    names = _names_below(folder)
    for path in (os.path.join(folder, name) for name in names):
        refuse_foreign(path)
        require_content(path)
    return names


def _names_below(folder: str | Path) -> list[str]:
    # A link from a class folder to the one above it would bring in the images of every other class.
    above = {os.path.realpath(parent) for parent in Path(os.path.abspath(folder)).parents}
    return sorted(_walk(str(folder), "", frozenset(above - {os.path.realpath(folder)})))


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    real_folder = os.path.realpath(folder)
    if real_folder in ancestors:  # a link back up the tree
        return
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real_folder})
        elif _is_image(entry):
            yield prefix + entry.name


def find_images(paths: Sequence[Path]) -> list[str]:
    """Each file as it is given, and in each folder's place the sorted images in and below it.

    Their formats and contents are left to the reader, so that one bad file need not stop the others.
    """
    found: list[str] = []
    for path in map(str, paths):
        if os.path.isdir(path):
            names = _names_below(path)
            if not names:
                raise UserError(f"The folder {path} holds no images. Name image files, or a folder of them.")
            found += (os.path.join(path, name) for name in names)
        elif os.path.exists(path):
            found.append(path)
        else:
            raise UserError(f"There is no file or folder {path}. Check the path.")
    return found


def pack_groups(folder: Path, groups: Iterable[list[str]]) -> ImageSet:
    """An index from one list of names, relative to `folder`, for each label in turn. No file is opened."""
    counts: list[int] = []

    def counted() -> Iterator[list[str]]:
        for group in groups:
            counts.append(len(group))
            yield group

    paths = PackedPaths.pack(folder, counted())
    return ImageSet(np.repeat(np.arange(len(counts), dtype=np.int64), counts), paths)


def index_groups(folder: Path, groups: Iterable[list[str]]) -> ImageSet:
    """`pack_groups` for a benchmark, whose files are screened if they are few enough to start at once."""
    images = pack_groups(folder, groups)
    if images.paths is not None and len(images) <= FEW_FILES:
        screen_files(images.paths, thorough=False)
    return images


def list_classes(split: Path, folders: Sequence[str | None]) -> Iterator[list[str]]:
    """For each class folder, its images' names relative to `split`. None stands for an absent class."""

    def list_class(name: str | None) -> list[str]:
        if name is None:
            return []
        files = image_files(split / name)
        if not files:
            raise UserError(f"The class folder {split / name} holds no images. Fill it or remove it.")
        return [f"{name}/{file}" for file in files]

    return in_threads(list_class, folders)


def index_class_folders(split: Path, class_names: Sequence[str]) -> ImageSet:
    """The images of `split/<name>/`, labelled by the name's place in `class_names`.

    A class may be absent from the split; a class folder without images is an error.
    """
    present = set(class_folders(split))
    absent = [name for name in class_names if name not in present]
    if len(absent) == len(class_names):
        raise UserError(f"{split} has no folder for any class. Put its images in {split}/<class name>/.")
    if absent:
        log.warning("%s has no images of %s.", split, name_some(absent))
    folders = [name if name in present else None for name in class_names]
    return index_groups(split, list_classes(split, folders))


def refuse_unknown_classes(split: Path, class_names: Sequence[str]) -> None:
    unknown = sorted(set(class_folders(split)) - set(class_names))
    if unknown:
        raise UserError(
            f"{split} has classes that the training images lack: {name_some(unknown)}. "
            "Give each class the same folder name in both splits."
        )
