"""Tables for the terminal, and as CSV, Markdown and LaTeX. A user's text stays text in each of them."""

import csv
import html
import io
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from tabulate import tabulate


class Measured(NamedTuple):
    """A mean over seeds, with its standard deviation if there are several."""

    mean: float
    deviation: float | None


class Best(Measured):
    """The best figure of its column, which is set in bold."""


Cell = str | int | float | Measured | None

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {"λ": r"$\lambda$", "γ": r"$\gamma$", "β": r"$\beta$"}
    # After the end of a line, these two would be read as arguments of \\.
    | {"[": "{[}", "*": "{*}"}
    | {'"': r"{\ttfamily\char34}"}  # the text font has a curly quote in its place
)
# pdfLaTeX stops at a character that its default fonts lack. They have most accented Latin letters.
_NOT_IN_PDFLATEX = re.compile("[^ -~À-ž–—‘’“”°]|[ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")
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
    # By column: its headings from the top down, of which LaTeX and HTML join those that neighbours share.
    headings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    rule_before: int = 0  # the record that begins a second block, if any

    @property
    def columns(self) -> list[str]:
        """The names of the columns that are not empty."""
        return [name for name in self.records[0] if any(record[name] is not None for record in self.records)]

    @property
    def spans(self) -> list[list[tuple[str, int]]]:
        """The lines above the columns' own headings, each as texts with their widths in columns."""
        depth = max(map(len, self.headings.values()), default=1)
        stacks = [self.headings.get(name, ("",) * depth) for name in self.columns]
        return [
            [
                (printable(top[-1]), len(list(same)))
                for top, same in groupby(stack[:level] for stack in stacks)
            ]
            for level in range(1, depth)
        ]

    def heading(self, column: str) -> str:
        return self.headings.get(column, (column,))[-1]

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
        header, body = [_markdown(printable(name)) for name in self.columns], self._body(_markdown, "**%s**")
        align = "".join("l" if self.holds(name, str) else "r" for name in self.columns)
        table = format_table(header, body, align, "pipe")
        return "\n\n".join([table, *(_markdown(printable(note)) for note in self.notes)]) + "\n"

    def as_latex(self) -> str:
        header = " & ".join(_latex(self.heading(name)) for name in self.columns) + r" \\"
        # \boldmath reaches the ±, which is set as mathematics.
        body = [" & ".join(line) + r" \\" for line in self._body(_latex, r"{\bfseries\boldmath %s}")]
        if 0 < self.rule_before < len(body):
            body.insert(self.rule_before, r"\midrule")
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}. A table wider than the line is scaled to fit.",
            r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(map(self._latex_column, self.columns))}}}",
            *(
                r"\toprule",
                *map(_latex_spans, self.spans),
                header,
                r"\midrule",
                *body,
                r"\bottomrule",
                r"\end{tabular}}",
            ),
            *(
                rf"\par\smallskip{{\footnotesize\raggedright {_latex(printable(note))}\par}}"
                for note in self.notes
            ),
        ]
        return "\n".join(lines) + "\n"

    def _body(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        def marked(cell: Cell) -> str:
            if cell is None and self.headings:
                return "-"
            return (bold if isinstance(cell, Best) else "%s") % escape(self.text(cell))

        columns = self.columns
        return [[marked(record[name]) for name in columns] for record in self.records]

    def _latex_column(self, name: str) -> str:
        if not self.holds(name, str):
            return "c" if self.headings else "r"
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
    text = re.sub(r"-(?=-)", "-{}", unicodedata.normalize("NFC", text).translate(_LATEX))
    # XeLaTeX and LuaLaTeX, which have \Umathchar, set any character. pdfLaTeX prints its number.
    return _NOT_IN_PDFLATEX.sub(
        lambda found: rf"\ifdefined\Umathchar {found[0]}\else(U+{ord(found[0]):04X})\fi{{}}", text
    )


def _latex_spans(spans: Sequence[tuple[str, int]]) -> str:
    """Return a line of headings that span several columns, with a rule under each."""
    cells, rules, start = [], [], 1
    for text, width in spans:
        cells.append(rf"\multicolumn{{{width}}}{{c}}{{{_latex(text)}}}")
        if text:
            rules.append(rf"\cmidrule(lr){{{start}-{start + width - 1}}}")
        start += width
    return " & ".join(cells) + r" \\ " + "".join(rules)
