"""The table that `cpns add` and `cpns edit` print."""

from typing import Any

from cpns.engine.commands.status import escaped


def print_by_class(rows: list[dict[str, Any]]) -> None:
    names = [escaped(row["label"]) for row in rows]
    width = max(map(len, ["Class", *names]))
    print(f"{'Class':<{width}}  Held out  Before   After")
    for name, row in zip(names, rows, strict=True):
        before, after = ("-" if row[when] is None else f"{row[when]:.1f}" for when in ("before", "after"))
        print(f"{name:<{width}}  {row['held_out']:>8,}  {before:>6}  {after:>6}")
    worse = [
        name for name, row in zip(names, rows, strict=True) if row["before"] and row["after"] < row["before"]
    ]
    print(f"Worse than before: {', '.join(worse)}" if worse else "No class is worse than before.")
