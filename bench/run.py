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
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import report

ROOT = Path(__file__).resolve().parent.parent
HEADLINE = "test_step[cifar100 and tenth"


@dataclass(frozen=True)
class Job:
    name: str
    arguments: list[str]
    seconds: float = float("inf")


PARALLEL = ["-n", "auto", "--maxprocesses=8"] if find_spec("xdist") else []
# A suite's time limit, and its jobs with the most important first.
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
            Job("gpu-tests", ["tests", "-m", "gpu", *PARALLEL], 150),
            Job(
                "kernel-tests",
                ["tests/kernels", "tests/pipelines", "-m", "not slow and not gpu", *PARALLEL],
                90,
            ),
            Job("kernel", ["bench/test_kernel.py"], 60),
            Job("der", ["bench/test_step.py", "-k", f"{HEADLINE} and der and fast or bank"], 100),
            Job("plain", ["bench/test_step.py", "-k", f"{HEADLINE} and none and plain"], 45),
            Job("tagfex", ["bench/test_step.py", "-k", f"{HEADLINE} and tagfex and fast"], 100),
            Job("waiting", ["bench/test_step.py", "-k", "fed_by or (cifar100 and second-none-fast)"], 60),
            Job("settings", ["bench/test_step.py", "-k", "tagfex_at_the_tenth or heads_alone"], 60),
            Job("loaders", ["bench/test_loaders.py"], 60),
        ],
    ),
}


def run_job(job: Job, folder: Path, seconds: float) -> tuple[bool, str]:
    if seconds < 5:
        return False, "not started: out of time"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *job.arguments]
    if job.arguments[0].startswith("bench"):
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
    for job in jobs:
        passed, summary = run_job(job, folder, min(job.seconds, deadline - time.monotonic()))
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
