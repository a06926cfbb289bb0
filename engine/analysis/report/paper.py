"""The table for a paper: a line for each method, and Avg and Last for each dataset and split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cpns.configs.datasets import DATASETS
from cpns.engine.analysis.report.labels import SETTINGS_CHANGED, distinguishing_settings, label, method_title
from cpns.engine.analysis.report.notes import memory_facts
from cpns.engine.analysis.report.published import Quote, quotes_on
from cpns.engine.analysis.report.rows import Row, group_by, on_same_images, remarks
from cpns.engine.analysis.report.runs import Run
from cpns.engine.analysis.report.summaries import measured
from cpns.engine.analysis.table import Best, Cell, Measured, Table

_METRICS = {"avg": "Avg", "last": "Last"}
_IN_THE_HEADING = (
    "data.dataset",
    "data.validation",
    "scenario.base",
    "scenario.increment",
    "scenario.classes",
)
_DECIMALS = 2


@dataclass(frozen=True)
class _Column:
    """The results on one dataset and split, each by the label of its line."""

    dataset: str
    split: str
    rows: dict[str, Row]
    quotes: dict[str, Quote]

    def cells(self, field: str) -> dict[str, Measured]:
        """Return a metric's figures. The best is marked, unless it is alone or an upper bound."""
        cells = {name: cell for name, row in self.rows.items() if (cell := measured(row, field))}
        for name, quote in self.quotes.items():
            if field in quote.figures:
                cells[name] = Measured(quote.figures[field], None)
        bounds = [name for name, row in self.rows.items() if row.first.settings["method.name"] == "joint"]
        printed = {name: round(cell.mean, _DECIMALS) for name, cell in cells.items() if name not in bounds}
        best = [name for name in printed if len(printed) > 1 and printed[name] == max(printed.values())]
        return cells | {name: Best(*cells[name]) for name in best}


def paper_table(rows: Sequence[Row]) -> Table:
    """Return the table of the finished rows, followed by the published figures that compare with them."""
    columns = _columns([row for row in rows if row.finished])
    own = dict.fromkeys(name for column in columns for name in column.rows)
    quoted = dict.fromkeys(name for column in columns for name in column.quotes)
    records: list[dict[str, Cell]] = [{"Method": name} for name in own | quoted]
    headings = {}
    for column in columns:
        for field, metric in _METRICS.items():
            key, cells = f"{column.dataset} {column.split} {metric}", column.cells(field)
            headings[key] = (column.dataset, column.split, metric)
            for name, record in zip(own | quoted, records, strict=True):
                record[key] = cells.get(name)
    notes = list(_notes(columns)) if columns else []
    return Table("paper", "Table for a paper", records, notes, _DECIMALS, headings, rule_before=len(own))


def _columns(rows: Sequence[Row]) -> list[_Column]:
    groups = [
        group
        for of_dataset in group_by(rows, lambda row: _dataset(row.first))
        for alike in group_by(
            of_dataset, lambda row: (_split(row.first), sorted(row.first.results["classes"]))
        )
        for group in on_same_images(alike)
    ]
    headings = [(_dataset(group[0].first), _split(group[0].first)) for group in groups]
    # Lines are joined by their labels, so a label must mean the same in every column.
    beside_published = any(map(_quotes, groups)) or len({dataset for dataset, _ in headings}) > 1
    names = _line_names(groups, beside_published)
    return [
        _Column(
            dataset,
            split if headings.count((dataset, split)) == 1 else f"{split} [{group[0].first.name}]",
            dict(zip(lines, group, strict=True)),
            {f"{method_title(quote.settings)} (quoted)": quote for quote in _quotes(group)},
        )
        for (dataset, split), group, lines in zip(headings, groups, names, strict=True)
    ]


def _line_names(columns: Sequence[Sequence[Row]], beside_published: bool) -> list[list[str]]:
    """Label each column's rows. A label that stands for several recipes gets the name of each one's run."""
    everyone = [row.first for rows in columns for row in rows]
    labelled: list[list[tuple[str, Run]]] = []
    recipes: dict[str, set[frozenset[str]]] = {}
    for rows in columns:
        runs = [row.first for row in rows]
        rivals = [run for run in everyone if _dataset(run) == _dataset(runs[0])]
        labelled.append([])
        for run in runs:
            name = label(run, rivals, known=_IN_THE_HEADING, beside_published=beside_published)
            changes = distinguishing_settings(run, rivals, _IN_THE_HEADING, beside_published)
            is_only_counted = name.endswith(SETTINGS_CHANGED)
            name += remarks(run, runs)
            recipes.setdefault(name, set()).add(frozenset(changes if is_only_counted else ()))
            labelled[-1].append((name, run))
    names = []
    for column in labelled:
        uses = Counter(name for name, _ in column)
        names.append(
            [
                name if uses[name] == len(recipes[name]) == 1 else f"{name} [{run.name}]"
                for name, run in column
            ]
        )
    return names


def _quotes(rows: Sequence[Row]) -> list[Quote]:
    """Return the published figures on a column's benchmark that have the backbone of one of its rows."""
    backbones = {row.first.settings["model.backbone"] for row in rows}
    quotes = [quote for quote in quotes_on(rows[0].first) if quote.settings["model.backbone"] in backbones]
    return [quote for quote in quotes if quote.figures.keys() & _METRICS.keys()]


def _dataset(run: Run) -> str:
    entry = DATASETS.get(run.settings["data.dataset"])
    name = entry.about.title if entry and entry.about.title else run.dataset
    return f"{name} (partial)" if run.is_partial else name


def _split(run: Run) -> str:
    """Name the tasks as `split=` does, and add what differs from a whole benchmark's test images."""
    sizes = [len(classes) for classes in run.task_classes]
    regular = len(sizes) > 1 and len(set(sizes[1:])) == 1
    parts = [f"{sizes[0]}-{sizes[1]}" if regular else f"{'+'.join(map(str, sizes))} classes"]
    if regular and not run.has_every_class:
        parts.append(run.length)
    if share := run.settings["data.validation"]:
        parts.append(f"{100 * share:g} % validation")
    elif run.is_cross_validated:
        parts.append("cross-validation")
    if run.added_after:
        parts.append("added")
    return ", ".join(parts)


def _notes(columns: Sequence[_Column]) -> Iterator[str]:
    rows = [row for column in columns for row in column.rows.values()]
    fewest, most = min(len(row.runs) for row in rows), max(len(row.runs) for row in rows)
    seeds = str(most) if fewest == most else f"{fewest} to {most}"
    spread = f"as mean ± sample standard deviation over {seeds} seeds" if most > 1 else "of one seed"
    has_bound = any(row.first.settings["method.name"] == "joint" for row in rows)
    yield (
        f"Accuracy in percent, {spread}. Avg is the mean over tasks, and Last follows the last task. "
        "A split M-N has M classes in the first task and N in each later one. "
        f"The best of a column is bold{', not counting the upper bound' if has_bound else ''}."
    )
    for column in columns:
        yield from _differences(column)
    if doubtful := [name for column in columns for name, row in column.rows.items() if row.warnings]:
        yield f"The report lists warnings for: {'; '.join(dict.fromkeys(doubtful))}."
    quotes = [(column, quote) for column in columns for quote in column.quotes.values()]
    for cited in group_by(quotes, lambda pair: pair[1].credit):
        places: dict[str, list[str]] = {}  # by method
        for column, quote in cited:
            places.setdefault(method_title(quote.settings), []).append(f"{column.dataset} {column.split}")
        parts = [
            f"{', '.join(alike)} on {', '.join(places[alike[0]])}" for alike in group_by(places, places.get)
        ]
        yield f"Quoted from {cited[0][1].credit}: {'; '.join(parts)}."


def _differences(column: _Column) -> Iterator[str]:
    """Name what keeps a column's lines from being compared. Labels leave it out where it is as published."""
    for aspect, describe in (("Backbone", _backbone), ("Memory", _memory), ("Prediction rule", _rule)):
        names: dict[str, list[str]] = {}
        for name, row in column.rows.items():
            names.setdefault(describe(row.first), []).append(name)
        if len(names) > 1:
            detail = "; ".join(f"{value} ({' / '.join(lines)})" for value, lines in names.items())
            yield f"{aspect} on {column.dataset} {column.split}: {detail}."


def _backbone(run: Run) -> str:
    return ("pretrained " if run.settings["model.pretrained"] else "") + run.settings["model.backbone"]


def _memory(run: Run) -> str:
    return ", ".join(f"{key}={value}" if key else value for key, value in memory_facts(run).items())


def _rule(run: Run) -> str:
    return run.results["rule"]
