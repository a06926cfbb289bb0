"""Works down a queue of full-length runs: `python bench/gpu_study.py MINUTES`.

MINUTES is how long the machine is at hand. Its checkpoints are lost with it, so a run that cannot finish in
that time is passed over. If this is interrupted, the next call on the same machine resumes the run.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import evidence
from evidence import ROOT, SOURCE

# The arguments of `cpns train +exp=`, and the minutes that each needs on an H100 with a cold compile cache.
QUEUE = {
    "cifar100_der": 8,
    "cifar100_strong": 7,
    "cifar100_der_cpns": 12,
    "cifar100_der_cpns plugin.epsilon=0.001": 12,
    "cifar100_tagfex": 20,
    "cifar100_tagfex_cpns": 28,
    "cifar100_lucir": 5,
    "cifar100_lucir_cafeboost": 7,
    "cifar100_der seed=2": 8,
    "cifar100_strong seed=2": 7,
    "cifar100_der_cpns seed=2": 12,
    "cifar100_der seed=3": 8,
    "cifar100_strong seed=3": 7,
    "cifar100_der_cpns seed=3": 12,
}
_H100_PEAK = 650e12  # FLOP/s in half precision, somewhat under what `matmul_peak` finds there
_REHEARSAL = ("scenario.max_tasks=2", "train.max_steps=3", "model.backbone=convnet")
_KEPT = ("avg", "last", "accuracy", "forgetting", "seconds", "time", "task_seconds", "runtime", "recipe")


def results_in(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "results.json").read_bytes()) if (folder / "results.json").exists() else {}


def train(arguments: str, folder: Path, seconds: float) -> bool:
    command = [sys.executable, "-m", "cpns.engine.train", *f"+exp={arguments}".split(), f"run.dir={folder}"]
    command += ["run.keep_images=false", *(_REHEARSAL if evidence.REHEARSAL_VARIABLE in os.environ else ())]
    with subprocess.Popen(command) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            process.terminate()  # it saves, and leaving the block waits for that


def work_down(minutes: float, slowness: float, path: Path, runs: Path, origin: dict[str, Any]) -> bool:
    """Whether every run that was started has finished. `slowness` is this GPU's time over an H100's."""
    deadline, done, all_finished = time.monotonic() + 60 * minutes, evidence.read(path, "runs"), True
    for arguments in (arguments for arguments in QUEUE if arguments not in done):
        folder, started = runs / arguments.replace(" ", "_"), time.monotonic()
        earlier = results_in(folder).get("seconds", 0)
        needed, left = max(60 * QUEUE[arguments] * slowness - earlier, 60), deadline - started
        if needed > left:
            print(f"{arguments}: skipped; it needs {needed / 60:.1f} minutes of {max(left, 0) / 60:.1f}")
        elif train(arguments, folder, left):
            results = results_in(folder)
            entry = {key: results[key] for key in _KEPT} | origin
            entry["nme"] = {key: results["nme"][key] for key in ("avg", "last", "accuracy")}
            entry["process_seconds"] = None if earlier else time.monotonic() - started
            evidence.record(path, "runs", {arguments: entry})
            print(f"{arguments}: Avg {results['avg']:.2f}, Last {results['last']:.2f}, in {path}")
        else:
            print(f"{arguments}: did not finish")
            all_finished = False
    return all_finished


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float)
    parser.add_argument("--commit", default="")
    options, started = parser.parse_args(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    origin = evidence.origin(options.commit) | {"code": evidence.code_digest(*SOURCE)}
    slowness, runs = 0.1, ROOT / "build/rehearsal/runs"
    if evidence.REHEARSAL_VARIABLE not in os.environ:
        import torch

        from workloads import matmul_peak

        slowness, runs = max(1, _H100_PEAK / matmul_peak(torch.float16)), ROOT / "build/gpu-study"
    minutes = options.minutes - (time.monotonic() - started) / 60
    return 0 if work_down(minutes, slowness, evidence.location("gpu-study"), runs, origin) else 1


if __name__ == "__main__":
    sys.exit(main())
