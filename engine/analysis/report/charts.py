"""The figures of a report that come from results.json."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from cpns.engine.analysis.names import shorten
from cpns.engine.analysis.report.labels import method_title, show
from cpns.engine.analysis.report.published import Quote, benchmark_of, peers_of
from cpns.engine.analysis.report.rows import (
    Row,
    Spread,
    group_by,
    mean_and_deviation,
    on_same_images,
    paired_difference,
    row_numbers,
    shared_seeds,
)
from cpns.engine.analysis.report.sweeps import Sweep
from cpns.engine.analysis.table import printable

WIDTH = 7  # inches: a page's text, so that a paper prints the labels at their size
_MARKERS = "osD^vP<X>*"
_MOST_CURVES = 7
_MOST_NUMBERED_CELLS = 11


def wrap(text: str, width: int = 90) -> str:
    return textwrap.fill(printable(text), width)


def _style(row: Row) -> tuple[str, str]:
    """Return a row's colour and marker, the same in every figure and unique among a hundred rows."""
    lap, colour = divmod(row.number - 1, 10)
    return f"C{colour}", _MARKERS[(lap + colour) % len(_MARKERS)]


def _legend(rows: Sequence[Row], width: int) -> tuple[list[str], int]:
    """Return the rows' wrapped labels, and how many lines they take together."""
    labels = [wrap(row.title, width) for row in rows]
    return labels, sum(label.count("\n") + 1 for label in labels)


def _draw_row(axes: Axes, row: Row, label: str, points: list[tuple[float, float]]) -> None:
    """Draw the mean of a row's points, with its deviation and its number."""
    (x, y), deviation = mean_and_deviation(points)
    colour, marker = _style(row)
    if deviation is not None:
        axes.errorbar(x, y, deviation[1], deviation[0], color=colour, alpha=0.4, lw=1)
    axes.plot(x, y, marker, color=colour, markersize=7, label=label, zorder=3)
    axes.annotate(str(row.number), (x, y), (6, 3), textcoords="offset points", fontsize=8)


def accuracy_curves(rows: Sequence[Row]) -> Iterator[Figure]:
    """Draw accuracy by task for each dataset and split. Many rows take several figures.

    Each of those repeats the first row, as the reference.
    """

    def benchmark(row: Row) -> list[Any]:
        run = row.first
        return [run.dataset, run.is_cross_validated, *benchmark_of(run.settings | {"model.pretrained": None})]

    for reference, *others in (part for alike in group_by(rows, benchmark) for part in on_same_images(alike)):
        figures = max(1, -(-len(others) // (_MOST_CURVES - 1)))
        for part in np.array_split(np.arange(len(others)), figures):
            yield _curves([reference, *(others[index] for index in part)])


def _curves(rows: Sequence[Row]) -> Figure:
    labels, lines = _legend(rows, 48)
    figure = Figure((WIDTH, 3 + 0.1 * lines))
    panels = figure.subplots(1, min(2, len(rows)), squeeze=False)[0]
    for row, label in zip(rows, labels, strict=True):
        seen, (colour, marker), style = row.first.classes_seen, _style(row), "-" if row.finished else ":"
        for axes, spread in zip(panels, [_accuracy(row), paired_difference(row, rows[0])], strict=False):
            if spread is None:
                continue
            line, deviation = spread
            axes.plot(seen, line, style, color=colour, marker=marker, label=label)
            if deviation is not None:
                axes.fill_between(seen, line - deviation, line + deviation, color=colour, alpha=0.12, lw=0)
    names = ["Accuracy (%)", f"Difference from row {rows[0].number},\non shared seeds (points)"]
    for axes, name in zip(panels, names, strict=False):
        axes.set(xlabel="Classes seen", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    first = rows[0].first
    figure.suptitle(f"{printable(first.dataset)}, {first.scored_on}")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=2, fontsize=8)
    return figure


def _accuracy(row: Row) -> Spread:
    return mean_and_deviation([run.results["accuracy"] for run in row.runs])


def accuracy_against_time(rows: Sequence[Row]) -> Figure:
    """Draw Avg against training time. Points are numbered, since twenty colours cannot be told apart."""
    labels, lines = _legend(rows, 40)
    figure = Figure((WIDTH, max(3, 0.6 + 0.2 * lines)))
    axes = figure.subplots()
    for row, label in zip(rows, labels, strict=True):
        _draw_row(axes, row, label, [(run.results["seconds"] / 60, run.results["avg"]) for run in row.runs])
    hardware = dict.fromkeys(run.hardware for row in rows for run in row.runs)
    where = next(iter(hardware)) if len(hardware) == 1 else "Mixed hardware: the times cannot be compared"
    axes.set(xlabel="Training time (minutes)", ylabel="Avg (%)", title=where)
    axes.margins(0.08)
    figure.legend(loc="outside right upper", fontsize=8)
    return figure


def accuracy_against_arithmetic(rows: Sequence[Row]) -> Iterator[Figure]:
    """Draw a figure for each benchmark, of its counted rows beside the published results."""
    counted = [row for row in rows if row.spread("pflop")]

    def benchmark(row: Row) -> list[Any]:
        run = row.first
        return [benchmark_of(run.settings), run.dataset, run.classes_seen, run.is_whole_benchmark]

    for group in (part for alike in group_by(counted, benchmark) for part in on_same_images(alike)):
        yield _arithmetic(group, peers_of(group[0].first))


def _arithmetic(rows: Sequence[Row], peers: Sequence[Quote]) -> Figure:
    labels, lines = _legend(rows, 48)
    figure = Figure((WIDTH, 5.2 + 0.1 * lines))
    panels = figure.subplots(2, sharex=True)  # side by side, the published results' names would not fit
    for axes, field in zip(panels, ("avg", "last"), strict=True):
        for row, label in zip(rows, labels, strict=True):
            _draw_row(axes, row, label, [(run.results["pflop"], run.results[field]) for run in row.runs])
        _draw_peers(axes, [peer for peer in peers if field in peer.figures], field)
        axes.set(xscale="log", xlabel="Arithmetic of the whole run (PFLOP)", ylabel=f"{field.title()} (%)")
        axes.margins(0.22, 0.1)
        axes.label_outer()
    low, high = panels[0].get_xlim()
    panels[0].set_xlim(min(low, high / 4), max(high, low * 4))  # wide enough for a few ticks
    panels[0].xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    panels[0].xaxis.set_major_formatter("{x:g}")
    panels[0].xaxis.set_minor_formatter(NullFormatter())
    first = rows[0].first
    pretraining = "; pretraining is not counted" if first.settings["model.pretrained"] else ""
    figure.suptitle(f"{printable(first.dataset)}, {first.length}, {first.scored_on}{pretraining}")
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize=8)
    return figure


def _draw_peers(axes: Axes, peers: Sequence[Quote], field: str) -> None:
    if not peers:
        return
    points = [(peer.pflop or 0.0, peer.figures[field]) for peer in peers]
    label = "Published accuracy, at the arithmetic of our preset"
    axes.plot(*zip(*points, strict=True), "o", color="0.35", fillstyle="none", markersize=7, label=label)
    for peer, point in zip(peers, points, strict=True):
        name = method_title(peer.settings)
        axes.annotate(
            name, point, (-7, 0), textcoords="offset points", ha="right", va="center", size=8, c="0.35"
        )


def sweep_chart(sweep: Sweep) -> Figure:
    """Draw Avg and Last over a sweep. Values are evenly spaced, as it may be geometric and include 0."""
    figure = Figure((0.7 * WIDTH, 2.6))
    ticks = [printable(shorten(value, 16)) for value in sweep.values]
    seeds = shared_seeds(sweep.rows)
    rotation = 40 if len(ticks) * max(map(len, ticks)) > 24 else 0
    for axes, field in zip(figure.subplots(1, 2), ("avg", "last"), strict=True):
        spreads = [
            mean_and_deviation([row.by_seed[seed].results[field] for seed in seeds]) for row in sweep.rows
        ]
        errors = [np.nan if deviation is None else deviation for _, deviation in spreads]
        if sweep.is_numeric:
            axes.plot([mean for mean, _ in spreads], color="0.7")
        for place, (row, (mean, _), error) in enumerate(zip(sweep.rows, spreads, errors, strict=True)):
            colour, marker = _style(row)
            axes.errorbar(place, mean, error, color=colour, marker=marker, capsize=3)
        axes.set_xticks(range(len(ticks)), ticks, rotation=rotation, ha="right" if rotation else "center")
        axes.set(xlabel=sweep.setting, ylabel=f"{field.title()} (%)", xlim=(-0.4, len(ticks) - 0.6))
    method = method_title(sweep.rows[0].first.settings)
    figure.suptitle(wrap(f"{method} ({row_numbers(sweep.rows)}), seeds {show(seeds)}", 60))
    return figure


def task_matrices(row: Row) -> Figure:
    """Draw the accuracy on each task over time and, if it is stored, the final confusion between tasks."""
    tasks = len(row.first.classes_seen)
    squares = [
        [scores + [np.nan] * (tasks - len(scores)) for scores in run.results["matrix"]] for run in row.runs
    ]
    confusion = row.spread("confusion")
    figure = Figure((WIDTH if confusion else 0.55 * WIDTH, 3.3))
    panels = figure.subplots(1, 2 if confusion else 1, squeeze=False)[0]
    _heatmap(panels[0], np.mean(squares, axis=0), "Blues")
    panels[0].set(title="Accuracy (%)", xlabel="On task", ylabel="After task")
    if confusion:
        _heatmap(panels[1], confusion[0], "Oranges")
        panels[1].set(title="Confusion in the end (%)", xlabel="Predicted task", ylabel="True task")
        if tasks <= _MOST_NUMBERED_CELLS:
            names = [printable(shorten(", ".join(classes), 16)) for classes in row.first.task_classes]
            panels[1].set_yticks(
                range(1, tasks + 1), [f"{name}  {task}" for task, name in enumerate(names, 1)]
            )
    figure.suptitle(wrap(row.title, 90 if confusion else 45))
    return figure


def _heatmap(axes: Axes, percents: NDArray[np.float64], colours: str) -> None:
    tasks = len(percents)
    edges = np.arange(tasks + 1) + 0.5
    axes.grid(False)
    image = axes.pcolormesh(edges, edges, percents, cmap=colours, vmin=0, vmax=100)  # imshow is no vector
    axes.invert_yaxis()
    if tasks > _MOST_NUMBERED_CELLS:
        axes.figure.colorbar(image, ax=axes)
        return
    axes.set(xticks=range(1, tasks + 1), yticks=range(1, tasks + 1))
    for (line, column), value in np.ndenumerate(percents):
        if not np.isnan(value):
            colour = "white" if value > 60 else "black"
            place = (column + 1, line + 1)
            axes.text(*place, f"{value:.0f}", ha="center", va="center", color=colour, size=7, in_layout=False)
