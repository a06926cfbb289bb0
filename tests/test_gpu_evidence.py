"""What `make gpu-check` skips, how `make gpu-study` spends its minutes, and what the manual shows of both."""

import json
import math
import re
import subprocess
import sys
from collections import defaultdict

import pytest

import estimate
import evidence
import gpu_study
import manual
import run


def test_a_job_is_skipped_only_after_passing_with_the_same_code_and_equipment(tmp_path, monkeypatch):
    for name in ("kernels/a.py", "engine/b.py", "tests/kernels/test_a.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("1")
    for module in (evidence, run):
        monkeypatch.setattr(module, "ROOT", tmp_path)
    job = run.Job("job", ["tests/kernels"], ("kernels",))
    passed = {"passed": True, "code": job.code, "equipment": ["dali"]}
    (tmp_path / "engine/b.py").write_text("2")
    assert run.has_passed(job, {"job": passed}, ["dali"]) and run.has_passed(job, {"job": passed}, [])
    assert not run.has_passed(job, {"job": passed}, ["dali", "apex"])
    assert not run.has_passed(job, {"job": passed | {"passed": False}}, [])
    for name in ("kernels/a.py", "tests/kernels/test_a.py"):
        (tmp_path / name).write_text("2")
        assert not run.has_passed(job, {"job": passed}, [])
        (tmp_path / name).write_text("1")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parts", "share", "cifar-der", "trained"])
def test_a_gpu_benchmark_still_runs_on_todays_engine(tmp_path, monkeypatch, name):
    """Or it would first fail on a GPU, where time is short."""
    monkeypatch.setenv(evidence.REHEARSAL_VARIABLE, "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would time nothing
    (job,) = (job for job in run.SUITES["gpu-check"][1] if job.name == name)
    passed, _ = run.run_job(job, tmp_path, 900)
    assert passed, (tmp_path / f"{name}.log").read_text()[-3000:]


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Returns the runs that a call starts. Each takes as long as the queue says."""
    now, path = [0], tmp_path / "study.json"
    monkeypatch.setattr(gpu_study.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(gpu_study, "QUEUE", {"first": 8, "long": 20, "short": 3})

    def call(minutes, slowness=1, interrupted_after=None):
        started = []

        def train(arguments, folder, seconds):
            started.append(arguments)
            now[0] += 60 * gpu_study.QUEUE[arguments]
            folder.mkdir(exist_ok=True)
            results = dict.fromkeys(gpu_study._KEPT, 1.0) | {"seconds": interrupted_after or 1}
            (folder / "results.json").write_text(json.dumps(results | {"nme": results}))
            return not interrupted_after

        monkeypatch.setattr(gpu_study, "train", train)
        gpu_study.work_down(minutes, slowness, path, tmp_path, {"commit": "abc"})
        return started, list(evidence.read(path, "runs"))

    return call


def test_the_study_passes_over_what_cannot_finish_and_goes_on_from_there(study):
    assert study(5, slowness=2) == ([], [])
    assert study(12) == (["first", "short"], ["first", "short"])
    assert study(25) == (["long"], ["first", "long", "short"])
    assert study(25)[0] == []


def test_an_interrupted_run_is_not_recorded_and_needs_only_its_rest(study):
    assert study(9, interrupted_after=360) == (["first"], [])
    assert study(2.5) == (["first"], ["first"])


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_what_the_records_hold(page):
    assert manual.Tables(evidence.RESULTS).fill(page.read_text()) == page.read_text(), "run make gpu-tables"


def test_without_records_the_manual_gives_no_figure(tmp_path):
    tables = manual.Tables(tmp_path)
    for name in ("headline", "steps", "shares", "parts", "kernel", "estimate", "whole_runs"):
        text = getattr(tables, name)()
        assert "not measured" in text and not re.search(r"\d\.\d", text), text
    assert "Passed" not in tables.jobs()


def test_the_estimate_counts_every_step_of_the_command():
    """Steps of 1 ms that reduce one bucket of 0.1 ms on the wire, and nothing between the stages."""
    share = {"seconds": 1e-3, "gradient_bytes": 1e-4 * 300e9 / 1.75, "gathered_bytes": []}
    benchmarks = defaultdict(lambda: share | {"items_per_second": math.inf, "save_seconds": 0})
    rows = estimate.estimate(benchmarks)
    assert sum(steps or 0 for _, steps, _ in rows) == 2_902_549
    assert sum(seconds for *_, seconds in rows) == pytest.approx(2_902_549 * (1e-3 + 1e-4 + 2 * 40e-6))


def test_the_manual_finds_every_benchmark_under_the_name_that_it_has(tmp_path):
    """pytest gives the names, so a benchmark that is renamed cannot drop out of the manual unseen."""
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "bench"]
    listed = subprocess.check_output(command, cwd=evidence.ROOT, text=True)
    figures = {"seconds": 0.004, "peak_mb": 1, "items_per_second": 1e5, "save_seconds": 1}
    figures |= {"gradient_bytes": 1, "gathered_bytes": []}
    evidence.record(
        tmp_path / "gpu-check.json", "benchmarks", dict.fromkeys(re.findall("::(.+)", listed), figures)
    )
    tables = manual.Tables(tmp_path)
    for name in ("headline", "steps", "shares", "parts", "kernel", "estimate"):
        assert "not measured" not in getattr(tables, name)(), name
    assert "| 11 ms | 4.00 |" in tables.targets() and "| **Estimate** | 2,902,549 |" in tables.estimate()
