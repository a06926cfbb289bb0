"""`cpns report` makes tables and figures from runs."""

import argparse
from collections.abc import Sequence

from cpns.engine.analysis.table import printable
from cpns.engine.commands.status import require_analysis_extra, user_path


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns report", description="Tables and figures from runs.")
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="a run's folder, or a folder of runs"
    )
    parser.add_argument("--out", required=True, type=user_path, metavar="DIR", help="where index.html goes")
    parser.add_argument(
        "--vector",
        choices=["pdf", "svg"],
        default="pdf",
        help="the figures' format besides PNG (default: pdf)",
    )
    options = parser.parse_args(arguments)
    require_analysis_extra("matplotlib", "jinja2")
    from cpns.engine.analysis.report.page import write_report

    for line in [
        *write_report(options.runs, options.out, options.vector),
        f"The report is {options.out / 'index.html'}",
    ]:
        print(printable(line))
