"""Reading the text files that list images and their labels: two fields to a line, or a CSV table."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.decode import IMAGE_SUFFIXES

# Two fields, each perhaps in quotes, with spaces, commas or semicolons between them.
_SEPARATOR = r"""["']?[\s,;]+["']?"""
WORD_FIRST = [re.compile(rf"""["']*(.*?){_SEPARATOR}(.*?)["']*""")]
# A path ends with its extension, so both it and the label may have spaces. An image's extension counts first.
PATH_FIRST = [
    re.compile(rf"""["']?(.+?(?:{extension})){_SEPARATOR}(.+?)["']?""", re.IGNORECASE)
    for extension in ("|".join(map(re.escape, IMAGE_SUFFIXES)), r"\.[a-z]\w{1,4}")
]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8, or as "CSV UTF-8".') from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are neither empty nor comments, with their line numbers."""
    text = _read_text(path)
    lines = enumerate((line.strip().strip(",;").strip() for line in text.splitlines()), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_pairs(path: Path, form: str, patterns: Sequence[re.Pattern[str]]) -> Iterator[tuple[int, str, str]]:
    """Yield each line's number and its two fields. `form` describes a line, for error messages."""
    for number, line in read_lines(path):
        match = next(filter(None, (pattern.fullmatch(line) for pattern in patterns)), None)
        if not match:
            raise UserError(f"{path}, line {number}: {line[:60]!r} is not of the form '{form}'. Correct it.")
        yield number, match[1], match[2]


def read_mapping(path: Path, form: str) -> dict[str, str]:
    """Map each line's first word to the rest of the line."""
    mapping: dict[str, str] = {}
    for number, key, value in read_pairs(path, form, WORD_FIRST):
        if mapping.setdefault(key, value) != value:
            raise UserError(f"{path}, line {number}: {key} has another value further up. Keep one.")
    return mapping


def read_csv(path: Path, columns: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and cells. Yield nothing unless one of the first rows names `columns`."""
    text = _read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t")
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        try:
            firsts = ([name.lower() for name in row] for row in islice(rows, 20))
            if not (header := next((row for row in firsts if columns <= set(row)), None)):
                continue
            for row in rows:
                if any(row[len(header) :]):
                    place = f"{path}, line {reader.line_num}"
                    raise UserError(
                        f"{place} has too many cells. Put quotes around text with a {separator!r}."
                    )
                yield reader.line_num, dict.fromkeys(header, "") | dict(zip(header, row, strict=False))
            return
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from None
