"""Reading text files, and the label files of public datasets, which have two fields to a line."""

import re
from pathlib import Path

from cpns.configs.errors import UserError

# Two fields, each perhaps in quotes, with spaces, commas or semicolons between them.
_PAIR = re.compile(r"""["']*(.*?)["']?[\s,;]+["']?(.*?)["']*""")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it as UTF-8, or as "CSV UTF-8".') from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are neither empty nor comments, with their line numbers."""
    text = read_text(path)
    lines = enumerate((line.strip().strip(",;").strip() for line in text.splitlines()), start=1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_mapping(path: Path, form: str) -> dict[str, str]:
    """Map each line's first word to the rest of the line. `form` describes a line, for error messages."""
    mapping: dict[str, str] = {}
    for number, line in read_lines(path):
        if not (match := _PAIR.fullmatch(line)):
            raise UserError(f"{path}, line {number}: {line[:60]!r} is not of the form '{form}'. Correct it.")
        if mapping.setdefault(match[1], match[2]) != match[2]:
            raise UserError(f"{path}, line {number}: {match[1]} has another value further up. Keep one.")
    return mapping
