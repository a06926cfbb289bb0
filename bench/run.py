"""Runs a suite and writes build/SUITE/report.md: `python bench/run.py all|gpu-check [JOB ...]`.

Each job is a process of its own. A crash then costs one job, and what `runtime=fast` sets for its whole
process cannot help `runtime=plain`. `gpu-check` also records each job in bench/results/ as soon as it ends.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import evidence
import report
from evidence import ROOT, SOURCE
from turns import FOLDER_VARIABLE, Turns


@dataclass(frozen=True)
class Job:
    name: str
    arguments: list[str]
    source: tuple[str, ...] = SOURCE  # the part of the package that it depends on
    is_test: bool = False  # though it lies in bench/: it never pauses for the others

    @property
    def is_timed(self) -> bool:
        return self.arguments[0].startswith("bench")

    @property
    def code(self) -> str:
        own = [argument for argument in self.arguments if argument.startswith(("bench", "tests"))]
        helpers = ["bench/conftest.py", "bench/workloads.py"] if self.is_timed else []
        shared = sorted(f"tests/{path.name}" for path in ROOT.glob("tests/*.py") if "test_" not in path.name)
        return evidence.code_digest(*self.source, *own, *helpers, *shared)


def steps(name: str, keywords: str) -> Job:
    return Job(name, ["bench/test_step.py", "-k", keywords])


def workers(most: int) -> list[str]:
    return ["-n", "auto", f"--maxprocesses={most}"] if find_spec("xdist") else []


LOADER_TESTS = ["tests/pipelines/test_loaders.py", "tests/engine/training/test_feed.py"]
# A suite's time limit in minutes, and its jobs. Nothing is timed until the tests have ended.
SUITES = {
    "all": (
        360,
        [
            Job("plain", ["bench", "-k", "plain"]),
            Job("fast", ["bench", "-k", "not plain and not test_runs and not test_command"]),
            Job("runs", ["bench/test_runs.py"]),
        ],
    ),
    "gpu-check": (
        8.75,
        [
            Job("gpu-tests", ["tests/engine", "-m", "gpu", *workers(3)]),
            Job("kernel-tests", ["tests/kernels", "-m", "not slow", *workers(3)], ("kernels",)),
            Job("loader-tests", [*LOADER_TESTS, "-m", "not slow"]),
            Job("two-ranks", ["tests/test_two_gpu_ranks.py", *workers(2)]),
            Job("command", ["bench/test_command.py"], is_test=True),
            Job("kernel", ["bench/test_kernel.py", "-k", "replayed"], ("kernels",)),
            Job("parts", ["bench/test_frozen.py", "-k", "9 or stems"]),
            Job("share", ["bench/test_stage.py", "-k", "share"]),
            Job("imagenet", ["bench/test_stage.py", "-k", "one_gpu and imagenet1k or augment"]),
            Job("cifar-der", ["bench/test_stage.py", "-k", "one_gpu and cifar100 and der"]),
            Job("cifar-tagfex", ["bench/test_stage.py", "-k", "one_gpu and cifar100 and tagfex"]),
            steps("trained", "trained_extractor or bank"),
            steps("plain", "plain and none and tenth"),
        ],
    ),
}


def equipment() -> list[str]:
    """What the jobs use if it is there, and otherwise do without."""
    from photos import REAL  # NumPy and Pillow take a moment, and only `gpu-check` needs this

    found = {
        "dali": find_spec("nvidia") and find_spec("nvidia.dali"),
        "apex": find_spec("amp_C"),
        "photos": REAL,
    }
    return [name for name, present in found.items() if present]


def has_passed(job: Job, earlier: dict[str, Any], equipment: list[str]) -> bool:
    """On the same code, and with all that this machine could add to it."""
    then = earlier.get(job.name)
    return bool(
        then and then["passed"] and then["code"] == job.code and set(equipment) <= set(then["equipment"])
    )


def run_job(job: Job, folder: Path, seconds: float) -> tuple[bool, str]:
    if seconds < 5:
        return False, "not started: out of time"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--durations=3", *job.arguments]
    command += [f"--basetemp={folder / job.name}"]
    if job.is_timed:
        command += [f"--benchmark-json={folder / job.name}.json", "--benchmark-quiet"]
    log = folder / f"{job.name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # pytest then reports, and writes what it has measured
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            return False, f"stopped after {seconds:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            shutil.rmtree(folder / job.name, ignore_errors=True)
    return process.returncode == 0, log.read_text().strip().rpartition("\n")[2]


def record(job: Job, passed: bool, summary: str, folder: Path, origin: dict[str, Any]) -> None:
    path, (_, rows) = evidence.location("gpu-check"), report.read(folder, job.name)
    evidence.record(
        path, "jobs", {job.name: {"passed": passed, "summary": summary, "code": job.code, **origin}}
    )
    source = {key: origin[key] for key in ("commit", "hardware", "equipment")}
    figures = {row["name"]: row["extra_info"] | {"spread": report.spread(row)} | source for row in rows}
    evidence.record(path, "benchmarks", figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("jobs", nargs="*", help="only these, even if they have passed")
    parser.add_argument("--commit", default="")
    parser.add_argument("--minutes", type=float)
    options = parser.parse_intermixed_args()
    (minutes, jobs), on_gpus = SUITES[options.suite], options.suite == "gpu-check"
    if unknown := set(options.jobs) - {job.name for job in jobs}:
        parser.error(f"no job {', '.join(unknown)}; choose from {', '.join(job.name for job in jobs)}")
    jobs = [job for job in jobs if job.name in options.jobs or not options.jobs]
    lines, failed, together = ["| Job | Outcome | |", "|---|---|---|"], [], 1
    if on_gpus:
        origin = evidence.origin(options.commit) | {"equipment": equipment()}
        earlier = evidence.read(evidence.location("gpu-check"), "jobs")
        for job in [
            job for job in jobs if not options.jobs and has_passed(job, earlier, origin["equipment"])
        ]:
            lines.append(
                f"| {job.name} | skipped | passed with this code on {earlier[job.name]['hardware']} |"
            )
            print(lines[-1])
            jobs.remove(job)
        if evidence.REHEARSAL_VARIABLE in os.environ:
            minutes = 60
        else:
            together = max(1, len(jobs))  # a GPU sits idle while a job compiles
    folder = ROOT / "build" / options.suite
    deadline = time.monotonic() + 60 * (options.minutes or minutes)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.environ[FOLDER_VARIABLE] = str(folder)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")

    def attempt(job: Job) -> tuple[bool, str]:
        if job.is_timed and not job.is_test:
            return run_job(job, folder, deadline - time.monotonic())
        turns = Turns(folder)
        try:  # tests that hang must leave the benchmarks their time
            return run_job(job, folder, 0.6 * (deadline - time.monotonic()))
        finally:
            turns.leave()

    with ThreadPoolExecutor(together) as threads:
        outcomes = {threads.submit(attempt, job): job for job in jobs}
        for outcome in as_completed(outcomes):
            job, (passed, summary) = outcomes[outcome], outcome.result()
            lines.append(f"| {job.name} | {'ok' if passed else '**failed**'} | {summary} |")
            print(lines[-1], flush=True)
            failed += [] if passed else [folder / f"{job.name}.log"]
            if on_gpus:
                record(job, passed, summary, folder, origin)
    hardware, rows = report.read(folder)
    sections = [f"# {options.suite}", hardware, "\n".join(lines), report.table(rows)]
    sections += [f"## {log.stem}\n\n```\n{log.read_text()[-6000:]}\n```" for log in failed if log.exists()]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n")
    print(f"Wrote {folder / 'report.md'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
