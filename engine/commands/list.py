"""`cpns list` shows the presets, methods, plug-ins and datasets."""

import argparse
from collections.abc import Sequence

from cpns.engine.analysis import catalogue
from cpns.engine.analysis.table import format_table


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns list", description="Shows what `cpns train` can be given.")
    parser.add_argument(
        "kind", nargs="?", choices=["presets", "methods", "plugins", "datasets"], help="show these alone"
    )
    kind = parser.parse_args(arguments).kind
    published = catalogue.published_presets() if kind == "presets" else catalogue.preset_families()
    sections = {
        "presets": ("+exp=", [*catalogue.own_presets(), *published]),
        "methods": ("method=", [*catalogue.methods()]),
        "plugins": ("plugin=", [*catalogue.plugins()]),
        "datasets": ("dataset=", [*catalogue.datasets()]),
    }
    for setting, lines in [sections[kind]] if kind else sections.values():
        reordered = [(name, reproduced, paper, summary) for name, summary, paper, reproduced in lines]
        print(format_table([setting, "Reproduced", "Paper", "What it is"], reordered, "llll"), end="\n\n")
    print(catalogue.LEGEND)
