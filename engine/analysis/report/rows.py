"""Groups runs into the rows of a report. A row holds the seeds of one configuration."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cpns.engine.analysis.report.labels import label_rows
from cpns.engine.analysis.report.runs import Run
from cpns.engine.analysis.report.sameness import other_code, other_images, partition, same_images

Item = TypeVar("Item")
Spread = tuple[NDArray[np.float64], NDArray[np.float64] | None]


@dataclass(frozen=True)
class Row:
    number: int
    label: str
    runs: list[Run]

    @property
    def first(self) -> Run:
        """The run that stands for the row. The others differ only in seed, scores and perhaps hardware."""
        return self.runs[0]

    @property
    def finished(self) -> bool:
        return self.first.results["finished"]

    @property
    def title(self) -> str:
        return f"{self.number}. {self.label}"

    @property
    def by_seed(self) -> dict[int, Run]:
        return {run.seed: run for run in self.runs}

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for run in self.runs for warning in run.provenance["warnings"]))

    def spread(self, field: str, rule: str | None = None) -> Spread | None:
        """Return a result's mean and deviation over the seeds, or None if a run is too old to have it."""
        values = [(run.rules.get(rule, {}) if rule else run.results).get(field) for run in self.runs]
        return None if None in values else mean_and_deviation(values)


def mean_and_deviation(values: Sequence[Any]) -> Spread:
    """Return the mean and the sample standard deviation, which is None for a single value."""
    array = np.asarray(values, dtype=np.float64)
    return array.mean(0), array.std(0, ddof=1) if len(array) > 1 else None


def group_by(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    """Group items by a key that JSON can hold, in order of first appearance."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(json.dumps(key(item), sort_keys=True), []).append(item)
    return list(groups.values())


def make_rows(runs: Sequence[Run]) -> list[Row]:
    """Group runs into rows, the finished ones first. A run that has not ended a task yet is in none."""
    scored = sorted((run for run in runs if run.results), key=lambda run: not run.results["finished"])
    groups = [
        part
        for alike in group_by(scored, _experiment)
        for same in partition(
            alike, lambda run, other: same_images(run, other) and not other_code(run, other)
        )
        for part in _with_distinct_seeds(same)
    ]
    firsts = [group[0] for group in groups]
    labels = [label + remarks(run, firsts) for label, run in zip(label_rows(firsts), firsts, strict=True)]
    uses = Counter(labels)
    return [
        Row(number, label if uses[label] == 1 else f"{label} [{group[0].name}]", group)
        for number, (label, group) in enumerate(zip(labels, groups, strict=True), 1)
    ]


def on_same_images(rows: Iterable[Row]) -> list[list[Row]]:
    """Split rows that are known to have had other images."""
    return partition(rows, lambda row, other: not other_images(row.first, other.first))


def shared_seeds(rows: Iterable[Row]) -> list[int]:
    return sorted(set.intersection(*(set(row.by_seed) for row in rows)))


def paired_difference(row: Row, reference: Row) -> Spread | None:
    """Return the row's accuracy minus the reference's after each task, over the seeds that both have.

    It is NaN after a task at which the two had not seen the same classes, and None without a shared seed.
    """
    if not (seeds := shared_seeds([row, reference])):
        return None

    def by_classes(run: Run) -> dict[frozenset[str], float]:
        seen = (frozenset(run.results["classes"][:count]) for count in run.classes_seen)
        return dict(zip(seen, run.results["accuracy"], strict=True))

    pairs = [(by_classes(row.by_seed[seed]), by_classes(reference.by_seed[seed])) for seed in seeds]
    return mean_and_deviation([[own[seen] - other.get(seen, np.nan) for seen in own] for own, other in pairs])


def row_numbers(rows: Iterable[Row]) -> str:
    """Name rows by number, as in "rows 1-3, 5"."""
    spans: list[list[int]] = []
    for number in sorted({row.number for row in rows}):
        if spans and spans[-1][-1] == number - 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    parts = [f"{span[0]}-{span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans]
    return ("rows " if sum(map(len, spans)) > 1 else "row ") + ", ".join(parts)


def rows_by_value(pairs: Iterable[tuple[Item, Row]]) -> list[tuple[Item, str]]:
    """Return each distinct value with the `row_numbers` of the rows that it is paired with."""
    groups = group_by(pairs, lambda pair: pair[0])
    return [(group[0][0], row_numbers(row for _, row in group)) for group in groups]


def _experiment(run: Run) -> Any:
    """Return what a row's runs share besides their images and code. The classes show `scenario.max_tasks`."""
    unknown_code = run.has_own_code and run.provenance["code_digest"] is None
    scores = run.results["finished"], run.is_cross_validated, run.is_partial, run.added_after
    return run.settings | {"seed": None}, scores, run.task_classes, run.results.get("name"), unknown_code


def _with_distinct_seeds(runs: list[Run]) -> Iterator[list[Run]]:
    """Split runs that repeat a seed, mostly on another runtime. They would shrink the deviation."""
    repeats = len({run.seed for run in runs}) < len(runs)
    for alike in group_by(runs, lambda run: repeats and run.results["runtime"]):
        by_seed = group_by(sorted(alike, key=lambda run: run.seed), lambda run: run.seed)
        for attempt in range(max(map(len, by_seed))):
            yield [attempts[attempt] for attempts in by_seed if attempt < len(attempts)]


def remarks(run: Run, others: Sequence[Run]) -> str:
    """Return what a label must add in brackets, because no setting shows it."""
    return "".join(f" ({remark})" for remark in _remarks(run, others))


def _remarks(run: Run, others: Sequence[Run]) -> Iterator[str]:
    tasks = len(run.classes_seen)
    if any(other.dataset == run.dataset and other_images(run, other) for other in others):
        yield f"images {(run.provenance['images_digest'] or run.fingerprint or 'unknown')[:7]}"
    if any(other_code(run, other) for other in others):
        yield f"code {str(run.provenance['code_digest'])[:7]}"
    if run.is_cross_validated and not all(other.is_cross_validated for other in others):
        yield "cross-validation"
    if run.results.get("reconstructed"):
        yield "our reconstruction"
    if run.added_after:
        yield "added to an earlier run"
    if not run.results["finished"]:
        yield f"unfinished: {run.length}"
    elif any(
        other.classes_seen[:tasks] == run.classes_seen != other.classes_seen
        for other in others
        if other.added_after == run.added_after
    ):
        yield f"stopped after {run.length}"
