"""Works down a queue of full-length runs: `python bench/gpu_study.py MINUTES [RUN ...]`.

MINUTES is how long the machine is at hand. Its checkpoints are lost with it, so a run that cannot finish in
that time is passed over. If this is interrupted, the next call on the same machine resumes the run.
With `--cpu`, a machine without a GPU makes the real runs, and none is passed over for lack of time.
A run's record is its results.json with its command and origin, as bench/results/RUN.json.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import evidence

# These runs choose a default, so they are scored on validation images.
_FIFTH = "cifar100_quick train.epoch_scale=0.2 bank.views=2 data.validation=0.1"
# Its first stage has no exemplars, so it takes more epochs for the same arithmetic.
_PAPER = "plugin.lam=0.5 plugin.intra_replay=false plugin.intra_epochs=30 plugin.joint_epochs=45"
# The estimated minutes on an H100 of each method on a pretrained ViT, for each of these datasets.
_VIT_DATASETS = ("cifar100", "cub200", "imagenet_r", "imagenet_a")
_VIT_MINUTES = {
    "aper": (2, 2, 2, 2),
    "ranpac_adapter": (3, 2, 3, 2),
    "l2p": (4, 2, 4, 2),
    "ease": (8, 3, 5, 2),
    "coda_prompt": (8, 3, 9, 3),
    "der_adapter": (40, 25, 12, 8),
    "der_adapter_cpns": (60, 30, 17, 10),
}
# A name, the arguments of `cpns train +exp=`, the estimated minutes on an H100, and its seeds.
_RUNS = [
    ("cifar100_quick", "cifar100_quick", 2, 2),
    *((f"cifar100_{head}", f"cifar100_{head}", 2, 1) for head in ("simplecil", "ncm", "ridge", "ranpac")),
    ("cifar100_quick_fifth", _FIFTH, 1, 2),
    ("cifar100_quick_fifth_cpns", f"{_FIFTH} plugin=cpns {_PAPER}", 1, 2),
    ("cifar100_quick_fifth_defaults", f"{_FIFTH} plugin=cpns", 1, 2),
    ("cifar100_quick_fifth_epsilon", f"{_FIFTH} plugin=cpns plugin.epsilon=0.001", 1, 2),
    ("cifar100_quick_fifth_stages", f"{_FIFTH} plugin=cpns plugin.intra=false plugin.inter=false", 1, 1),
    ("cifar100_strong", "cifar100_strong", 5, 3),
    ("cifar100_der", "cifar100_der", 8, 3),
    ("cifar100_der_cpns", "cifar100_der_cpns", 12, 3),
    ("cifar100_der_cpns_epsilon", "cifar100_der_cpns plugin.epsilon=0.001", 12, 1),
    ("cifar100_tagfex", "cifar100_tagfex", 20, 1),
    ("cifar100_tagfex_cpns", "cifar100_tagfex_cpns", 28, 1),
    ("cifar100_lucir", "cifar100_lucir", 5, 1),
    ("cifar100_lucir_cafeboost", "cifar100_lucir_cafeboost", 7, 1),
    ("cifar100_ewc", "cifar100_ewc", 5, 1),
    ("cifar100_podnet", "cifar100_podnet", 7, 1),
    ("cifar100_memo", "cifar100_memo", 8, 1),
    ("cifar100_memo_cpns", "cifar100_memo_cpns", 12, 1),
    *(
        (f"{dataset}_{method}", f"{dataset}_{method}", minutes[column], 1)
        for column, dataset in enumerate(_VIT_DATASETS)
        for method, minutes in _VIT_MINUTES.items()
    ),
]
QUEUE = {
    f"{name}-seed{seed}": (f"+exp={arguments} seed={seed}", minutes)
    for seed in (1, 2, 3)
    for name, arguments, minutes, seeds in _RUNS
    if seed <= seeds
}
_H100_PEAK = 650e12  # FLOP/s in half precision, somewhat under what `peak_flops` finds there
_REHEARSAL = ("scenario.max_tasks=2", "train.max_steps=3", "model.backbone=convnet")


def train(arguments: str, folder: Path, seconds: float) -> bool:
    command = [sys.executable, "-m", "cpns.engine.train", *arguments.split(), f"run.dir={folder}"]
    command += _REHEARSAL if evidence.REHEARSAL_VARIABLE in os.environ else ()
    with subprocess.Popen(command) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            process.terminate()  # it saves, and leaving the block waits for that


def work_down(names: list[str], minutes: float, slowness: float, runs: Path, origin: dict[str, Any]) -> bool:
    """Return whether every started run has finished. `slowness` is this GPU's time over an H100's."""
    deadline, all_finished = time.monotonic() + 60 * minutes, True
    for name in names:
        (arguments, usual_minutes), path = QUEUE[name], evidence.results_folder() / f"{name}.json"
        if path.exists():
            continue
        earlier = evidence.read(runs / name / "results.json").get("seconds", 0)
        needed, left = max(60 * usual_minutes * slowness - earlier, 60), deadline - time.monotonic()
        if needed > left:
            print(f"{name}: skipped; it needs {needed / 60:.1f} minutes of {max(left, 0) / 60:.1f}")
        elif train(arguments, runs / name, left):
            results = evidence.read(runs / name / "results.json")
            evidence.write(path, {"command": f"cpns train {arguments}", "origin": origin} | results)
            print(f"{name}: Avg {results['avg']:.2f}, Last {results['last']:.2f}, in {path}")
        else:
            print(f"{name}: did not finish")
            all_finished = False
    return all_finished


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float)
    parser.add_argument("runs", nargs="*", help=f"of {', '.join(QUEUE)}")
    parser.add_argument("--commit", default="")
    parser.add_argument("--shared", action="store_true", help="other work uses the GPU, so times mean little")
    parser.add_argument("--cpu", action="store_true", help="without a GPU, make real runs and no rehearsal")
    options, started = parser.parse_args(), time.monotonic()
    if unknown := set(options.runs) - set(QUEUE):
        parser.error(f"no run {', '.join(unknown)}; choose from {', '.join(QUEUE)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    origin = evidence.origin(options.commit, needs_gpu=not options.cpu) | {"shared": options.shared}
    slowness, runs = 1.0, evidence.ROOT / "build/gpu-study"
    if evidence.REHEARSAL_VARIABLE in os.environ:
        slowness, runs = 0.1, evidence.results_folder() / "runs"
    elif options.cpu:
        slowness = 0  # it keeps its checkpoints, so any time is worth using
    elif not options.shared:
        import torch

        from workloads import peak_flops

        slowness = max(1, _H100_PEAK / peak_flops(torch.float16))
    minutes = options.minutes - (time.monotonic() - started) / 60
    return 0 if work_down(options.runs or list(QUEUE), minutes, slowness, runs, origin) else 1


if __name__ == "__main__":
    sys.exit(main())
