"""Whole processes, from the first import to the last checkpoint: three short tasks of the demo."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from workloads import ON_GPU

DEVICES = torch.cuda.device_count() if ON_GPU else len(os.sched_getaffinity(0))


def measure_run(benchmark, folder, *overrides, ranks=1, environment=None):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [sys.executable, *launcher, "-m", "cpns.engine.train", "+exp=demo", "scenario.max_tasks=3"]
    command += ["train.epoch_scale=0.5", f"run.dir={folder}", *overrides]
    peak = 0

    def run():
        nonlocal peak
        process = psutil.Popen(command, env=os.environ | (environment or {}), stderr=subprocess.DEVNULL)
        while psutil.wait_procs([process], timeout=0.2)[1]:
            peak = max(peak, resident_bytes(process))

    benchmark.pedantic(run, rounds=1)
    results, seconds = json.loads((folder / "results.json").read_text()), benchmark.stats["median"]
    assert results["finished"]
    benchmark.extra_info |= {"seconds": seconds, "peak_mb": peak / 1e6, "runtime": results["runtime"]}


def resident_bytes(process):
    try:
        return sum(child.memory_info().rss for child in process.children(recursive=True))
    except psutil.NoSuchProcess:
        return 0


@pytest.fixture(scope="module")
def compile_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_compiled_run(benchmark, tmp_path, compile_cache, cache):
    if os.path.exists(compile_cache["TORCHINDUCTOR_CACHE_DIR"]) != (cache == "warm"):
        pytest.skip("the warm run needs the cold one before it")
    measure_run(benchmark, tmp_path, "runtime.compile=true", environment=compile_cache)


@pytest.mark.parametrize("ranks", [ranks for ranks in (1, 2, 4, 8) if ranks <= DEVICES])
def test_run_on_ranks(benchmark, tmp_path, ranks):
    """On a CPU each rank has one thread."""
    measure_run(benchmark, tmp_path, ranks=ranks, environment={"OMP_NUM_THREADS": "1"})
