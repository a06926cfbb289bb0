"""Reading a table's cells: CSV and its relatives, JSON, or lines of a path and a label."""

import csv
import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.label_files import read_lines, read_text
from cpns.pipelines.datasets.names import SPLIT_OF, split_of
from cpns.pipelines.decode import IMAGE_SUFFIXES

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_AND_MORE = re.compile(rf"""(?:{_SUFFIX})["']? +\S""", re.IGNORECASE)
# A path ends with its extension, so both it and the label may have spaces. An id is one word.
_LINES = [
    re.compile(rf"""(.+?(?:{_SUFFIX})["']?)[\s,;]+(.+)""", re.IGNORECASE),
    re.compile(rf"""(?!\d+\s)(.+(?:{_SUFFIX})["']?)()""", re.IGNORECASE),
    re.compile(r"(\S+)\s*(.*)"),
]
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Several(str):
    """A cell that holds several labels."""


def read_rows(file: Path, legacy: bool = False) -> list[Row]:
    """Return a table's rows that are not empty, with any title and header."""
    text = read_text(file)
    if file.suffix.lower() in (".json", ".jsonl"):
        return _json_rows(file, text)
    separator = _separator(text)
    if separator and not (legacy and file.suffix.lower() == ".txt" and not re.search(r"(?i)\bpath\b", text)):
        return _csv_rows(file, text, separator)
    rows = []
    for number, line in read_lines(file):
        match = next(filter(None, (pattern.fullmatch(line) for pattern in _LINES)))
        rows.append(Row(number, [_unquoted(cell) for cell in match.groups() if cell]))
    return rows if legacy else _split_fields(rows, split_of(file.stem))


def _reader(text: str, separator: str, strict: bool) -> Any:
    return csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t", strict=strict
    )


def _separator(text: str) -> str | None:
    """Return the separator that gives most of the first lines one number of cells, or None for spaces."""
    lines = [line[:10_000] for line in text.split("\n", 100)[:100] if line.strip(" \t,;") and line[0] != "#"]
    agreeing = {}
    for separator in "\t;,|":
        rows = [next(_reader(line, separator, strict=False)) for line in lines]
        widths = Counter(len(row) for row in rows if row[1:] and not any(map(_PATH_AND_MORE.search, row)))
        agreeing[separator] = max(widths.values(), default=0)
    best = max(agreeing, key=agreeing.__getitem__)
    return best if agreeing[best] >= max(1, len(lines) / 3) else None


def _csv_rows(file: Path, text: str, separator: str) -> list[Row]:
    reader, rows, line = _reader(text, separator, strict=True), [], 1
    try:
        for cells in reader:
            # Two stray quotes are valid CSV, and make one cell of all the rows between them.
            for inner in (part for cell in cells for part in cell.split("\n")[1:]):
                if inner.count(separator) >= max(1, len(cells) - 1):
                    raise csv.Error("a quoted cell runs on into the rows below")
            is_comment = cells and cells[0].startswith("#") and not any(cells[1:])
            if "".join(cells).strip() and not is_comment:
                rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line}: {error}. Put quotes around a cell that has a quote, and double that one."
        ) from None
    return rows


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 2 and cell[0] == cell[-1] and cell[0] in "\"'" and cell[0] not in cell[1:-1]
    return cell[1:-1] if is_quoted else cell


def _split_fields(rows: list[Row], own_split: str) -> list[Row]:
    """Cut the text after each path into further cells, unless it is one label of several words."""
    if not rows or any(len(row.cells) != 2 for row in rows):
        return rows
    fields = [row.cells[1].split() for row in rows]
    body = fields[1:] or fields  # the first line may be a header
    if min(map(len, fields)) == 1:
        return rows
    for place in (-1, 0):
        splits = {SPLIT_OF.get(words[place].lower()) for words in body}
        if None not in splits and (len(splits) > 1 or splits == {own_split}):
            taken = [words.pop(place) for words in fields]
            cut = [Row(r.line, [r.cells[0], " ".join(words)]) for r, words in zip(rows, fields, strict=True)]
            return [Row(r.line, [*r.cells, w]) for r, w in zip(_split_fields(cut, ""), taken, strict=True)]
    if len(set(map(len, fields))) > 1:
        return rows
    columns = [set(column) for column in zip(*body, strict=True)]
    if all(map(_NUMBER.fullmatch, columns[0])):
        return [Row(row.line, [row.cells[0], *words]) for row, words in zip(rows, fields, strict=True)]
    # In `class 1` and `Boeing 737`, one word tells the label. In `cat Oslo` the words vary on their own.
    has_fractions = any(all("." in word and _NUMBER.fullmatch(word) for word in own) for own in columns)
    if max(map(len, columns)) == len(set(map(tuple, body))) and not has_fractions:
        return rows
    return [Row(r.line, [r.cells[0], *words, r.cells[1]]) for r, words in zip(rows, fields, strict=True)]


def _json_rows(file: Path, text: str) -> list[Row]:
    """Read an object on each line, a list of objects, or one object that maps files to labels."""

    def parsed(part: str, line: int) -> Any:
        try:
            return json.loads(part, parse_int=str, parse_float=str)
        except json.JSONDecodeError as error:
            raise UserError(f"{file}, line {line + error.lineno - 1} is not JSON: {error.msg}.") from None

    if file.suffix.lower() == ".jsonl":
        lines = enumerate(text.split("\n"), start=1)
        records = [(number, parsed(line, number)) for number, line in lines if line.strip()]
    else:
        content = parsed(text, 1)
        if isinstance(content, dict):
            content = [{"file": name, "label": label} for name, label in content.items()]
        records = list(enumerate(content if isinstance(content, list) else [content], start=1))
    if other := [number for number, record in records if not isinstance(record, dict)]:
        raise UserError(f"{file}: record {other[0]} is not an object with a file and a label.")
    columns = list(dict.fromkeys(key for _, record in records for key in record))
    return [Row(0, columns), *(Row(n, [_cell(record.get(key)) for key in columns]) for n, record in records)]


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        return _cell(value[0]) if value else ""
    if isinstance(value, list | dict):
        return Several(json.dumps(value, ensure_ascii=False))
    return "" if value is None else str(value).strip()
