"""One page of tables and figures from stored runs."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from cpns.engine.analysis import output
from cpns.engine.analysis.report import charts, diagnostics, notes, paper, summaries
from cpns.engine.analysis.report.rows import Row, make_rows
from cpns.engine.analysis.report.runs import read_runs
from cpns.engine.analysis.report.sweeps import find_sweeps
from cpns.engine.analysis.table import Best, Measured, printable


@dataclass(frozen=True)
class Picture:
    section: str
    name: str  # of its file
    caption: str
    png: str  # in base64
    width: int  # on the page, in pixels


def write_report(folders: Sequence[Path], out: Path, vector: str) -> list[str]:
    """Write the page with its tables and figures to `out`, and return its cautions."""
    runs = read_runs(folders)
    rows = make_rows(runs)
    cautions, credits = notes.cautions(rows, runs), notes.credits(rows)
    tables = [
        summaries.results_table(rows, [*cautions, *credits]),
        paper.paper_table(rows),
        summaries.rules_table(rows),
        summaries.settings_table(rows),
        summaries.runs_table(rows, runs),
        summaries.classes_table(rows),
    ]
    filled = {table.name: table for table in tables if table.records}
    for table in filled.values():
        output.write_table(table, out / "tables")
    with output.figure_style():
        pictures = [_save(*drawn, out / "figures", vector) for drawn in _draw(rows)]
    texts = {"cautions": list(map(printable, cautions)), "credits": credits, "vector": vector}
    page = _render(runs=runs, rows=rows, tables=filled, pictures=pictures, **texts)
    output.write(out / "index.html", page)
    return cautions


def _draw(rows: Sequence[Row]) -> Iterator[tuple[str, str, str, Figure]]:
    """Yield each figure after its section, file name and caption."""
    for number, figure in enumerate(charts.accuracy_curves(rows), 1):
        yield "accuracy", f"accuracy-{number}", "Accuracy after each task", figure
    finished = [row for row in rows if row.finished]
    for number, figure in enumerate(charts.accuracy_against_arithmetic(finished), 1):
        yield "arithmetic", f"arithmetic-{number}", "Accuracy against arithmetic", figure
    if finished:
        yield "time", "time", "Avg against training time", charts.accuracy_against_time(finished)
    for number, sweep in enumerate(find_sweeps(rows), 1):
        yield "sweeps", f"sweep-{number}", f"Avg and Last over {sweep.setting}", charts.sweep_chart(sweep)
    for row in rows:
        yield "tasks", f"tasks-row{row.number}", row.title, charts.task_matrices(row)
    for row in (row for row in rows if row.first.settings["plugin.name"] == "cpns"):
        for run in row.runs:
            if logged := diagnostics.read_diagnostics(run.path):
                figure = diagnostics.diagnostics_chart(logged, f"{row.title}; seed {run.seed}")
                yield "cpns", f"cpns-row{row.number}", row.title, figure
                break


def _save(section: str, name: str, caption: str, figure: Figure, folder: Path, vector: str) -> Picture:
    png = output.write_figure(figure, folder / f"{name}.png")
    output.write_figure(figure, folder / f"{name}.{vector}")
    return Picture(section, name, caption, b64encode(png).decode(), round(130 * figure.get_figwidth()))


def _render(**content: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(Text=str, Measured=Measured, Best=Best, **content)
