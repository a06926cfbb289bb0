"""Telling which of a user's folders are classes, and which are wrappers, splits, folds or sites."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.choices import Ambiguous
from cpns.pipelines.datasets.folders import class_folders, image_files, loose_images, subfolders
from cpns.pipelines.datasets.names import (
    ANNOTATION_FOLDERS,
    FOLDS,
    IMAGE_FOLDERS,
    PARTS,
    RECORDINGS,
    SPLIT_OF,
    TEST_NAMES,
    TRAIN_NAMES,
    are_numbered,
    are_portions,
    is_dated_or_from_a_camera,
    is_generic,
    is_unlabelled,
    split_of,
    split_word,
    subject,
)
from cpns.pipelines.datasets.public import public_reader
from cpns.pipelines.index import name_list, nfc
from cpns.pipelines.reading import thread_map

log = logging.getLogger("cpns")
Level = dict[str, list[Path]]  # the folders at one depth, by the top folder that they lie in


class Portion(NamedTuple):
    """A folder whose images all have one label and one split."""

    folder: Path
    label: str
    split: str


def wrappers(root: Path, adding: bool, resuming: bool) -> Iterator[Path]:
    """Yield `root`, and each folder below it on the way to the classes, the splits or a public dataset.

    When `adding` to a run, a lone folder can also be one class. It is one if that run is `resuming`.
    """
    yield root
    while not public_reader(root) and (inner := _wrapped(root)):
        if adding and not public_reader(inner) and not _named(class_folders(inner), TRAIN_NAMES):
            parts = class_folders(inner)
            if resuming or (len(parts) == 1 and parts[0].lower() in IMAGE_FOLDERS):
                return
            if inner.name.lower() not in (*IMAGE_FOLDERS, *TRAIN_NAMES, root.name.lower()):
                raise UserError(
                    f"{inner} could be one class, or hold the classes {name_list(parts)}. For those classes, "
                    f"name {inner} itself. For one class, put an image directly in it."
                )
        yield (root := inner)


def _wrapped(root: Path) -> Path | None:
    """Return the only folder in `root` that has images, if all of them lie in its subfolders."""
    folders = subfolders(root)
    named = [name for name in folders if name.lower() in IMAGE_FOLDERS]
    others = (name for name in folders if name not in named and name.lower() not in ANNOTATION_FOLDERS)
    if len(named) == 1 and not any(image_files(root / name) for name in others):
        folders = named
    if len(folders) != 1 or loose_images(root):
        return None
    inner = root / folders[0]
    return inner if subfolders(inner) and not loose_images(inner) else None


def _unwrapped(folder: Path) -> Path:
    """Return `train/train` or `train/images` for `train`, if the classes lie there."""
    inner = _wrapped(folder)
    return inner if inner and inner.name.lower() in (folder.name.lower(), *IMAGE_FOLDERS) else folder


def _named(folders: list[str], splits: tuple[str, ...]) -> list[str]:
    """Return the folders that are named after these splits: first exactly, then as `seg_train` is."""
    exact = [name for split in splits for name in folders if name.lower() == split]
    return exact + [n for split in splits for n in folders if split_word(n) == split and n not in exact]


def _class_names(folder: Path) -> set[str]:
    return set() if loose_images(folder) else set(map(nfc, class_folders(folder)))


def _has_no_labels(split: Path) -> bool:
    """Return whether a split's images lie in no class folders, as a competition's test images do."""
    inner = subfolders(split)
    return not inner or (
        len(inner) == 1 and (is_unlabelled(inner[0]) or is_generic(inner[0]) or inner[0] == split.name)
    )


def _holds_splits(folder: Path) -> bool:
    inner = subfolders(folder)
    return {"train"} < set(map(split_of, inner)) and all(
        split_of(name) and not subject(name) for name in inner
    )


def find_splits(root: Path, layout: str) -> tuple[Path, Path | None]:
    """Return the folders of the training and the test classes. A folder `train` may also be a class."""
    folders = class_folders(root)
    trains, tests = _named(folders, (*TRAIN_NAMES, "trainval")), _named(folders, TEST_NAMES)
    trains = [name for name in trains if not _holds_splits(root / name)]  # as a class `train` may
    for train, test in product(trains, tests):
        pair = _unwrapped(root / train), _unwrapped(root / test)
        learnt, tested = set(map(nfc, class_folders(pair[0]))), _class_names(pair[1])
        is_exact = train.lower() in TRAIN_NAMES and test.lower() in TEST_NAMES[:5]
        is_pair = is_exact or (subject(train) == subject(test) and not loose_images(pair[0]))
        is_nested = learnt and not _has_no_labels(pair[0])
        if (
            tested and tested <= learnt and (is_nested or layout == "legacy") and not loose_images(pair[0])
        ) or (is_nested and is_pair and not _has_no_labels(pair[1])):
            if unused := [name for name in folders if name not in (*numbered_alike(root, train), test)]:
                log.info("Using %s and %s in %s, and not %s.", train, test, root, name_list(unused))
            return pair
    return _lone_training_split(root, folders, trains, layout) or root, None


def numbered_alike(root: Path, train: str) -> list[str]:
    """Return the folders in `root` that are named as `train` is, but for a number: `train1` and `train2`."""
    return [name for name in subfolders(root) if re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", train)]


def _lone_training_split(root: Path, folders: list[str], trains: list[str], layout: str) -> Path | None:
    """Return the folder of the training classes, if `root` has one and no test split with labels."""
    if not trains or _has_no_labels(inner := _unwrapped(root / trains[0])):
        return None
    train, name = root / trains[0], trains[0]
    others = [other for other in folders if other != name]
    beside = [
        other
        for other in others
        if not (split_word(other) in TEST_NAMES and subject(other) in ("", subject(name)))
        and not (is_unlabelled(other) and _has_no_labels(root / other))
        and other.lower() not in ANNOTATION_FOLDERS
    ]
    if not beside:
        if others:
            log.info("Using %s in %s, and not %s, which has no labels.", name, root, name_list(others))
        return inner
    if loose_images(train) or subject(name) or layout != "auto":
        return None
    raise Ambiguous(
        f"{train} could be a class or the training split, since {name_list(beside)} lies beside it.",
        {
            f"data.root={train}": _classes_are(class_folders(inner)),
            "data.layout=folders": _classes_are(folders),
        },
    )


def _classes_are(names: list[str]) -> str:
    return f"the classes are {name_list(names, 5)}"


def find_portions(root: Path, layout: str) -> list[Portion] | None:
    """Return the labelled folders below `root`, or None if its own folders are simply the classes."""
    folders = class_folders(root)
    if layout not in ("auto", "subfolders") or (layout == "auto" and len(folders) < 2):
        return None
    levels = _levels_below(root, folders)
    recurring = next(filter(_recurs, levels), None)
    inner = {top: [path.name for path in paths] for top, paths in levels[0].items()}
    if layout == "subfolders":
        return _by_subfolder(recurring or levels[0], root)
    if portions := _splits_inside(root, inner) or _splits_in_names(root, inner):
        return portions
    level, are_no_classes = recurring or levels[0], are_portions(folders)
    below = sorted({path.name for paths in level.values() for path in paths})
    as_folders = {"data.layout=folders": _classes_are(folders)}
    if len(below) > 1 and not all(loose_images(root / name) for name in folders):
        if are_numbered(folders, FOLDS):
            return _by_subfolder(level, root)
        if are_no_classes or recurring:
            raise Ambiguous(
                f"{root} has the folders {name_list(folders)}, with the subfolders {name_list(below)}. "
                "Either could be the classes.",
                {"data.layout=subfolders": _classes_are(below)} | as_folders,
            )
        return _without_masks(root, inner)
    if are_no_classes:
        raise Ambiguous(
            f"The folders in {root} ({name_list(folders)}) look like splits or parts of a dataset, and no "
            "labels were found. Put a table of files and labels beside them, or name one with data.root.",
            as_folders,
        )
    return None


def _levels_below(root: Path, folders: list[str]) -> tuple[Level, Level]:
    """Return the folders one and two levels below each of `folders`."""

    def below(top: str) -> tuple[list[Path], list[Path]]:
        folder = _unwrapped(root / top)
        first = [folder / name for name in subfolders(folder)]
        return first, [path / name for path in first for name in subfolders(path)]

    found = dict(zip(folders, thread_map(below, folders), strict=True))
    return {top: pair[0] for top, pair in found.items()}, {top: pair[1] for top, pair in found.items()}


def _recurs(level: Level) -> bool:
    """Return whether the same names recur below most folders, as classes do below sites."""
    names = [
        {path.name.casefold() for path in paths if not is_dated_or_from_a_camera(path.name)}
        for paths in level.values()
    ]
    uses = Counter(name for own in names for name in own)
    if len(uses) < 2 or all(map(is_generic, uses)) or are_numbered(uses, RECORDINGS):
        return False
    return 2 * sum(any(uses[name] > 1 for name in own) for own in names) >= len(names)


def _by_subfolder(level: Level, root: Path) -> list[Portion]:
    """Make classes of a level's folders. Those below a folder `test` or `val` are the test split."""
    portions = []
    for top, paths in level.items():
        for folder in {_unwrapped(root / top), *(path.parent for path in paths)}:
            if loose := loose_images(folder):
                raise UserError(f"{folder} holds images outside any class folder: {name_list(loose)}.")
        portions += [Portion(path, nfc(path.name), "" if subject(top) else split_word(top)) for path in paths]
    return portions


def _splits_inside(root: Path, inner: dict[str, list[str]]) -> list[Portion] | None:
    """Read `cat/train/` and `cat/test/`. Refuse `fold1/train/cat/`, where each folder is a whole dataset."""
    names = {name for found in inner.values() for name in found}
    if not all(inner.values()) or any(subject(name) for name in names if split_of(name)):
        return None
    if not {"train"} < set(map(split_of, names)) - {""}:
        return None
    folders = {top: _unwrapped(root / top) for top in inner}
    if are_numbered(inner, PARTS) or any(_class_names(folders[top] / n) for top in inner for n in inner[top]):
        raise Ambiguous(
            f"Each folder in {root} has splits of its own, so they are not classes.",
            {f"data.root={root / top}": f"only {top}" for top in inner},
        )
    if not all(map(split_of, names)) or any(map(loose_images, folders.values())):
        return None
    return [Portion(folders[top] / name, nfc(top), split_word(name)) for top in inner for name in inner[top]]


def _splits_in_names(root: Path, inner: dict[str, list[str]]) -> list[Portion] | None:
    """Read `cat_train/`, `cat_test/`, `dog_train/` and `dog_test/`."""
    portions = []
    for name in inner:
        word = split_word(name)
        before, found, _ = name.lower().partition(word) if word else ("", "", "")
        if not found or inner[name] or not subject(name):
            return None
        label = (name[: len(before)] + name[len(before) + len(word) :]).strip("_-. ")
        portions.append(Portion(root / name, nfc(label), word))
    trained = {portion.label for portion in portions if SPLIT_OF[portion.split] == "train"}
    is_split = 1 < len(trained) < len(portions) and trained == {portion.label for portion in portions}
    return portions if is_split else None


def _without_masks(root: Path, inner: dict[str, list[str]]) -> list[Portion] | None:
    """Read `cat/images/` and leave out `cat/masks/`."""
    pairs = [(top, name) for top, names in inner.items() for name in names]
    kept = [(top, name) for top, name in pairs if name.lower() not in ANNOTATION_FOLDERS]
    if (
        kept == pairs
        or {top for top, _ in kept} != set(inner)
        or any(loose_images(root / top) for top in inner)
    ):
        return None
    return [Portion(_unwrapped(root / top) / name, nfc(top), "") for top, name in kept]
