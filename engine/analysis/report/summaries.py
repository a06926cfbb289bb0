"""The tables of a report."""

from collections.abc import Sequence

from cpns.engine.analysis.report.labels import differing_settings, method_title, readers_of, shown_value
from cpns.engine.analysis.report.published import published_for
from cpns.engine.analysis.report.rows import Row, rows_by_value
from cpns.engine.analysis.report.runs import Run
from cpns.engine.analysis.table import Cell, Measured, Table

_METRICS = {"last": "Last", "avg": "Avg", "forgetting": "Forgetting", "base_forgetting": "Base forgetting"}
_SIZES = {
    "Parameters (M)": ("parameters", 1e6),
    "Model (MB)": ("model_mb", 1),
    "Exemplars (MB)": ("exemplar_mb", 1),
}


def results_table(rows: Sequence[Row], notes: Sequence[str]) -> Table:
    records = []
    for row in rows:
        published = published_for(row.first)
        figures = published.figures if published else {}
        record: dict[str, Cell] = {"Row": row.number, "Recipe": row.label, "Seeds": len(row.runs)}
        for field, name in _METRICS.items():
            record |= {name: measured(row, field), f"Published {name}": figures.get(field)}
        record |= {name: _mean(row, *field) for name, field in _SIZES.items()}
        record["PFLOP"] = _mean(row, "pflop", 1)
        records.append(record | {"Minutes": measured(row, "seconds", unit=60)})
    return Table("results", "Results", records, notes)


def rules_table(rows: Sequence[Row]) -> Table:
    rules = dict.fromkeys(rule for row in rows for rule in row.first.rules)
    records: list[dict[str, Cell]] = [
        {"Row": row.number, "Recipe": row.label, "Reported": row.first.results["rule"]}
        | {
            f"{_METRICS[field]}, {rule}": measured(row, field, rule)
            for rule in rules
            for field in ("last", "avg")
        }
        for row in rows
    ]
    return Table("rules", "By prediction rule", records)


def settings_table(rows: Sequence[Row]) -> Table:
    records, runs = [], [row.first for row in rows]
    for key in differing_settings(runs):
        readers = {run.path for run in readers_of(key, runs)}
        values = [(shown_value(row.first.settings, key), row) for row in rows if row.first.path in readers]
        records += [{"Setting": key, "Value": value, "In": where} for value, where in rows_by_value(values)]
    return Table("settings", "Settings that differ", records)


def runs_table(rows: Sequence[Row], runs: Sequence[Run]) -> Table:
    numbered: list[tuple[int | None, Run]] = [(row.number, run) for row in rows for run in row.runs]
    records: list[dict[str, Cell]] = []
    for number, run in numbered + [(None, run) for run in runs if not run.results]:
        results = run.results
        state = "finished" if results.get("finished") else "unfinished" if results else "no results yet"
        records.append(
            {
                "Row": number,
                "Folder": run.name,
                "Method": method_title(run.settings),
                "Seed": run.seed,
                "State": state,
            }
            | {"Tasks": len(results.get("accuracy", []))}
            | {"Last": results.get("last"), "Avg": results.get("avg")}
            | {"Minutes": results["seconds"] / 60 if results else None}
            | {"Hardware": run.hardware if results else None}
            | {"Scored on": run.scored_on if results else None, "Version": run.provenance["cpns_version"]}
        )
    return Table("runs", "Runs", records)


def classes_table(rows: Sequence[Row]) -> Table:
    tasks = [(task, row) for row in rows for task in enumerate(row.first.task_classes, 1)]
    records: list[dict[str, Cell]] = [
        {"Task": number, "Classes": ", ".join(names), "In": where}
        for (number, names), where in rows_by_value(tasks)
    ]
    return Table("classes", "Classes of each task", records)


def _mean(row: Row, field: str, unit: float) -> float | None:
    found = measured(row, field, unit=unit)
    return found.mean if found else None


def measured(row: Row, field: str, rule: str | None = None, unit: float = 1) -> Measured | None:
    spread = row.spread(field, rule)
    if spread is None:
        return None
    mean, deviation = spread
    return Measured(float(mean) / unit, None if deviation is None else float(deviation) / unit)
