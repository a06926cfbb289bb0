"""The interpreter accepts code that the compiler rejects, so both kernels are also built for real GPUs."""

import json
import re
import sys
from unittest import mock

import pytest
import torch

from compile_targets import SHARED_MEMORY_LIMIT, compile_for, resource_usage, run_without_interpreter

pytest.importorskip("triton")

# (B, d, J, K, dtype, settings). The kernels' tiles are fixed, so sizes matter only through their alignment.
CASES = {
    "imagenet1000": (256, 512, 101, 1000, torch.bfloat16, {}),
    "cifar": (128, 64, 11, 100, torch.float16, {"surrogate": "log", "hold_delta": False, "counts": True}),
    "cifar_first_task": (128, 64, 10, None, torch.bfloat16, {"counts": True}),
    "fixed_size": (128, 512, 11, 100, torch.bfloat16, {"epsilon": 1e-3, "counts": True}),
    "unaligned_fp32": (1, 75, 1, 3, torch.float32, {"hold_delta": False}),
}

PHASES_WITH_PRODUCTS = (
    *(f"forward_kernel {n}" for n in (0, 1, 2)),
    *(f"backward_kernel {n}" for n in (1, 3)),
)


def record_launches(case):
    """Return the (kernel, arguments) of each launch in one forward and backward pass, running none."""
    from cpns.kernels.cpns import op as cpns_op

    num_rows, width, num_intra, num_classes, dtype, settings = CASES[case]
    features = torch.zeros(num_rows, width, dtype=dtype, requires_grad=True)
    head = torch.zeros(num_intra, width), torch.zeros(num_intra), torch.zeros(num_rows, dtype=torch.int64)
    inter = None, None, None
    if num_classes:
        new_weight = torch.zeros(num_classes, 10 * width)[:, -width:]
        inter = torch.zeros(num_rows, num_classes, dtype=dtype), new_weight, features.detach()
    counts = [torch.ones(()) if settings.get("counts") else None] * 2
    flags = settings.get("surrogate") == "log", settings.get("hold_delta", True), settings.get("epsilon")

    launches = []

    def record(kernel, grid, warmup, **arguments):
        launches.append((kernel, arguments))

    with mock.patch.object(type(cpns_op.cpns_forward_kernel), "run", record):
        cpns_op.loss_forward(features, *head, *inter, *counts, 1, 0.05, 0.5, 1.0, 1.0, *flags)[0].backward()
    return launches


def describe_builds(sm, cases):
    from cpns.kernels.cpns.op import LAUNCH_OPTIONS

    builds = {}
    for case in cases:
        for kernel, arguments in record_launches(case):
            compiled = compile_for(kernel, sm, arguments, **LAUNCH_OPTIONS)
            ptx = compiled.asm["ptx"]
            builds[f"{case} {kernel.__name__} {arguments['PHASE']}"] = resource_usage(compiled) | {
                "tensor_cores": "mma.sync" in ptx or "mma_async" in ptx or "tcgen05.mma" in ptx,
                "atomics": bool(re.search(r"\s(atom|red)\.", ptx)),
            }
    return builds


@pytest.mark.slow
@pytest.mark.parametrize("sm", SHARED_MEMORY_LIMIT)
def test_kernels_fit_the_gpu_and_use_its_tensor_cores(sm):
    # A build takes seconds, so the rarer variants are built only for the GPU with the least shared memory.
    cases = list(CASES) if sm == 86 else ["imagenet1000", "cifar", *["fixed_size"] * (sm == 90)]
    builds = run_without_interpreter(__file__, sm, *cases)
    assert len(builds) == 8 * len(cases) + ("fixed_size" in cases)
    for name, build in builds.items():
        assert build["shared"] <= SHARED_MEMORY_LIMIT[sm], name
        assert build["stack"] <= (1024 if "unaligned" in name else 128), name
        assert build["tensor_cores"] or not name.endswith(PHASES_WITH_PRODUCTS), name
        assert not build["atomics"], name


if __name__ == "__main__":
    print(json.dumps(describe_builds(int(sys.argv[1]), sys.argv[2:])))
