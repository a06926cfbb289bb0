"""What `cpns add`, `cpns edit` and `cpns sync` print of a new run."""

from typing import Any

from cpns.engine.analysis.table import format_table
from cpns.engine.commands.status import escaped


def print_changes(results: dict[str, Any]) -> None:
    """Print each class's accuracy before and after, the outputs that have moved, and the run's score."""
    from cpns.engine.closed_form.evidence import describe_score

    if "by_class" in results:
        _print_by_class(results["by_class"])
    for row in results.get("outputs", ()):
        now = "is gone" if row["after"] is None else f"is now output {row['after']}"
        print(f"Output {row['before']}, {escaped(row['label'])}, {now}.")
    for line in describe_score(results):
        print(line)


def _print_by_class(rows: list[dict[str, Any]]) -> None:
    cells = []
    for row in rows:
        percents = ["-" if row[when] is None else f"{row[when]:.1f}" for when in ("before", "after")]
        cells.append([escaped(row["label"]), f"{row['held_out']:,}", *percents])
    print(format_table(["Class", "Scored", "Before", "After"], cells, align="lrrr"))
    for change in ("worse", "better"):
        if names := [escaped(row["label"]) for row in rows if row["change"] == change]:
            print(f"{change.capitalize()} beyond chance: {', '.join(names)}")
    if any(row["before"] is not None for row in rows) and not any(row["change"] for row in rows):
        print("No class is better or worse beyond chance.")
