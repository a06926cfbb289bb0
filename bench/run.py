"""Runs a suite and writes build/SUITE/report.md: `python bench/run.py all|gpu-check`.

Each job is a process of its own. A crash then costs one job, and what `runtime=fast` sets for its whole
process cannot help `runtime=plain`.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import report
from turns import FOLDER_VARIABLE, Turns

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Job:
    name: str
    arguments: list[str]

    @property
    def is_timed(self) -> bool:
        return self.arguments[0].startswith("bench")


def steps(name: str, keywords: str) -> Job:
    return Job(name, ["bench/test_step.py", "-k", keywords])


PARALLEL = ["-n", "auto", "--maxprocesses=4"] if find_spec("xdist") else []
# A suite's time limit, and its jobs with the tests first. Nothing is timed until those have ended.
SUITES = {
    "all": (
        6 * 3600,
        [
            Job("plain", ["bench", "-k", "plain"]),
            Job("fast", ["bench", "-k", "not plain and not test_runs"]),
            Job("runs", ["bench/test_runs.py"]),
        ],
    ),
    "gpu-check": (
        525,
        [
            Job("gpu-tests", ["tests", "-m", "gpu", *PARALLEL]),
            Job(
                "kernel-tests", ["tests/kernels", "tests/pipelines", "-m", "not slow and not gpu", *PARALLEL]
            ),
            Job("kernel", ["bench/test_kernel.py"]),
            Job("parts", ["bench/test_frozen.py", "bench/test_loaders.py", "bench/test_memory.py"]),
            steps("plain", "plain and none"),
            steps("der", "cifar100-der and fast or bank or heads_alone or loader[der]"),
            steps("tagfex", "cifar100-tagfex and fast or loader[tagfex] or task_with["),
            steps("imagenet-der", "imagenet1k-der and fast"),
            steps("imagenet-tagfex", "imagenet1k-tagfex and fast"),
        ],
    ),
}


def run_job(job: Job, folder: Path, seconds: float) -> tuple[bool, str]:
    if seconds < 5:
        return False, "not started: out of time"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *job.arguments]
    if job.is_timed:
        command += [f"--benchmark-json={folder / job.name}.json", "--benchmark-quiet"]
    log = folder / f"{job.name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            return False, f"stopped after {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode == 0, log.read_text().strip().rpartition("\n")[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    suite = parser.parse_args().suite
    seconds, jobs = SUITES[suite]
    folder, deadline = ROOT / "build" / suite, time.monotonic() + seconds
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    lines, failed = ["| Job | Outcome | |", "|---|---|---|"], []
    os.environ[FOLDER_VARIABLE] = str(folder)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    turns, untimed = Turns(folder), sum(not job.is_timed for job in jobs)

    def attempt(job: Job) -> tuple[bool, str]:
        # Tests that hang must leave the benchmarks their half of the time.
        return run_job(job, folder, (deadline - time.monotonic()) / (1 if job.is_timed else 2))

    # A GPU sits idle while a job compiles, so there the jobs start together.
    with ThreadPoolExecutor(len(jobs) if suite == "gpu-check" else 1) as threads:
        outcomes = [threads.submit(attempt, job) for job in jobs]
        wait(outcomes[:untimed])
        turns.leave()
        for job, outcome in zip(jobs, outcomes, strict=True):
            passed, summary = outcome.result()
            lines.append(f"| {job.name} | {'ok' if passed else '**failed**'} | {summary} |")
            print(lines[-1], flush=True)
            failed += [] if passed else [folder / f"{job.name}.log"]
    hardware, rows = report.read(folder)
    sections = [f"# {suite}", hardware, "\n".join(lines), report.table(rows)]
    sections += [f"## {log.stem}\n\n```\n{log.read_text()[-6000:]}\n```" for log in failed if log.exists()]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n")
    print(f"Wrote {folder / 'report.md'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
