"""Labels for a report's rows: the method, and the settings that set it apart from the other rows.

A reader takes what a label names for the cause of a difference. So it names all such settings, or none.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from cpns.configs import presets
from cpns.configs.methods import METHODS, PLUGINS
from cpns.configs.published import matching_own_preset
from cpns.configs.schema import NEUTRAL_VALUES
from cpns.configs.unused import unused_settings
from cpns.engine.analysis.names import shorten
from cpns.engine.analysis.report.published import default_settings
from cpns.engine.analysis.report.runs import Run

SETTINGS_CHANGED = "settings changed"  # ends a label that only counts them
_IN_THE_TITLE = ("seed", "method.name", "method._target_", "plugin.name", "plugin._target_")
_SYMBOLS = {"plugin.lam": "λ", "method.lam": "λ", "plugin.gamma": "γ", "plugin.beta": "β"}
_SETTINGS_IN_A_LABEL = 4
_LONGEST_VALUE = 30


def title(name: str) -> str:
    entry = METHODS.get(name) or PLUGINS.get(name)
    return entry.about.title if entry and entry.about.title else name


def method_title(settings: dict[str, Any]) -> str:
    """Name the method and the plug-in. A custom one goes by the name of its class."""
    parts = [(settings[f"{part}.name"], settings[f"{part}._target_"]) for part in ("method", "plugin")]
    names = [re.split("[.:]", target)[-1] if name == "custom" else title(name) for name, target in parts]
    return " + ".join(name for name in names if name != "none")


def show(value: Any) -> str:
    """Format a value as it is written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def shown_value(settings: dict[str, Any], key: str) -> str:
    """Format a setting's value, which a run's results leave out if it is neutral."""
    return show(settings.get(key, NEUTRAL_VALUES.get(key, [None])[0]))


def readers_of(key: str, runs: Sequence[Run]) -> list[Run]:
    """Return the runs to which a setting applies. Those of `method.*` and `plugin.*` belong to one class."""
    if (section := key.partition(".")[0]) not in ("method", "plugin"):
        return [run for run in runs if not _ignores(run, key)]
    owners = {run.settings[f"{section}._target_"] for run in runs if key in run.settings}
    return [run for run in runs if run.settings[f"{section}._target_"] in owners]


def _ignores(run: Run, key: str) -> bool:
    entry = METHODS.get(run.settings["method.name"])
    return entry is not None and any(f"{key}.".startswith(f"{name}.") for name in entry.ignores)


def differing_settings(runs: Sequence[Run]) -> dict[str, Counter[str]]:
    """Count how often each value occurs, for each setting that differs among the runs that read it."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _IN_THE_TITLE)
    values = {key: Counter(shown_value(run.settings, key) for run in readers_of(key, runs)) for key in keys}
    return {key: counts for key, counts in values.items() if len(counts) > 1}


def label_rows(runs: Sequence[Run]) -> list[str]:
    """Label each run, which stands for a row. The dataset is named if there are several."""
    several = len({run.dataset for run in runs}) > 1
    labels = []
    for run in runs:
        rivals = [other for other in runs if other.dataset == run.dataset]
        labels.append(label(run, rivals, also=[run.dataset] if several else []))
    return labels


def label(
    run: Run,
    rivals: Sequence[Run],
    *,
    also: Sequence[str] = (),
    known: Collection[str] = (),
    beside_published: bool = False,
) -> str:
    """Return the run's `run.name`, or else its method, `also`, and what sets it apart from its rivals.

    The settings that the reader has been told elsewhere are `known`. With `beside_published`, the method's
    published preset counts as a rival.
    """
    if name := run.results.get("name"):
        return name
    parts = distinguishing_settings(run, rivals, known, beside_published)
    if len(parts) > _SETTINGS_IN_A_LABEL:
        parts = [matching_own_preset(run.settings) or f"{len(parts)} {SETTINGS_CHANGED}"]
    return ", ".join([method_title(run.settings), *also, *parts])


def distinguishing_settings(
    run: Run, rivals: Sequence[Run], known: Collection[str], beside_published: bool
) -> list[str]:
    """Return the settings that the run's label stands for, each as "key = value"."""
    keys = _departures(run, rivals) | (_changes_to_published(run) if beside_published else {})
    unused = unused_settings(run.settings)
    return [
        f"{_short(key)} = {shorten(shown_value(run.settings, key), _LONGEST_VALUE)}"
        for key in keys
        if key not in known and key not in unused
    ]


def _departures(run: Run, rivals: Sequence[Run]) -> dict[str, None]:
    """Return the settings that differ among the rivals, and in which this run has no usual value."""
    keys = []
    for key in differing_settings(rivals):
        readers = readers_of(key, rivals)
        if key.startswith(("method.", "plugin.")):
            target = f"{key.partition('.')[0]}._target_"
            readers = [other for other in readers if other.settings[target] == run.settings[target]]
        if any(other is run for other in readers) and not _is_usual(key, run, readers):
            keys.append(key)
    return dict.fromkeys(keys)


def _is_usual(key: str, run: Run, readers: Sequence[Run]) -> bool:
    """Return whether the value is its method's published one or, if no row has that, that of most rows."""
    values = [shown_value(other.settings, key) for other in readers]
    if len(set(values)) > 1 and any(_is_published(key, other) for other in readers):
        return _is_published(key, run)
    return 2 * values.count(shown_value(run.settings, key)) > len(values)


def _is_published(key: str, run: Run) -> bool:
    defaults = default_settings(run)
    return bool(defaults) and shown_value(run.settings, key) == shown_value(defaults, key)


def _changes_to_published(run: Run) -> dict[str, None]:
    """Return the settings in which a run of one of our methods departs from its published preset."""
    names = (run.settings[key] for key in ("data.dataset", "method.name", "plugin.name"))
    if presets.published_name(*names) not in presets.PUBLISHED:
        return {}
    keys = (key for key in default_settings(run) | run.settings if key not in _IN_THE_TITLE)
    return dict.fromkeys(key for key in keys if not _is_published(key, run))


def _short(key: str) -> str:
    """Shorten a setting's name. The title has named the method and the plug-in already."""
    return _SYMBOLS.get(key) or re.sub(r"^(method|plugin|model)\.(options\.)?", "", key)
