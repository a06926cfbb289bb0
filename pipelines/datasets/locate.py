"""Finding the files that a table names, when it leaves out their folder or their suffix."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.choices import Ambiguous
from cpns.pipelines.datasets.folders import image_files
from cpns.pipelines.datasets.names import ANNOTATION_FOLDERS, SPLIT_OF, split_of, words
from cpns.pipelines.index import name_list, nfc


class ImageFinder:
    """Finds images for the tables in `folder`. It lists them only if a path does not work as written."""

    def __init__(self, folder: Path, image_folder: str | None) -> None:
        self.folder = self.top = folder
        self.is_chosen = image_folder is not None
        if image_folder is not None:
            self.folder = self.top = Path(os.path.abspath(folder / os.path.expanduser(image_folder)))
        elif folder.name.lower() in ANNOTATION_FOLDERS:
            self.top = folder.parent

    def as_written(self, cell: str) -> str:
        return os.path.join(self.folder, os.path.expanduser(cell))

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """The images below `top`, by their names with and without the suffix."""
        found = defaultdict(list)
        for path in image_files(self.top):
            name = nfc(posixpath.basename(path))
            stem = posixpath.splitext(name)[0]
            for key in (name, stem, *([f"/{stem.lstrip('0')}"] if stem.isdecimal() else [])):
                found[key].append(path)
        return found

    def matches(self, cell: str, skipped: int = 0) -> dict[str, str]:
        """Map the images whose path ends in `cell`, less its first folders, to the folder before that end."""
        *folders, name = nfc(posixpath.normpath(cell)).split("/")
        folders, found = folders[skipped:], {}
        if name.isdecimal() and name not in self._by_name:  # a spreadsheet drops a number's leading zeros
            name = f"/{name.lstrip('0')}"
        for path in self._by_name.get(name, ()):
            above = path.split("/")[:-1]
            start = len(above) - len(folders)
            if start >= 0 and list(map(nfc, above[start:])) == folders:
                found[path] = "/".join(above[:start])
        return found

    def count_written(self, cells: Sequence[str]) -> int:
        return sum(os.path.isfile(self.as_written(cell)) for cell in set(cells))

    def count_found(self, cells: Sequence[str]) -> tuple[int, int]:
        """Return how many distinct cells name an image, and how many leading folders to skip for that.

        Tables often keep the folders of another machine, such as `/kaggle/input/`.
        """
        depth = max((cell.count("/") for cell in cells), default=0)
        counts = [sum(bool(self.matches(cell, n)) for cell in set(cells)) for n in range(depth + 1)]
        skipped = next(n for n, count in enumerate(counts) if 2 * count >= max(counts))
        return counts[skipped], skipped

    def find(self, cells: Sequence[str], labels: Sequence[str], split: str) -> list[str] | None:
        """Return a split's images, relative to `top`, with "" where there is none.

        Return None if the cells are paths that work as they are written.
        """
        sample = cells[:: 1 + len(cells) // 100]
        if self.count_written(sample):
            return None
        skipped = self.count_found(sample)[1]
        found = [self.matches(cell, skipped) for cell in cells]
        if any(len(paths) > 1 for paths in found):
            fitting = _fitting_folders({folder for paths in found for folder in paths.values()}, split)
            found = [{path: folder for path, folder in paths.items() if folder in fitting} for paths in found]
        return [
            self._only(paths, cell, label) for paths, cell, label in zip(found, cells, labels, strict=True)
        ]

    def _only(self, paths: dict[str, str], cell: str, label: str) -> str:
        if len(paths) > 1:
            in_class = {path: at for path, at in paths.items() if label in nfc(path).split("/")[:-1]}
            paths = in_class or {path: at for path, at in paths.items() if self.is_chosen and not at} or paths
        if len(paths) > 1:
            folders = {os.path.relpath(self.top / folder, self.folder) for folder in paths.values()}
            message = f"{cell} could be {name_list(list(paths))} in {self.top}."
            if len(folders) < len(paths) or self.is_chosen:
                raise UserError(f"{message} Write the whole path, with its suffix, in the table.")
            raise Ambiguous(
                message, {f"data.image_folder={f}": f"the images in {f}" for f in sorted(folders)}
            )
        return next(iter(paths), "")


def _folder_split(path: str) -> str:
    """Return the split that a relative folder's names refer to, or ""."""
    return next(filter(None, (split_of(name) for name in path.split("/"))), "")


def _fitting_folders(folders: set[str], split: str) -> set[str]:
    """Choose among folders that use the same names, as train/1.jpg, test/1.jpg and masks/1.png do."""
    masks = {name for name in folders if "masks" in words(name) or name.lower() in ANNOTATION_FOLDERS}
    folders = folders - masks or folders
    for wanted in (SPLIT_OF.get(split, "train"), "train"):
        if fitting := {name for name in folders if _folder_split(name) in (wanted, "")}:
            return fitting
    return folders
