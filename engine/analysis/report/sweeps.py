"""Finds sweeps: finished rows that differ in one setting and in nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cpns.engine.analysis.report.labels import differing_settings, show
from cpns.engine.analysis.report.rows import Row, group_by, shared_seeds
from cpns.engine.analysis.report.sameness import other_code, other_images, partition


@dataclass(frozen=True)
class Sweep:
    setting: str
    rows: list[Row]  # one for each value, in the order of the values

    @property
    def values(self) -> list[str]:
        return [show(row.first.settings[self.setting]) for row in self.rows]

    @property
    def is_numeric(self) -> bool:
        return all(type(row.first.settings[self.setting]) in (int, float) for row in self.rows)


def find_sweeps(rows: Sequence[Row]) -> list[Sweep]:
    finished = [row for row in rows if row.finished]
    settings = differing_settings([row.first for row in finished])
    return [sweep for setting in settings for sweep in _sweeps_over(setting, finished)]


def _sweeps_over(setting: str, rows: Sequence[Row]) -> Iterator[Sweep]:
    def alike(row: Row, other: Row) -> bool:
        first, second = row.first, other.first
        return (
            sorted(first.results["classes"]) == sorted(second.results["classes"])
            and _differ_only_in(setting, first.settings, second.settings)
            and not (other_images(first, second) or other_code(first, second))
        )

    def order(row: Row) -> tuple[bool, float, str]:
        value = row.first.settings[setting]
        return (True, value, "") if isinstance(value, int | float) else (False, 0, show(value))

    for group in partition((row for row in rows if setting in row.first.settings), alike):
        sweep = Sweep(setting, [repeats[0] for repeats in group_by(sorted(group, key=order), order)])
        # A choice between two is an ablation, which the table shows as well as a figure could.
        if len(sweep.rows) >= (2 if sweep.is_numeric else 3) and shared_seeds(sweep.rows):
            yield sweep


def _differ_only_in(setting: str, first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Return whether all else is equal, except for counts of epochs that have scaled with the setting."""

    def has_scaled(key: str) -> bool:
        if not (setting.endswith(".epochs") and key.endswith((".milestones", "_epochs"))):
            return False
        counts = [
            each[key] if isinstance(each.get(key), list) else [each.get(key)] for each in (first, second)
        ]
        if len(counts[0]) != len(counts[1]) or None in counts[0] + counts[1]:
            return False
        lengths = first[setting], second[setting]
        # Each count was rounded to a whole epoch.
        return all(abs(a * lengths[1] - b * lengths[0]) <= max(lengths) for a, b in zip(*counts, strict=True))

    others = (first.keys() | second.keys()) - {"seed", setting}
    return all(first.get(key) == second.get(key) or has_scaled(key) for key in others)
