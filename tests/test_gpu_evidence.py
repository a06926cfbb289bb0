"""What `make gpu-check` records, how `make gpu-study` spends its minutes, and what the manual shows."""

import json
import math
import re
import shlex
import subprocess
import sys
from collections import defaultdict

import psutil
import pytest

import estimate
import evidence
import gpu_study
import manual
import recorder
import run

ORIGIN = {"commit": "abc", "code": "1", "hardware": "H100", "versions": {}}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs the given tests as the job `command`. Each can call `note`, and `noted` lists those calls."""
    monkeypatch.setenv("PYTHONPATH", str(evidence.ROOT / "bench"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    notes = tmp_path / "notes"
    notes.touch()

    def call(tests, origin=ORIGIN, seconds=100):
        note = f"def note(text):\n    with open({str(notes)!r}, 'a') as file:\n        print(text, file=file)"
        (tmp_path / "test_job.py").write_text(f"import os, pytest\n{note}\n{tests}")
        arguments = f"-p pytest_benchmark.plugin --rootdir={tmp_path} {tmp_path / 'test_job.py'}"
        return run.run_job(arguments, tmp_path / "gpu/command.json", origin, seconds)

    call.noted = lambda: notes.read_text().split()
    return call


@pytest.mark.parametrize(
    ("tests", "summary"),
    [
        ("def test_a(): pass\ndef test_b(): pytest.importorskip('no_dali')", "1 passed, 1 skipped"),
        ("pytest.importorskip('no_dali')\ndef test_a(): pass", "1 skipped"),
        ("def test_a(): pass\ndef test_b(): os._exit(1)", "1 passed, not finished"),
    ],
)
def test_a_job_with_a_skipped_or_unreached_test_has_not_passed(job, tmp_path, tests, summary):
    assert not recorder.has_passed(job(tests))
    assert f"| {summary} on an H100" in manual.Tables(tmp_path).tests()


def test_a_second_call_goes_on_with_the_cases_that_have_not_passed_on_this_code(job):
    timed = "def test_a(benchmark): note('a'); benchmark.pedantic(int); benchmark.extra_info['seconds'] = 2\n"
    assert not recorder.has_passed(job(timed + "def test_b(): note('b'); os._exit(3)"))
    record = job(mended := timed + "def test_b(): note('b')")
    assert recorder.has_passed(record) and record["test_job.py::test_a"]["seconds"] == 2
    assert job(mended) == record and job.noted() == ["a", "b", "b"]
    job(mended, ORIGIN | {"code": "2"})
    assert job.noted()[3:] == ["a", "b"]


def test_a_stopped_job_leaves_no_process_even_in_another_session(tmp_path):
    """As torchrun's workers are. The shell that starts this one has ended, so it is nobody's child."""
    orphan = f"(setsid sleep 600 & echo $! > {tmp_path / 'pid'}); exec sleep 600"
    assert run.run_for(["sh", "-c", orphan], seconds=2) is None
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["share", "imagenet", "cifar", "parts"])
def test_a_gpu_benchmark_still_runs_on_todays_engine(tmp_path, monkeypatch, name):
    """Or it would first fail on a GPU, where time is short."""
    monkeypatch.setenv(evidence.REHEARSAL_VARIABLE, "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would time nothing
    record = run.run_job(run.JOBS[name], tmp_path / "job.json", ORIGIN, 900)
    outcomes = {case["outcome"] for case in recorder.cases(record).values()}
    assert record["finished"] and outcomes - {"skipped"} == {"passed"}


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Returns the runs that a call starts, and those recorded. Each takes as long as the queue says."""
    now, minutes_of = [0], {"first": 8, "long": 20, "short": 3}
    monkeypatch.setattr(gpu_study.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(gpu_study, "QUEUE", {name: (name, minutes) for name, minutes in minutes_of.items()})
    monkeypatch.setattr(evidence, "results_folder", lambda: tmp_path / "records")

    def call(minutes, slowness=1, interrupted_after=None):
        started = []

        def train(arguments, folder, seconds):
            started.append(arguments)
            now[0] += 60 * minutes_of[arguments]
            folder.mkdir(exist_ok=True)
            results = {"avg": 2.0, "last": 1.0, "seconds": interrupted_after or 1}
            (folder / "results.json").write_text(json.dumps(results))
            return not interrupted_after

        monkeypatch.setattr(gpu_study, "train", train)
        gpu_study.work_down(list(minutes_of), minutes, slowness, tmp_path, ORIGIN)
        return started, sorted(path.stem for path in tmp_path.glob("records/*.json"))

    return call


def test_the_study_passes_over_what_cannot_finish_and_goes_on_from_there(study, tmp_path):
    assert study(5, slowness=2) == ([], [])
    assert study(12) == (["first", "short"], ["first", "short"])
    assert study(25) == (["long"], ["first", "long", "short"])
    assert study(25)[0] == []
    record = evidence.read(tmp_path / "records/long.json")
    assert (record["command"], record["origin"], record["avg"]) == ("cpns train long", ORIGIN, 2.0)


def test_an_interrupted_run_is_not_recorded_and_needs_only_its_rest(study):
    assert study(9, interrupted_after=360) == (["first"], [])
    assert study(2.5) == (["first"], ["first"])


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_what_the_records_hold(page):
    assert manual.Tables(evidence.RESULTS).fill(page.read_text()) == page.read_text(), "run make gpu-tables"


def test_without_records_the_manual_gives_no_figure(tmp_path):
    tables = manual.Tables(tmp_path)
    assert (
        tables.steps() == tables.runs() == tables.cpns() == "" and tables.targets().count("not measured") == 4
    )
    assert "passed" not in tables.tests()


def test_scores_on_validation_images_stand_only_in_the_table_of_cpns(tmp_path):
    scores = {"head": {"avg": 70, "last": 60}, "nme": {"avg": 65, "last": 55}, "pflop": 0.5}
    evidence.write(tmp_path / "cifar100_quick_fifth-seed1.json", scores | {"evaluated_on": "validation"})
    tables = manual.Tables(tmp_path)
    assert tables.runs() == ""
    assert "| None | 70.00 / 60.00 | not measured | 65.00 / 55.00 | not measured | 0.500 |" in tables.cpns()


def test_the_estimate_counts_every_step_of_the_command():
    """Steps of 1 ms that reduce one bucket of 0.1 ms on the wire, and nothing between the stages."""
    share = {"seconds": 1e-3, "gradient_bytes": 1e-4 * 300e9 / 1.75, "gathered_bytes": []}
    benchmarks = defaultdict(lambda: share | {"items_per_second": math.inf, "save_seconds": 0})
    rows = estimate.estimate(benchmarks)
    assert sum(steps or 0 for _, steps, _ in rows) == 2_902_549
    assert sum(seconds for *_, seconds in rows) == pytest.approx(2_902_549 * (1e-3 + 1e-4 + 2 * 40e-6))


def test_the_manual_finds_every_benchmark_under_the_name_that_it_has(tmp_path):
    """pytest gives the names, so a benchmark that is renamed cannot drop out of the manual unseen."""
    files = {word for job in run.JOBS.values() for word in shlex.split(job) if word.startswith("bench/")}
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *files]
    listed = subprocess.check_output(command, cwd=evidence.ROOT, text=True)
    figures = {"outcome": "passed", "seconds": 0.004, "peak_mb": 1, "items_per_second": 1e5}
    figures |= {"save_seconds": 1, "gradient_bytes": 1, "gathered_bytes": []}
    evidence.write(tmp_path / "gpu/all.json", dict.fromkeys(re.findall(".+::.+", listed), figures))
    tables = manual.Tables(tmp_path)
    assert "not measured" not in tables.targets() and "| 11 ms | 4.0 ms |" in tables.targets()
    assert tables.steps().count("| 4.0 |") == len(manual.STEPS)
