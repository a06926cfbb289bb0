"""Groups runs into the rows of a report: the seeds of one recipe."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cpns.engine.analysis.report.labels import label_recipes
from cpns.engine.analysis.report.runs import Run

Item = TypeVar("Item")
Spread = tuple[NDArray[np.float64], NDArray[np.float64] | None]


@dataclass(frozen=True)
class Row:
    number: int
    label: str
    runs: list[Run]

    @property
    def first(self) -> Run:
        """The runs differ in seed, scores and perhaps hardware, so any of them can speak for the rest."""
        return self.runs[0]

    @property
    def finished(self) -> bool:
        return self.first.results["finished"]

    @property
    def title(self) -> str:
        return f"{self.number}. {self.label}"

    def spread(self, field: str, rule: str | None = None) -> Spread | None:
        """A field of results.json over the seeds. None if one of them is too old to have it."""
        values = [(run.rules.get(rule, {}) if rule else run.results).get(field) for run in self.runs]
        return None if None in values else mean_and_deviation(values)


def mean_and_deviation(values: Sequence[Any]) -> Spread:
    """The sample deviation (over n − 1), which a single value does not have."""
    array = np.asarray(values, dtype=np.float64)
    return array.mean(0), array.std(0, ddof=1) if len(array) > 1 else None


def group_by(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    """In order of first appearance. A key is anything that JSON can hold."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(json.dumps(key(item), sort_keys=True), []).append(item)
    return list(groups.values())


def make_rows(runs: Sequence[Run]) -> list[Row]:
    """Finished rows come first. A run that has not ended a task yet is in no row."""
    scored = sorted((run for run in runs if run.results), key=lambda run: not run.results["finished"])
    groups = [part for group in group_by(scored, _experiment) for part in _with_distinct_seeds(group)]
    firsts = [group[0] for group in groups]
    labels = [
        label + "".join(f" ({mark})" for mark in _marks(run, firsts))
        for label, run in zip(label_recipes(firsts), firsts, strict=True)
    ]
    uses = Counter(labels)
    return [
        Row(number, label if uses[label] == 1 else f"{label} [{group[0].name}]", group)
        for number, (label, group) in enumerate(zip(labels, groups, strict=True), 1)
    ]


def row_numbers(rows: Iterable[Row]) -> str:
    """As in "rows 1-3, 5"."""
    spans: list[list[int]] = []
    for number in sorted({row.number for row in rows}):
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    parts = [f"{span[0]}-{span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans]
    return ("rows " if sum(map(len, spans)) > 1 else "row ") + ", ".join(parts)


def _experiment(run: Run) -> Any:
    """The recipe names neither `scenario.max_tasks` nor the data's folder, but the classes show both."""
    return run.settings | {"seed": None}, run.results["finished"], run.task_classes, run.results.get("name")


def _with_distinct_seeds(runs: list[Run]) -> Iterator[list[Run]]:
    """A repeated seed is no new sample, and would shrink the deviation. It is mostly another runtime."""
    repeats = len({run.seed for run in runs}) < len(runs)
    for alike in group_by(runs, lambda run: repeats and run.results["runtime"]):
        by_seed = group_by(sorted(alike, key=lambda run: run.seed), lambda run: run.seed)
        for attempt in range(max(map(len, by_seed))):
            yield [attempts[attempt] for attempts in by_seed if attempt < len(attempts)]


def _marks(run: Run, others: Sequence[Run]) -> Iterator[str]:
    tasks = len(run.classes_seen)
    length = f"{tasks} task{'s' * (tasks > 1)}"
    if run.results.get("reconstructed"):
        yield "our reconstruction"
    if run.added_after:
        yield "added to an earlier run"
    if not run.results["finished"]:
        yield f"unfinished: {length}"
    elif any(
        other.classes_seen[:tasks] == run.classes_seen != other.classes_seen
        for other in others
        if other.added_after == run.added_after
    ):
        yield f"stopped after {length}"
