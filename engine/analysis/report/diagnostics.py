"""The course of CPNS's terms over a run, from its TensorBoard events."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cpns.engine.analysis.report.charts import WIDTH, wrap

# A panel's title, and its terms.
_PANELS = {
    "Risk": ("intra_risk", "inter_risk"),
    "Indicator risk": ("intra_indicator", "inter_indicator"),
    "PNS estimate": ("intra_pns", "inter_pns"),
    "Distance of the counterfactual": ("intra_distance", "inter_distance"),
    "Projection loss": ("projection",),
}


@dataclass(frozen=True)
class Diagnostics:
    terms: dict[str, NDArray[np.float64]]  # [readings, 2]: step and value, through all stages
    task_ends: list[int]  # steps


def read_diagnostics(run: Path) -> Diagnostics | None:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not (run / "tensorboard").is_dir():
        return None
    # 0 keeps every reading. What an interrupted attempt logged is dropped, as it is in TensorBoard.
    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    readings: dict[str, list[tuple[int, float]]] = {}
    task_ends: set[int] = set()
    for tag in events.Tags()["scalars"]:
        group, _, name = tag.rpartition("/")
        points = [(event.step, event.value) for event in events.Scalars(tag)]
        if name.startswith("cpns_"):
            readings.setdefault(name.removeprefix("cpns_"), []).extend(points)
        elif group == "accuracy" and name != "during_training":
            task_ends.update(step for step, _ in points)
    terms = {name: np.array(sorted(points)) for name, points in readings.items()}
    return Diagnostics(terms, sorted(task_ends)) if terms else None


def diagnostics_chart(diagnostics: Diagnostics, title: str) -> Figure:
    panels = {name: terms for name, terms in _PANELS.items() if diagnostics.terms.keys() & set(terms)}
    figure = Figure((WIDTH, 0.9 + 1.15 * len(panels)))
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (name, terms) in zip(column, panels.items(), strict=True):
        for term in (term for term in terms if term in diagnostics.terms):
            steps, values = diagnostics.terms[term].T
            # Each task has a new extractor, so no line joins two tasks.
            breaks = np.searchsorted(steps, diagnostics.task_ends, side="right")
            line = np.insert(steps, breaks, np.nan), np.insert(values, breaks, np.nan)
            colour = "C0" if term.startswith("intra") else "C1"
            axes.plot(*line, ".-", color=colour, lw=1, markersize=2, label=term.partition("_")[0])
        for end in diagnostics.task_ends:
            axes.axvline(end, color="0.7", lw=0.6)
        axes.grid(False, axis="x")
        axes.set_title(name, loc="left", pad=3)
    column[-1].set_xlabel("Step (a grey line ends each task)")
    figure.legend(*column[0].get_legend_handles_labels(), loc="outside lower right", ncols=2)
    figure.suptitle(wrap(title))
    return figure
