"""What `cpns list` shows. Every line comes from a registry, a preset's file or the record of full runs."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import yaml

from cpns.configs import presets
from cpns.configs.datasets import BENCHMARKS, DATASETS
from cpns.configs.methods import METHODS, PLUGINS
from cpns.engine.analysis.report.labels import title
from cpns.engine.analysis.report.published import FOLDER, all_quotes

Line = tuple[str, str, str, str]  # the name, what it is, its paper, and whether we have reproduced it
TOLERANCE = 1.0  # points that a mean of ours may lie below the paper's
LEGEND = (
    f'"yes": full runs of the published preset come within {TOLERANCE:g} point of the paper, or above it. '
    '"not yet": we have no record of a full run.'
)
_NOT_RUN = "not yet"


@cache
def full_runs() -> dict[str, dict[str, Any]]:
    """Return the mean scores of our full-length runs, by the arguments of `+exp=`."""
    return yaml.safe_load((FOLDER / "full_runs.yaml").read_bytes())


def verdict(arguments: str) -> str:
    """Say how our full runs of a preset and split compare with its paper."""
    ours = full_runs()[arguments]
    for quote in all_quotes():
        # A run records its split, which a quote leaves out if it is the preset's own.
        if quote.arguments == arguments or (
            quote.arguments == arguments.split()[0] and _has_split(quote.settings, arguments)
        ):
            shortfalls = [
                quote.figures[field] - ours[field] for field in ("avg", "last") if field in quote.figures
            ]
            return "yes" if max(shortfalls) <= TOLERANCE else f"no: {max(shortfalls):.1f} below"
    return f"run: Avg {ours['avg']:.1f}"


def _has_split(settings: dict[str, Any], arguments: str) -> bool:
    base, increment = settings["scenario.base"], settings["scenario.increment"]
    return arguments.endswith(f" split={base or increment}-{increment}")


def _status(names: Iterable[str], with_name: bool = True) -> str:
    """Sum up the verdicts on these presets: one that is reproduced, or else a miss, or else any run."""
    wanted = set(names)
    verdicts = {arguments: verdict(arguments) for arguments in full_runs() if arguments.split()[0] in wanted}
    if not verdicts:
        return _NOT_RUN
    best = min(verdicts, key=lambda each: (verdicts[each] != "yes", verdicts[each].startswith("run")))
    return f"{verdicts[best]} ({best})" if with_name or " " in best else verdicts[best]


def own_presets() -> Iterator[Line]:
    """Yield a line for each file of configs/exp/, which the first sentence of its comment describes."""
    for name in presets.options("exp"):
        lines = (presets.FOLDER / f"exp/{name}.yaml").read_text(encoding="utf-8").splitlines()
        comment = " ".join(line[2:] for line in lines if line.startswith("# ") and "@package" not in line)
        summary = comment.partition(". ")[0].removesuffix(".").replace("`", "")
        yield name, summary, "", verdict(name) if name in full_runs() else ""  # no paper to reproduce


def preset_families() -> Iterator[Line]:
    """Yield one line for all the published presets of each dataset."""
    for dataset in BENCHMARKS:
        names = [name for name, cell in presets.PUBLISHED.items() if cell[0] == dataset and _paper(name)]
        reproduced = sum(_status([name]).startswith("yes") for name in names)
        summary = f"{len(names)} presets with their papers' settings; `cpns list presets` names them"
        yield f"{dataset}_<method>[_<plugin>]", summary, "the method's", f"{reproduced} of {len(names)}"


def published_presets() -> Iterator[Line]:
    for name, (dataset, method, plugin) in presets.PUBLISHED.items():
        parts = " + ".join(title(part) for part in (method, plugin) if part != "none")
        summary = f"{parts} on {DATASETS[dataset].about.title}"
        yield name, summary, _paper(name), _status([name], with_name=False)


def _paper(preset: str) -> str:
    """Return the paper that reports a preset's method with its plug-in, if there is one."""
    _, method, plugin = presets.PUBLISHED[preset]
    if not METHODS[method].about.paper or plugin in METHODS[method].own_pairings:
        return ""
    return (PLUGINS.get(plugin) or METHODS[method]).about.paper


def methods() -> Iterator[Line]:
    for name, entry in METHODS.items():
        own = [preset for preset, cell in presets.PUBLISHED.items() if cell[1:] == (name, "none")]
        yield name, _summary(entry.about.summary, entry.reconstructed), entry.about.paper, _status(own)


def plugins() -> Iterator[Line]:
    for name, entry in PLUGINS.items():
        hosts = ", ".join(host for host, method in METHODS.items() if name in method.plugins)
        summary = f"{_summary(entry.about.summary, entry.reconstructed)}; on {hosts}"
        own = [preset for preset, cell in presets.PUBLISHED.items() if cell[2] == name]
        yield name, summary, entry.about.paper, _status(own)


def datasets() -> Iterator[Line]:
    for name, entry in DATASETS.items():
        own = [preset for preset, cell in presets.PUBLISHED.items() if cell[0] == name]
        yield name, entry.about.summary, entry.about.paper, _status(own) if own else ""


def _summary(summary: str, reconstructed: bool) -> str:
    return f"{summary} (our reconstruction)" if reconstructed else summary
