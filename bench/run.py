"""Runs the GPU benchmarks and tests, and records them in bench/results/gpu/: `python bench/run.py [JOB ...]`.

Each job is one call of pytest, so a crash costs one job, and what `runtime=fast` sets for its whole process
cannot help `runtime=plain`. A second call goes on with the cases that have not passed on this code and GPU.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

import evidence
import recorder

# The most valuable come first, since the machine may go at any moment. They run one after the other.
JOBS = {
    "share": "bench/test_stage.py -k 'share and not share_with'",
    "imagenet": "bench/test_stage.py -k 'one_gpu and imagenet1k'",
    "kernel": "bench/test_kernel.py -k replayed",
    "command": "bench/test_command.py",
    "engine-tests": "tests/engine -m gpu -k 'not apex' -n 4",
    "kernel-tests": "tests/kernels -m 'not slow' -n 4",
    "loader-tests": "tests/pipelines tests/engine/training/test_prefetch.py "
    "-k 'test_dali_gpu or test_loader or test_prefetch' -m 'not slow'",
    "two-ranks": "tests/test_two_gpu_ranks.py -n 2",
    "srun": "tests/test_cluster.py -m gpu",
    "cifar": "bench/test_stage.py -k 'one_gpu and cifar100'",
    "plain": "bench/test_step.py -k 'plain and none and tenth and not imagenet1k-der'",
    "parts": "bench/test_frozen.py bench/test_step.py bench/test_stage.py "
    "-k 'stems or trained_extractor or share_with'",
    "vit": "bench/test_vit_step.py",
} | ({"apex": "tests/engine -m gpu -k apex"} if find_spec("amp_C") else {})
_JOB_VARIABLE = "CPNS_BENCH_JOB"


def run_for(command: list[str], seconds: float) -> int | None:
    """Return the command's exit code, or None if it ran out of time. None of its processes outlives it.

    torchrun's workers have a session of their own and may lose their parent, so they are known by a variable
    that they inherit.
    """
    mark = uuid.uuid4().hex
    environment = os.environ | {_JOB_VARIABLE: mark}
    try:
        return subprocess.run(command, cwd=evidence.ROOT, env=environment, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return None
    finally:
        killed = []
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get(_JOB_VARIABLE) == mark:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
                    killed.append(process)
        psutil.wait_procs(killed, timeout=2)  # the next job needs their GPU memory


def run_job(arguments: str, path: Path, origin: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Run the cases that have not passed with this code on this hardware, and return the job's record."""
    earlier = evidence.read(path)
    if any(earlier.get("origin", {}).get(key) != origin[key] for key in ("code", "hardware", "versions")):
        earlier = {}
    if recorder.has_passed(earlier):
        return earlier
    passed = {name: case for name, case in recorder.cases(earlier).items() if case["outcome"] == "passed"}
    evidence.write(path, {"origin": origin, "finished": False} | passed)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfEs", "--benchmark-quiet"]
    run_for([*command, "-p", "recorder", f"--record={path}", *shlex.split(arguments)], seconds)
    return evidence.read(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--commit", default="")
    parser.add_argument("--minutes", type=float, default=60)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no job {', '.join(unknown)}; choose from {', '.join(JOBS)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the job is ended too
    deadline, origin = time.monotonic() + 60 * options.minutes, evidence.origin(options.commit)
    outcomes, all_passed = {}, True
    for job in options.jobs or JOBS:
        record, left = {"finished": False}, deadline - time.monotonic()
        if left > 0:
            record = run_job(JOBS[job], evidence.results_folder() / f"gpu/{job}.json", origin, left)
        outcomes[job] = recorder.summary(record)
        all_passed &= recorder.has_passed(record)
    print("\n".join(f"{job}: {outcome}" for job, outcome in outcomes.items()))
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
