"""Sums up the records of full-length runs in bench/results/ for `cpns list`: `python bench/full_runs.py`.

An installed package has no bench/, so it carries this summary.
"""

import re
from pathlib import Path
from statistics import mean
from typing import Any

import yaml

import evidence

SUMMARY = evidence.ROOT / "engine/analysis/report/full_runs.yaml"
_HEADER = "# Mean scores of our full-length runs, by preset. `python bench/full_runs.py` writes this file.\n"


def summarise(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the mean scores of the runs in `folder` that trained a whole, unchanged preset."""
    by_preset: dict[str, dict[int, dict[str, Any]]] = {}
    for path in sorted(folder.glob("*-seed*.json")):
        record = evidence.read(path)
        if preset := _preset_of(record):
            by_preset.setdefault(preset, {})[record["recipe"]["seed"]] = record
    return {
        preset: {"seeds": sorted(runs)}
        | {field: round(mean(run[field] for run in runs.values()), 2) for field in ("avg", "last")}
        for preset, runs in by_preset.items()
    }


def _preset_of(record: dict[str, Any]) -> str | None:
    """Return the published preset and split that a run equals, or else the preset that its command names.

    A command with a further setting counts for neither, since `scenario.max_tasks` is not in a recipe. Only
    `run.*` and `runtime.*` may follow the seed.
    """
    command = re.fullmatch(
        r"[^+]* \+exp=(\w+)( split=\S+)? seed=\d+( (run|runtime)\.\S+)*", record["command"]
    )
    if not command or not record["finished"] or record.get("partial_benchmark"):
        return None
    return record.get("preset") or command[1] + (command[2] or "")


if __name__ == "__main__":
    SUMMARY.write_text(_HEADER + yaml.safe_dump(summarise(evidence.RESULTS), default_flow_style=None))
