"""The table that `cpns add` and `cpns edit` print."""

from typing import Any

from cpns.engine.analysis.table import format_table
from cpns.engine.commands.status import escaped


def print_by_class(rows: list[dict[str, Any]]) -> None:
    cells, worse = [], []
    for row in rows:
        name, before, after = escaped(row["label"]), row["before"], row["after"]
        percents = ["-" if percent is None else f"{percent:.1f}" for percent in (before, after)]
        cells.append([name, f"{row['held_out']:,}", *percents])
        if before and after < before:
            worse.append(name)
    print(format_table(["Class", "Held out", "Before", "After"], cells, align="lrrr"))
    print(f"Worse than before: {', '.join(worse)}" if worse else "No class is worse than before.")
