"""Finds sweeps: finished rows that differ in one setting and in nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cpns.engine.analysis.report.labels import differing_settings, show
from cpns.engine.analysis.report.rows import Row, group_by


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
    def the_rest(row: Row) -> object:
        return row.first.settings | {"seed": None, setting: None}, sorted(row.first.results["classes"])

    def order(row: Row) -> tuple[bool, float, str]:
        value = row.first.settings[setting]
        return (True, value, "") if isinstance(value, int | float) else (False, 0, show(value))

    for alike in group_by((row for row in rows if setting in row.first.settings), the_rest):
        sweep = Sweep(setting, [repeats[0] for repeats in group_by(sorted(alike, key=order), order)])
        # A choice between two is an ablation, which the table shows as well as a figure could.
        if len(sweep.rows) >= (2 if sweep.is_numeric else 3):
            yield sweep
