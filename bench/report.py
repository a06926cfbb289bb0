"""A table from the JSON files that pytest-benchmark wrote: `python bench/report.py FOLDER`."""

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


if __name__ == "__main__":
    hardware, rows = read(Path(sys.argv[1]))
    print(f"{hardware}\n\n{table(rows)}")
