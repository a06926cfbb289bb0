"""A table and a plot from the JSON files that pytest-benchmark wrote: `python bench/report.py FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any


def read(folder: Path, job: str = "*") -> tuple[str, list[dict[str, Any]]]:
    """The hardware, and every benchmark. A job that died has left an empty file."""
    reports = [json.loads(text) for path in sorted(folder.glob(f"{job}.json")) if (text := path.read_text())]
    machines = {f"{r['machine_info']['device']}; torch {r['machine_info']['torch']}" for r in reports}
    rows = [row for report in reports for row in report["benchmarks"] if "seconds" in row["extra_info"]]
    return ", ".join(sorted(machines)), sorted(rows, key=lambda row: row["name"])


def spread(row: dict[str, Any]) -> float:
    return (row["stats"]["max"] - row["stats"]["min"]) / row["stats"]["median"]


def table(rows: list[dict[str, Any]]) -> str:
    lines = [
        "| Benchmark | ms | Spread | Items a second | Share of peak | Peak MB |",
        "|---" + "|--:" * 5 + "|",
    ]
    for row in rows:
        info, stats = row["extra_info"], row["stats"]
        cells = [
            row["name"].removeprefix("test_"),
            f"{info['seconds'] * 1e3:,.2f}",
            f"{spread(row):.0%}" if stats["rounds"] > 1 else "",
            f"{info['items_per_second']:,.1f}" if "items_per_second" in info else "",
            f"{info['share_of_peak']:.0%}" if "share_of_peak" in info else "",
            f"{info['peak_mb']:,.0f}" if "peak_mb" in info else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows: list[dict[str, Any]], hardware: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ms = {row["name"]: row["extra_info"]["seconds"] * 1e3 for row in rows}
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    cases = [(method, task) for method in ("DER", "TagFex") for task in ("second", "tenth")]
    for offset, runtime in ((-0.2, "plain"), (0.2, "fast")):
        names = [f"test_step[cifar100-{method.lower()}-{task}-none-{runtime}]" for method, task in cases]
        places = [place + offset for place in range(len(cases))]
        bars = axes.barh(
            places, [ms.get(name, float("nan")) for name in names], 0.4, label=f"runtime={runtime}"
        )
        axes.bar_label(bars, fmt="{:,.1f}", padding=3)
    axes.set_yticks(range(len(cases)), [f"{method}, {task} task" for method, task in cases])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set(xlabel="ms a step (ResNet-18, CIFAR shape)", title=hardware)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    hardware, rows = read(Path(sys.argv[1]))
    print(f"{hardware}\n\n{table(rows)}")
    plot(rows, hardware, Path(sys.argv[1]) / "steps.png")
