"""Labels for a report's rows: the method, and the settings that set it apart from the other rows."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cpns.engine.analysis.names import shorten
from cpns.engine.analysis.report.published import default_settings
from cpns.engine.analysis.report.runs import Run

_SPELLINGS = (
    *("DER", "FOSTER", "TagFex", "TagFex-P", "LwF", "LwF-replay", "iCaRL", "BiC", "LUCIR"),
    *("Finetune", "Joint"),
    *("SimpleCIL", "NCM", "Ridge", "RanPAC", "CPNS", "CafeBoost", "GeoDL", "CwD", "CSCCT"),
)
_TITLES = {title.lower().replace("-", "_"): title for title in _SPELLINGS}
_MOST_TELLING = ("model.backbone", "scenario.", "memory.", "data.", "plugin.", "method.")
_SYMBOLS = {"plugin.lam": "λ", "method.lam": "λ", "plugin.gamma": "γ", "plugin.beta": "β"}
_SETTINGS_IN_A_LABEL = 3
_LONGEST_VALUE = 30


def title(name: str) -> str:
    return _TITLES.get(name, name)


def method_title(run: Run) -> str:
    """Name a run's method and plug-in. A custom one goes by the name of its class."""
    parts = [
        (run.settings[f"{part}.name"], run.settings[f"{part}._target_"]) for part in ("method", "plugin")
    ]
    names = [target.rpartition(".")[2] if name == "custom" else title(name) for name, target in parts]
    return " + ".join(name for name in names if name != "none")


def show(value: Any) -> str:
    """Format a value as it is written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def differing_settings(runs: Sequence[Run]) -> dict[str, Counter[str]]:
    """Count how often each value occurs, for each setting that differs among the runs that have it."""
    values: dict[str, Counter[str]] = {}
    for run in runs:
        for key, value in run.settings.items():
            if key != "seed" and not key.endswith((".name", "._target_")):
                values.setdefault(key, Counter())[show(value)] += 1
    return {key: counts for key, counts in values.items() if len(counts) > 1}


def label_rows(runs: Sequence[Run]) -> list[str]:
    """Label each run, which stands for a row, by its `run.name` or else by what tells it apart."""
    labels, datasets = [], {run.dataset for run in runs}
    for run in runs:
        kind = method_title(run), run.dataset
        rivals = [o for o in runs if (method_title(o), o.dataset) == kind and not o.results.get("name")]
        parts = kind if len(datasets) > 1 else kind[:1]
        labels.append(run.results.get("name") or ", ".join([*parts, *_departures(run, rivals)]))
    return labels


def _departures(run: Run, rivals: Sequence[Run]) -> list[str]:
    """List settings that set the run apart, each from a rival that the earlier ones did not."""
    differing = differing_settings(rivals)
    defaults = {key: show(value) for key, value in default_settings(run).items() if key != "data.dataset"}
    shown = {key: show(value) for key, value in run.settings.items() if key in differing}
    keys = [key for key in shown if shown[key] != _omitted_value(differing[key], defaults.get(key))]
    # A rare value says most about its row.
    keys.sort(key=lambda key: (differing[key][shown[key]], _rank(key)))
    named = []
    for key in keys:
        alike = [other for other in rivals if show(other.settings.get(key)) == shown[key]]
        if len(alike) < len(rivals):
            named.append(f"{_short(key)} = {shorten(shown[key], _LONGEST_VALUE)}")
        rivals = alike
    return named[:_SETTINGS_IN_A_LABEL]


def _short(key: str) -> str:
    """Shorten a setting's name. The title has named the method and the plug-in already."""
    return _SYMBOLS.get(key) or re.sub(r"^(method|plugin|model)\.(options\.)?", "", key)


def _omitted_value(counts: Counter[str], default: str | None) -> str | None:
    """Return the value that labels omit: the default if a row has it, or else that of most rows."""
    if default in counts:
        return default
    value, count = counts.most_common(1)[0]
    return value if 2 * count > counts.total() else None


def _rank(key: str) -> int:
    ranks = (rank for rank, start in enumerate(_MOST_TELLING) if key.startswith(start))
    return next(ranks, len(_MOST_TELLING))
