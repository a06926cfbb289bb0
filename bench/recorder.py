"""A pytest plugin that adds each case to a job's record as it ends, and leaves out those that have passed.

A record is a JSON object with `origin`, `finished`, and each case under its pytest id.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import pytest

import evidence


def cases(record: dict[str, Any]) -> dict[str, Any]:
    return {name: case for name, case in record.items() if name not in ("origin", "finished")}


def has_passed(record: dict[str, Any]) -> bool:
    """Whether the job ran to its end, and every case passed. A skipped case has not."""
    return record.get("finished", False) and {case["outcome"] for case in cases(record).values()} == {
        "passed"
    }


def summary(record: dict[str, Any]) -> str:
    counts = Counter(case["outcome"] for case in cases(record).values())
    parts = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    return ", ".join(parts if record["finished"] else [*parts, "not finished"])


class Recorder:
    def __init__(self, path: Path, is_worker: bool) -> None:
        self._path, self._record, self._is_worker = path, evidence.read(path), is_worker

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._record.get(item.nodeid, {}).get("outcome") != "passed"]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(report.nodeid, {"outcome": report.outcome})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._add(report.nodeid, {"outcome": report.outcome} | dict(report.user_properties))

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        codes = pytest.ExitCode
        self._add("finished", exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED))

    def _add(self, name: str, case: dict[str, Any] | bool) -> None:
        if not self._is_worker:  # xdist hands a worker's reports to its parent
            self._record[name] = case
            evidence.write(self._path, self._record)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config.getoption("record"), hasattr(config, "workerinput")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Any:
    """Put a benchmark's figures into its report."""
    result = yield
    if benchmark := item.funcargs.get("benchmark"):
        item.user_properties.extend(benchmark.extra_info.items())
    return result
