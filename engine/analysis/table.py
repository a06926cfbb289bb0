"""Tables for the terminal, and as CSV, Markdown and LaTeX. A user's text stays text in each of them."""

import csv
import html
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import tabulate


class Measured(NamedTuple):
    """A mean over seeds, with its standard deviation if there are several."""

    mean: float
    deviation: float | None


Cell = str | int | float | Measured | None

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {"λ": r"$\lambda$", "γ": r"$\gamma$", "β": r"$\beta$"}
    # After the end of a line, these two would be read as arguments of \\.
    | {"[": "{[}", "*": "{*}"}
)
_LONGEST_UNWRAPPED = 70


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], align: str, style: str = "plain"
) -> str:
    """Lay out cells of text in columns. `align` has an l or an r for each column, and `style` is tabulate's.

    The caller escapes users' text. Nothing is read as a number, so a class named 1e5 or 007 keeps its name.
    """
    sides = ["right" if side == "r" else "left" for side in align]
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides)


@dataclass(frozen=True)
class Table:
    """A table of a report, with a record for each row."""

    name: str  # of its files
    title: str
    records: Sequence[Mapping[str, Cell]]  # all with the same columns
    notes: Sequence[str] = ()
    decimals: int = 2

    @property
    def columns(self) -> list[str]:
        """The names of the columns that are not empty."""
        return [name for name in self.records[0] if any(record[name] is not None for record in self.records)]

    def holds(self, column: str, kind: type) -> bool:
        """Return whether any cell of the column is of the type `kind`."""
        return any(isinstance(record[column], kind) for record in self.records)

    def text(self, cell: Cell) -> str:
        if isinstance(cell, Measured):
            return " ± ".join(self.text(number) for number in cell if number is not None)
        if isinstance(cell, float):
            return f"{cell:z.{self.decimals}f}"
        return "" if cell is None else printable(str(cell))

    def as_csv(self) -> str:
        """Return the table as CSV. Numbers keep all their digits, and deviations get separate columns."""
        paired = {name for name in self.columns if self.holds(name, Measured)}
        lines: list[list[Cell]] = [[] for _ in range(len(self.records) + 1)]
        for name in self.columns:
            lines[0] += [name, f"{name} deviation"] if name in paired else [name]
            for line, record in zip(lines[1:], self.records, strict=True):
                cell = record[name]
                if isinstance(cell, Measured):
                    line += [cell.mean, cell.deviation]
                else:
                    line += [cell, None] if name in paired else [cell]
        output = io.StringIO()
        writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(
            [_no_formula(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
        )
        return output.getvalue()

    def as_markdown(self) -> str:
        header, *body = self._lines(_markdown)
        align = "".join("l" if self.holds(name, str) else "r" for name in self.columns)
        table = format_table(header, body, align, "pipe")
        return "\n\n".join([table, *(_markdown(printable(note)) for note in self.notes)]) + "\n"

    def as_latex(self) -> str:
        header, *body = (" & ".join(line) + r" \\" for line in self._lines(_latex))
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}. A table wider than the line is scaled to fit.",
            r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(map(self._latex_column, self.columns))}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}}"),
            *(rf"\par{{\footnotesize\raggedright {_latex(printable(note))}\par}}" for note in self.notes),
        ]
        return "\n".join(lines) + "\n"

    def _lines(self, escape: Callable[[str], str]) -> list[list[str]]:
        columns = self.columns
        body = [[self.text(record[name]) for name in columns] for record in self.records]
        return [list(map(escape, line)) for line in [columns, *body]]

    def _latex_column(self, name: str) -> str:
        if not self.holds(name, str):
            return "r"
        longest = max(len(self.text(record[name])) for record in self.records)
        return "l" if longest <= _LONGEST_UNWRAPPED else r"p{0.75\linewidth}"


def printable(text: str) -> str:
    """Replace with "?" the line breaks, control codes and undecodable bytes that a file's name may hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", "?", text)


def _no_formula(text: str) -> str:
    """Escape a cell that a spreadsheet would evaluate as a formula, which it does even in quotes."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _markdown(text: str) -> str:
    return html.escape(re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", text), quote=False)


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", text.translate(_LATEX))
