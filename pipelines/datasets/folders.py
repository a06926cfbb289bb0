"""Finding the images in folders."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.tar_cache import list_archive
from cpns.pipelines.decode import holds_picture, is_hidden, is_image
from cpns.pipelines.index import Dataset, ImageSet, PackedPaths, name_list
from cpns.pipelines.reading import thread_map

log = logging.getLogger("cpns")

_SYSTEM_FILES = frozenset({"thumbs.db", "desktop.ini", "icon\r"})


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return [item for item in listing if not is_hidden(item.name)]
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}. Check its path.") from None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a cycle


def class_folders(split: Path) -> list[str]:
    """Return the sorted names of the class folders in `split`."""
    entries = _entries(split)
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry.path):  # perhaps a class on an unmounted disk
            raise UserError(f"{entry.path} is a broken link. Mend it, or move it elsewhere.")
    return _folders_among(entries, split)


def subfolders(folder: Path) -> list[str]:
    """Return the sorted names of the folders in `folder`, whatever else it holds."""
    return _folders_among(_entries(folder), folder)


def _folders_among(entries: list[os.DirEntry[str]], split: Path) -> list[str]:
    # A link to this folder, or to one above it, would be a class of all the images.
    above = {os.path.realpath(folder) for folder in (split, *split.absolute().parents)}
    upwards = [entry for entry in entries if entry.is_symlink() and os.path.realpath(entry) in above]
    return sorted(entry.name for entry in entries if _is_folder(entry) and entry not in upwards)


def files_in(folder: Path) -> list[str]:
    """Return the sorted names of the files that lie directly in `folder`."""
    return sorted(entry.name for entry in _entries(folder) if not _is_folder(entry))


def loose_images(folder: Path) -> list[str]:
    """Return the sorted names of the images that lie directly in `folder`."""
    return list(filter(is_image, files_in(folder)))


def image_files(folder: str | Path, skipped: list[str] | None = None) -> list[str]:
    """Return the sorted relative paths of the images below `folder`. Add other files to `skipped`."""
    # A link from a class folder to the one above it would bring in the images of every other class.
    above = {os.path.realpath(parent) for parent in Path(os.path.abspath(folder)).parents}
    ancestors = frozenset(above - {os.path.realpath(folder)})
    return sorted(_walk(str(folder), "", ancestors, [] if skipped is None else skipped))


def _walk(folder: str, prefix: str, ancestors: frozenset[str], skipped: list[str]) -> Iterator[str]:
    real_folder = os.path.realpath(folder)
    if real_folder in ancestors:  # a link back up the tree
        return
    for entry in _entries(folder):
        if _is_folder(entry):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real_folder}, skipped)
        elif is_image(entry.name):
            yield prefix + entry.name
        elif entry.name.lower() not in _SYSTEM_FILES:
            skipped.append(prefix + entry.name)


def _count_kinds(files: list[str]) -> str:
    suffixes = [os.path.splitext(file)[1].lower() for file in files]
    counts = [f"{count:,} {kind or 'with no extension'}" for kind, count in Counter(suffixes).most_common()]
    return name_list(counts, 5) + (". Download those that are in iCloud" if ".icloud" in suffixes else "")


def _warn_of_skipped(folder: str | Path, files: list[str]) -> None:
    if files:
        message = "Skipped %s files in %s that are not named as images: %s."
        log.warning(message, f"{len(files):,}", folder, _count_kinds(files))


def find_images(paths: Sequence[Path]) -> list[str]:
    """Expand paths into image files: a file stays as it is, and a folder gives its images, sorted.

    A tar archive counts as a folder. Formats and contents are left to the reader, so that one bad file need
    not stop the others.
    """
    found: list[str] = []
    for path in map(str, paths):
        if os.path.isdir(path):
            skipped: list[str] = []
            names = image_files(path, skipped)
            _warn_of_skipped(path, skipped)
            if not names:
                raise UserError(f"The folder {path} holds no images. Name image files, or a folder of them.")
            found += (os.path.join(path, name) for name in names)
        elif archive := _archive_above(Path(path)):
            found += _images_in_archive(archive, Path(path))
        elif os.path.exists(path):
            found.append(path)
        else:
            raise UserError(f"There is no file or folder {path}. Check the path.")
    return found


def _archive_above(path: Path) -> Path | None:
    """Return the tar archive that `path` names or lies in, if there is one."""
    return next((part for part in (path, *path.parents) if part.suffix == ".tar" and part.is_file()), None)


def _images_in_archive(archive: Path, path: Path) -> Sequence[str]:
    members, _ = list_archive(archive)
    if path != archive:
        folder = f"{path.relative_to(archive).as_posix()}/"
        members = members[np.flatnonzero([f"{name}/".startswith(folder) for name in members.names()])]
    if not members:
        raise UserError(f"There is no image in or at {path}. Check the path.")
    return members


def pack_groups(folder: Path, groups: Iterable[list[str]]) -> ImageSet:
    """Index the images from one list of paths, relative to `folder`, for each label. No file is opened."""
    counts: list[int] = []

    def counted() -> Iterator[list[str]]:
        for group in groups:
            counts.append(len(group))
            yield group

    paths = PackedPaths.pack(folder, counted())
    return ImageSet(np.repeat(np.arange(len(counts), dtype=np.int64), counts), paths)


def select_groups(paths: PackedPaths, groups: Sequence[Sequence[int]]) -> ImageSet:
    """Index the images from one list of rows of `paths` for each label."""
    rows = np.concatenate([np.asarray(group, np.int64) for group in groups])
    return ImageSet(np.repeat(np.arange(len(groups), dtype=np.int64), list(map(len, groups))), paths[rows])


def index_listed(folder: Path, class_names: Sequence[str], pairs: Iterable[tuple[str, str]]) -> ImageSet:
    """Index the (path, class name) pairs of a dataset's label files."""
    groups: dict[str, list[str]] = {name: [] for name in class_names}
    for file, name in pairs:
        if name not in groups:
            raise UserError(f"{folder / file} is listed in the class {name}, which has no folder.")
        groups[name].append(file)
    return pack_groups(folder, map(sorted, groups.values()))


def without_missing(dataset: Dataset, root: Path) -> Dataset:
    """Leave out the listed files that do not exist, and note them in `missing`."""
    splits, missing = [], list[str]()
    for images in (dataset.train, dataset.test):
        exists = np.fromiter(thread_map(os.path.lexists, images.paths or (), each=16), bool, len(images))
        absent, present = images.partition(exists)
        splits.append(present)
        missing += absent.paths or ()
    if missing:
        log.warning("%d files are listed and missing: %s", len(missing), name_list(missing))
    dataset = replace(dataset, train=splits[0], test=splits[1], missing=missing)
    counts = np.bincount(dataset.train.labels, minlength=len(dataset.class_names))
    if untrained := [dataset.class_names[label] for label in np.flatnonzero(counts == 0)]:
        raise UserError(f"{root} has no training image of {name_list(untrained)}. Unpack the dataset again.")
    return dataset


def list_classes(split: Path, folders: Sequence[str | None], thorough: bool = False) -> Iterator[list[str]]:
    """Yield each class folder's image paths, relative to `split`. None stands for an absent class.

    `thorough` also takes pictures that have lost their suffix, and refuses those that are left in iCloud.
    """
    skipped: list[str] = []

    def list_class(name: str | None) -> list[str]:
        if name is None:
            return []
        others: list[str] = []
        files = image_files(split / name, others)
        if thorough:
            _refuse_placeholders(split / name, others)
            unnamed = (file for file in others if not os.path.splitext(file)[1][1:].isalpha())
            pictures = {file for file in unnamed if holds_picture(os.path.join(split, name, file))}
            files, others = [*files, *pictures], [file for file in others if file not in pictures]
        if not files:
            found = f", only other files: {_count_kinds(others)}" if others else ""
            raise UserError(
                f"The class folder {split / name} holds no images{found}. Give it some, or if it is no "
                "class, name a folder that holds nothing but class folders, or links to them."
            )
        skipped.extend(others)
        return [f"{name}/{file}" for file in files]

    yield from thread_map(list_class, folders)
    _warn_of_skipped(split, skipped)


def _refuse_placeholders(folder: Path, files: list[str]) -> None:
    if absent := [file for file in files if file.endswith(".icloud") and is_image(file[: -len(".icloud")])]:
        raise UserError(
            f"{folder} has photos that are only in iCloud: {name_list(absent)}. "
            "Download them first, with Download Now in the Finder."
        )


def index_class_folders(split: Path, class_names: Sequence[str]) -> ImageSet:
    """Index the images of `split/<name>/`, labelled by the name's position in `class_names`.

    A class may be absent from the split; a class folder without images is an error.
    """
    present = set(class_folders(split))
    absent = [name for name in class_names if name not in present]
    if len(absent) == len(class_names):
        raise UserError(f"{split} has no folder for any class. Put its images in {split}/<class name>/.")
    if absent:
        log.warning("%s has no images of %s.", split, name_list(absent))
    folders = [name if name in present else None for name in class_names]
    return pack_groups(split, list_classes(split, folders))


def refuse_unknown_classes(split: Path, found: Iterable[str], class_names: Sequence[str]) -> None:
    if unknown := sorted(set(found) - set(class_names)):
        raise UserError(
            f"{split} has classes that the training images lack: {name_list(unknown)}. "
            "Give each class the same folder name in both splits."
        )
