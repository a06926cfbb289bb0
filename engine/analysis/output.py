"""Writes tables and figures, and sets the look of the figures."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from cpns.configs.errors import UserError
from cpns.engine.analysis.table import Table
from cpns.engine.storage.names import require_not_run_file

DOTS_PER_INCH = 150
FIGURE_FORMATS = ("png", "pdf", "svg")
_STYLE: dict[Any, Any] = {
    # Labels hold class names, in which $ is a dollar.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "figure.titlesize": 10,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers refuse Type 3
}


@contextmanager
def figure_style() -> Iterator[None]:
    """Apply our style. Make and save figures inside it, since tick labels are made when drawn."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # one for each character, and plain to see
        yield


def write(path: Path, content: str | bytes) -> None:
    require_not_run_file(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def write_table(table: Table, folder: Path) -> None:
    write(folder / f"{table.name}.csv", table.as_csv())
    write(folder / f"{table.name}.md", table.as_markdown())
    write(folder / f"{table.name}.tex", table.as_latex())


def write_figure(figure: Figure, path: Path) -> bytes:
    """Save a figure in the format of the path's extension, and return the file's content."""
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=DOTS_PER_INCH)
    write(path, content.getvalue())
    return content.getvalue()
