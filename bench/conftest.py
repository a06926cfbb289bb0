"""The one way in which everything is timed."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from cpns.engine.runtime import Runtime
from workloads import DEVICE, ON_GPU, matmul_peak, synchronise


def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: dict[str, Any]) -> None:
    processor = f"{machine_info['cpu'].get('brand_raw')}, {torch.get_num_threads()} threads"
    machine_info["device"] = torch.cuda.get_device_name(DEVICE) if ON_GPU else processor
    machine_info["torch"] = torch.__version__


@pytest.fixture
def measure(benchmark: Any) -> Callable[..., None]:
    """Times `work`, which handles `items` images or rows and stands for `steps` of the thing reported."""
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak resident size

    def run(
        work: Callable[[], Any], *, items: int, steps: int = 1, flops: int = 0, runtime: Runtime | None = None
    ) -> None:
        # On a GPU, calls queue up behind each other as they do in training, and warm-up outlasts capture.
        calls, warm_up, rounds = (max(1, 10 // steps), 2, 5) if ON_GPU else (1, 1, 3)

        def one_round() -> None:
            for _ in range(calls):
                work()
            synchronise()

        benchmark.pedantic(one_round, warmup_rounds=warm_up, rounds=rounds)
        seconds = benchmark.stats["median"] / (calls * steps)
        benchmark.extra_info |= {
            "seconds": seconds,
            "items_per_second": items / seconds,
            "peak_mb": _peak_mb(),
        }
        if runtime:
            benchmark.extra_info["runtime"] = runtime.summary()
        if runtime and flops:
            benchmark.extra_info["matmul_peak"] = matmul_peak(runtime.dtype)
            benchmark.extra_info["share_of_peak"] = flops / seconds / matmul_peak(runtime.dtype)

    return run


def _peak_mb() -> float:
    """Reserved GPU memory, which includes a graph's own pool; on a CPU, the whole process."""
    if ON_GPU:
        return torch.cuda.max_memory_reserved() / 1e6
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
