"""Telling which column of a table holds the files, which the labels and which the split."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress, takewhile, zip_longest
from pathlib import Path, PurePosixPath

from cpns.configs.errors import UserError, did_you_mean
from cpns.configs.schema import DataSettings
from cpns.pipelines.datasets.choices import Ambiguous
from cpns.pipelines.datasets.locate import ImageFinder
from cpns.pipelines.datasets.names import SPLIT_OF, are_portions, split_of, subject, words
from cpns.pipelines.datasets.tables import Row, Several, read_rows
from cpns.pipelines.decode import is_image
from cpns.pipelines.index import name_list, nfc

ONE_HOT, FOLDER = "one-hot", "folder"  # columns that we derive from others
_FILE_NAMES = re.compile(r"(file|image|img|photo)?(path|name|id|file|code)?s?")
_LABEL_NAMES = re.compile(r"(label|class|category|target)(id|name|idx|index|s|es)?")
_NEVER_LABELS = re.compile(r"unnamed\d+|index|k?fold|width|height|[xy](min|max|1|2)")
_FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*")
_FLAGS = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}
# The splits of a flag column's false and true rows.
_SPLIT_FLAGS = dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "val"))
_SPLIT_FLAGS |= {"istest": ("train", "test")}
_SPLIT_FLAGS |= dict.fromkeys(
    ("istrain", "istraining", "istrainingimage", "istrainingimg"), ("test", "train")
)


@dataclass
class Table:
    """A table that names images. Without a header, its columns are called 1, 2 and so on."""

    file: Path
    finder: ImageFinder
    lines: list[int]
    files: list[str]
    splits: list[str]  # "" if no column gives them
    columns: dict[str, list[str]]  # the others, which may hold the labels
    has_header: bool


def _plain(name: str) -> str:
    return "".join(words(name))


def read_table(file: Path, finder: ImageFinder, settings: DataSettings) -> Table | None:
    """Read a table, and find its files and its split. Return None if no column names images."""
    rows = read_rows(file, legacy=settings.layout == "legacy")
    if (place := _file_column(file, rows, finder, settings.file_column)) is None:
        return None
    header, rows = _cut_header(rows, place, finder)
    width = len(header) if header else Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    if long := next((row for row in rows if any(row.cells[width:])), None):
        raise UserError(
            f"{file}, line {long.line} has too many cells. Put quotes around text with a separator."
        )
    columns: dict[str, list[str]] = {}
    for index, name in enumerate(header or map(str, range(1, width + 1))):
        cells = [row.cells[index] if index < len(row.cells) else "" for row in rows]
        if index == place:
            files = [cell.replace("\\", "/") for cell in cells]
        elif any(cells) and (name or index):  # pandas writes its row numbers first, without a name
            columns[name if name and name not in columns else str(index + 1)] = cells
    lines = [row.line for row in rows]
    splits = _pop_splits(file, lines, columns, settings)
    _merge_one_hot(file, lines, columns)
    for name in list(columns):
        if _NEVER_LABELS.fullmatch(_plain(name)) and name != settings.label_column:
            del columns[name]
    if not columns and (folders := _class_folders(files)):
        columns[FOLDER] = folders
    return Table(file, finder, lines, files, splits, columns, bool(header))


def _file_column(file: Path, rows: list[Row], finder: ImageFinder, chosen: str | None) -> int | None:
    """Return the place of the column that names the images."""
    sample = rows[:: 1 + len(rows) // 100]
    columns = [
        [c.replace("\\", "/") for c in cs] for cs in zip_longest(*(r.cells for r in sample), fillvalue="")
    ]
    if chosen:
        named = (row.cells.index(chosen) for row in rows[:20] if chosen in row.cells)
        number = int(chosen) - 1 if chosen.isdecimal() and 0 < int(chosen) <= len(columns) else None
        return number if number is not None else next(named, None)
    with_suffix = [sum(map(is_image, set(cells))) for cells in columns]
    counts = [finder.count_written(cells) for cells in columns]
    if not any(counts):
        counts = [finder.count_found(cells)[0] for cells in columns]
        if 2 * max(counts, default=0) < len(sample) - 1:  # numbers in any text can match a few files
            counts = with_suffix
    places = [place for place, count in enumerate(counts) if count and count >= 0.9 * max(counts)]
    places = [place for place in places if with_suffix[place]] or places
    if len(places) < 2:
        return next(iter(places), None)
    header = _cut_header(rows, places[0], finder)[0]
    names = {place: header[place] if place < len(header) else str(place + 1) for place in places}
    for pattern in (".+", "path", _FILE_NAMES):  # pandas gives its row numbers no name
        places = [p for p in places if names[p] and re.fullmatch(pattern, _plain(names[p]))] or places
    stems = {tuple(Path(cell).stem for cell in columns[place][1:]) for place in places}
    if len(stems) == 1:  # as with a file's name and its path
        return max(places, key=lambda place: len(columns[place][-1]))
    choices = {f"data.file_column={names[p] or p + 1}": f"such as {columns[p][-1]}" for p in places}
    raise Ambiguous(f"Several columns of {file} name images.", choices)


def _cut_header(rows: list[Row], place: int, finder: ImageFinder) -> tuple[list[str], list[Row]]:
    """Return the header, or [] if there is none, and the rows below it. A title above it is dropped."""

    def is_text(row: Row) -> bool:
        cell = "".join(row.cells[place : place + 1]).replace("\\", "/")
        return not (is_image(cell) or finder.count_written([cell]) or finder.count_found([cell])[0])

    def likeness(row: Row) -> tuple[int, bool]:
        name = _plain("".join(row.cells[place : place + 1]))
        return sum(map(bool, row.cells)), bool(name and _FILE_NAMES.fullmatch(name))

    if not (above := list(takewhile(is_text, rows[:20]))):
        return [], rows
    header = max(above, key=likeness)
    if len(header.cells) <= max(place, 1) < len(rows[-1].cells) or len(header.cells) <= place:  # only a title
        return [], rows[len(above) :] or rows
    return header.cells, [row for row in rows if row.line > header.line and row.cells != header.cells]


def _pop_splits(
    file: Path, lines: list[int], columns: dict[str, list[str]], settings: DataSettings
) -> list[str]:
    """Take the column of splits out of `columns`, and return each row's word for its split."""
    for name in sorted(columns, key=lambda name: _plain(name) != "split"):
        values = {cell.lower() for cell in columns[name]}
        is_named = _plain(name) == "split"
        if not is_named and (name == settings.label_column or settings.layout == "legacy"):
            continue
        if _plain(name) in _SPLIT_FLAGS and values <= _FLAGS.keys():
            return [_SPLIT_FLAGS[_plain(name)][_FLAGS[cell.lower()]] for cell in columns.pop(name)]
        word_of = {v: v if v in SPLIT_OF else "" if subject(v) else split_of(v) for v in values}
        kinds = {SPLIT_OF[word] for word in word_of.values() if word}
        is_split = all(word_of.values()) or (len(kinds) > 1 and len(columns) > 1)
        if is_named or (is_split and not _LABEL_NAMES.fullmatch(_plain(name))):
            for line, cell in zip(lines, columns[name], strict=True):
                if not word_of[cell.lower()]:
                    raise UserError(f"{file}, line {line}: the split {cell!r} must be train, val or test.")
            return [word_of[cell.lower()] for cell in columns.pop(name)]
    return [""] * len(lines)


def _merge_one_hot(file: Path, lines: list[int], columns: dict[str, list[str]]) -> None:
    """Add the column ONE_HOT, if there is a column of 0 and 1 for each class."""
    flags = {name: [_FLAGS.get(cell.lower()) for cell in cells] for name, cells in columns.items()}
    flags = {name: cells for name, cells in flags.items() if cells.count(None) <= len(lines) / 10}
    flags = {name: cells for name, cells in flags.items() if any(cells) or "" not in columns[name]}
    marked = [list(compress(flags, row)) for row in zip(*flags.values(), strict=True)]
    if len(flags) < 2 or 2 * sum(len(names) == 1 for names in marked) <= len(lines):
        return
    if any(_plain(name) == "label" for name in columns):
        return
    for name, cells in flags.items():
        if None in cells:
            row = cells.index(None)
            raise UserError(
                f"{file}, line {lines[row]}: {name} is {columns[name][row]!r}, and must be 0 or 1."
            )
    columns[ONE_HOT] = [Several(", ".join(names)) if names[1:] else "".join(names) for names in marked]


def _class_folders(files: list[str]) -> list[str] | None:
    """Return each file's folder, if those are classes, as in a list of paths such as `cat/1.jpg`."""
    paths = [PurePosixPath(file).parent for file in files]
    names, above = {path.name for path in paths}, {path.parent.name for path in paths}
    are_classes = len(names) > 1 and all(names) and not are_portions(names)
    return [path.name for path in paths] if are_classes and (len(above) == 1 or are_portions(above)) else None


def label_column(table: Table, settings: DataSettings) -> str | None:
    """Return the name of the training table's column of labels, or None if it has no other column."""
    columns = table.columns
    if (chosen := settings.label_column) is not None:
        if chosen not in columns:
            hint = did_you_mean(chosen, columns) or f" It has {name_list(list(columns), 20)}."
            raise UserError(f"data.label_column is {chosen!r}, and {table.file} has no such labels.{hint}")
        return chosen
    values = {name: set(cells) - {""} for name, cells in columns.items()}
    flags = {
        name for name in columns if ONE_HOT in columns and set(map(str.lower, values[name])) <= _FLAGS.keys()
    }
    names = [name for name in columns if name == ONE_HOT or name not in flags]
    # Each test narrows the choice, unless no column passes it.
    for fits in (
        lambda name: _plain(name) == "label",
        lambda name: len(values[name]) > 1,
        lambda name: _LABEL_NAMES.fullmatch(_plain(name)),
        lambda name: len(values[name]) <= 0.9 * len(table.files),  # not an id or a caption
        lambda name: not any(map(_FRACTION.fullmatch, values[name])),  # not a measurement
    ):
        names = [name for name in names if fits(name)] or names
    if all(same_grouping(columns[names[0]], columns[name]) for name in names[1:]):  # a number and its name
        return min(names, key=lambda name: all(map(str.isdecimal, values[name])), default=None)
    choices = {
        f"data.label_column={name}": f"{len(values[name]):,} classes: {name_list(sorted(values[name]))}"
        for name in names
    }
    raise Ambiguous(f"Several columns of {table.file} could hold the labels, and an image has one.", choices)


def same_grouping(first: Collection[str], second: Collection[str]) -> bool:
    """Return whether two labellings of the same images differ only in what they call the classes."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def matching_column(table: Table, training: Table, name: str) -> str | None:
    """Return a test table's column for the training table's labels `name`. A competition's has none."""
    if name in table.columns:
        return name
    known = set(map(nfc, training.columns[name]))
    for other, cells in table.columns.items():
        is_new = other not in training.columns or not table.has_header
        if is_new and (
            _LABEL_NAMES.fullmatch(_plain(other)) or 2 * sum(nfc(c) in known for c in cells) > len(cells)
        ):
            return other
    return None


def combined_labels(name: str, labels: Collection[str]) -> set[str]:
    """Return the labels that are lists of labels, such as `cat dog` beside `cat` and `dog`."""
    parts = {label: re.split(r"[\s,;|]+", label) for label in labels}
    alone = set(labels)
    are_lists = _plain(name) == "tags" or all(part.isdecimal() for found in parts.values() for part in found)
    return {
        label
        for label, found in parts.items()
        if found[1:]
        and (are_lists or alone.issuperset(found) or re.fullmatch(r"\[.*,.*\]|\w+(\|\w+)+", label))
    }
