"""The two-column text files in which datasets list their images and labels."""

import re
from pathlib import Path

from cpns.configs.errors import UserError

_SEPARATOR = re.compile(r"""["']?[\s,;]+["']?""")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8, or as "CSV UTF-8".') from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that hold something, with their line numbers."""
    text = read_text(path)
    lines = enumerate((line.strip().strip(",;").strip() for line in text.splitlines()), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_pairs(path: Path, form: str) -> dict[str, str]:
    """Each line's first field, mapped to the rest of the line. `form` describes a line, for messages."""
    pairs: dict[str, str] = {}
    for number, line in read_lines(path):
        fields = _SEPARATOR.split(line.strip("\"'"), maxsplit=1)
        if len(fields) != 2:
            raise UserError(f"{path}, line {number}: {line[:60]!r} is not of the form '{form}'. Correct it.")
        if pairs.setdefault(fields[0], fields[1]) != fields[1]:
            raise UserError(f"{path}, line {number}: {fields[0]} has another value further up. Keep one.")
    return pairs
