"""The one way in which everything is timed."""

import ctypes
import gc
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import pytest
import torch

from cpns.engine.runtime.runtime import Runtime
from workloads import DEVICE, ON_GPU, peak_flops, synchronise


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
        work: Callable[[], Any],
        *,
        items: int,
        steps: int = 1,
        flops: int = 0,
        runtime: Runtime | None = None,
        profile: bool = False,
    ) -> None:
        def repeat(calls: int) -> float:
            start = perf_counter()
            for _ in range(calls):
                work()
            synchronise()
            return perf_counter() - start

        repeat(-(-16 // steps) if ON_GPU else 1)  # past compilation and capture
        # On a GPU, a round is a tenth of a second of calls, queued as they are in training.
        calls = max(1, round(0.1 / repeat(1))) if ON_GPU else 1
        benchmark.pedantic(repeat, (calls,), rounds=5 if ON_GPU else 3)
        peak_mb = _peak_mb()
        if profile and ON_GPU:
            benchmark.extra_info["kernel_ms"] = _largest_kernels(lambda: repeat(1), steps)
        # A GPU's fp32 convolutions run in TF32 and its fp32 products do not, so those are no yardstick.
        comparable = runtime and flops and not (ON_GPU and runtime.precision == "fp32")
        peak = peak_flops(runtime.dtype) if comparable else None
        seconds = benchmark.stats["median"] / (calls * steps)
        benchmark.extra_info |= {
            "seconds": seconds,
            "items_per_second": items / seconds,
            "spread": (benchmark.stats["max"] - benchmark.stats["min"]) / benchmark.stats["median"],
            "peak_mb": peak_mb,
        }
        if runtime:
            assert not runtime.given_up  # or the figure would be a slower path's
            benchmark.extra_info["runtime"] = runtime.summary()
        if peak:
            benchmark.extra_info |= {"peak_flops": peak, "share_of_peak": flops / seconds / peak}

    return run


def _largest_kernels(work: Callable[[], Any], steps: int) -> dict[str, float]:
    """Milliseconds a step. Kernels on different streams overlap, so they add up to more than the step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    times: Counter[str] = Counter()
    for event in profile.key_averages():
        times[event.key[:110]] += event.device_time_total / 1000 / steps
    return {name: round(ms, 3) for name, ms in times.most_common(25)}


def _peak_mb() -> float:
    """Reserved GPU memory, which includes a graph's own pool; on a CPU, the whole process."""
    if ON_GPU:
        return torch.cuda.max_memory_reserved() / 1e6
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def pytest_terminal_summary(terminalreporter: Any, config: Any) -> None:
    """pytest-benchmark's table gives a round's time, and a round may hold many steps."""
    for result in config._benchmarksession.benchmarks:
        if "items_per_second" in (info := result.extra_info):
            share = f", {info['share_of_peak']:.0%} of peak" if "share_of_peak" in info else ""
            terminalreporter.line(f"{result.name}: {1e3 * info['seconds']:,.3f} ms{share}")
