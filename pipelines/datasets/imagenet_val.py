"""ImageNet's validation images as they are distributed: one flat folder or archive, and a label file."""

import io
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.folders import select_groups
from cpns.pipelines.datasets.label_files import read_lines, read_mapping
from cpns.pipelines.index import ImageSet, PackedPaths, name_list

_DEVKIT = "ILSVRC2012_devkit_t12"
_GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_LISTS = ("LOC_val_solution.csv", "val.txt", "val_map.txt", "val_list.txt", "val_labels.txt", "meta/val.txt")
_WNID = re.compile(r"n\d{8}")


def label_flat_val(paths: PackedPaths, source: Path, wnids: list[str], names: list[str]) -> ImageSet:
    """Return the images among `paths` of the classes `names`, labelled by the file `source`.

    `wnids` are the sorted training classes.
    """
    files = list(paths.names())
    wnid_of = _read_list(source, wnids) if source.name.endswith((".csv", ".txt")) else _read_devkit(source)
    if unlabelled := [file for file in files if _stem(file) not in wnid_of]:
        raise UserError(f"{source} has no label for {name_list(unlabelled)}. Use the complete label file.")
    groups: dict[str, list[int]] = {}
    for row, file in enumerate(files):
        groups.setdefault(wnid_of[_stem(file)], []).append(row)
    if len(wnids) == 1000 and (unknown := sorted(set(groups) - set(wnids))):
        raise UserError(f"{source} has classes that train/ lacks: {name_list(unknown)}. Use ILSVRC2012's.")
    if groups.keys().isdisjoint(names):
        raise UserError(f"By {source}, {paths.prefix} has no image of any class in use. Check both.")
    return select_groups(paths, [groups.get(name, []) for name in names])


def _stem(file: str) -> str:
    return file.rpartition("/")[2].partition(".")[0]


def find_labels(val: Path, places: Sequence[Path]) -> Path:
    """Return the label file, or the devkit's folder, for the flat folder or archive `val`."""
    for place in places:
        for folder in (place / _DEVKIT / "data", place / "devkit" / "data", place):
            if (folder / _GROUND_TRUTH).is_file() and (folder / "meta.mat").is_file():
                return folder
        if (archive := place / f"{_DEVKIT}.tar.gz").is_file():
            return archive
        for name in _LISTS:
            if (place / name).is_file():
                return place / name
    raise UserError(
        f"{val} has no class folders, and no label file was found. Put one of these in {places[0]}: "
        f"{_DEVKIT}.tar.gz (or its folder: the ground truth needs meta.mat), Kaggle's LOC_val_solution.csv, "
        "or a val.txt with one '<file> <wnid>' a line. Or sort the images into val/<wnid>/."
    )


def _read_devkit(source: Path) -> dict[str, str]:
    """Return each image's wnid from the devkit, whose meta.mat translates its class numbers."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        if source.is_dir():
            meta = (source / "meta.mat").read_bytes()
            class_ids = [int(line) for _, line in read_lines(source / _GROUND_TRUTH)]
        else:
            meta = _read_member(source, "meta.mat")
            class_ids = [int(field) for field in _read_member(source, _GROUND_TRUTH).split()]
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnid_of = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return {f"ILSVRC2012_val_{row:08d}": wnid_of[key] for row, key in enumerate(class_ids, start=1)}
    except (OSError, EOFError, ValueError, LookupError, tarfile.TarError, MatReadError) as error:
        raise UserError(f"The devkit in {source} is damaged ({error!r}). Download it again.") from None


def _read_member(archive: Path, name: str) -> bytes:
    with tarfile.open(archive) as contents:
        member = contents.extractfile(f"{_DEVKIT}/data/{name}")
        return member.read() if member else b""


def _read_list(path: Path, wnids: list[str]) -> dict[str, str]:
    """Return each image's wnid from a list.

    A label is a wnid (in Kaggle's file, followed by boxes) or a position among the 1,000 sorted wnids.
    """
    labels = {_stem(file): rest for file, rest in read_mapping(path, "<file> <label>").items()}
    # The first image is a sea snake: 65 among the sorted wnids, and 490 to the devkit, which counts from 1.
    if labels.get("ILSVRC2012_val_00000001") in ("489", "490") or "1000" in labels.values():
        raise UserError(
            f"{path} numbers the classes from 1 or in the devkit's order, not from 0 in the order of the "
            f"sorted wnids. Write wnids as labels, or put {_DEVKIT}.tar.gz beside it."
        )
    wnid_of = {}
    for row, (stem, label) in enumerate(labels.items()):
        if wnid := _WNID.match(label):
            wnid_of[stem] = wnid.group()
        elif label.isdecimal() and int(label) < 1000 == len(wnids):
            wnid_of[stem] = wnids[int(label)]
        elif row > 0 or label.isdecimal():  # else it is a header
            raise UserError(
                f"{path} gives {stem} the label {label[:40]!r}. Write a wnid or, if train/ has all 1,000 "
                "classes, a number from 0 to 999 in the order of the sorted wnids."
            )
    return wnid_of
