"""Names that are short enough for a table or a figure."""

import os
from collections.abc import Sequence
from pathlib import Path


def short_names(paths: Sequence[Path]) -> list[str]:
    """Name the paths without the parent folders that all of them share."""
    whole = [os.path.abspath(path) for path in paths]
    shared = os.path.commonpath([os.path.dirname(path) for path in whole])
    return [os.path.relpath(path, shared) for path in whole]


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
