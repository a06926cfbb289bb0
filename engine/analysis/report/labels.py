"""Names for recipes: the method, and the settings that set it apart from the others in a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from cpns.engine.analysis.names import shorten
from cpns.engine.analysis.report.published import default_settings
from cpns.engine.analysis.report.runs import Run

_SPELLINGS = (
    *("DER", "FOSTER", "TagFex", "TagFex-P", "LwF", "LwF-replay", "iCaRL", "BiC", "LUCIR", "Finetune"),
    *("CPNS", "CafeBoost", "GeoDL", "CwD", "CSCCT"),
)
_TITLES = {title.lower().replace("-", "_"): title for title in _SPELLINGS}
_MOST_TELLING = ("model.backbone", "scenario.", "memory.", "data.", "plugin.", "method.")
_SETTINGS_IN_A_LABEL = 4
_LONGEST_VALUE = 40


def title(name: str) -> str:
    return _TITLES.get(name, name)


def method_title(run: Run) -> str:
    """A user's own method or plug-in goes by the name of its class."""
    parts = [
        (run.settings[f"{part}.name"], run.settings[f"{part}._target_"]) for part in ("method", "plugin")
    ]
    names = [target.rpartition(".")[2] if name == "custom" else title(name) for name, target in parts]
    return " + ".join(name for name in names if name != "none")


def show(value: Any) -> str:
    """A value as it is written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def differing_settings(runs: Sequence[Run]) -> dict[str, Counter[str]]:
    """For each setting that differs among the runs that have it, how often each value occurs."""
    values: dict[str, Counter[str]] = {}
    for run in runs:
        for key, value in run.settings.items():
            if key != "seed" and not key.endswith((".name", "._target_")):
                values.setdefault(key, Counter())[show(value)] += 1
    return {key: counts for key, counts in values.items() if len(counts) > 1}


def label_recipes(runs: Sequence[Run]) -> list[str]:
    """A label for each run, where each stands for one row."""
    differing = differing_settings(runs)
    return [", ".join([method_title(run), *_departures(run, differing)]) for run in runs]


def _departures(run: Run, differing: Mapping[str, Counter[str]]) -> list[str]:
    if not differing:
        return []
    defaults = {key: show(value) for key, value in default_settings(run).items() if key != "data.dataset"}
    own = {key: show(value) for key, value in run.settings.items() if key in differing}
    keys = [key for key in own if own[key] != _unsaid(differing[key], defaults.get(key))]
    # A rare value says most about its row.
    keys.sort(key=lambda key: (key != "data.dataset", differing[key][own[key]], _rank(key)))
    named = [f"{key}={shorten(own[key], _LONGEST_VALUE)}" for key in keys]
    if len(named) > _SETTINGS_IN_A_LABEL:
        named[_SETTINGS_IN_A_LABEL - 1 :] = [f"and {len(named) - _SETTINGS_IN_A_LABEL + 1} more"]
    return named


def _unsaid(counts: Counter[str], default: str | None) -> str | None:
    """The value that labels leave out: the method's default if a row has it, or else that of most rows."""
    if default in counts:
        return default
    value, count = counts.most_common(1)[0]
    return value if 2 * count > counts.total() else None


def _rank(key: str) -> int:
    return next(
        (rank for rank, start in enumerate(_MOST_TELLING) if key.startswith(start)), len(_MOST_TELLING)
    )
