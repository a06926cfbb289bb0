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
    "fp32": (128, 512, 11, 100, torch.float32, {"counts": True}),
    "unaligned_fp32": (1, 75, 1, 3, torch.float32, {"hold_delta": False}),
}

# The instructions that order memory, or that reach global memory.
ORDERING = re.compile(r"\s(bar(?:rier)?\.sync|(?:atom|red|ld|st)\.global[.\w]*|cp\.async\.c[ag])")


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
    from cpns.kernels.cpns.op import FORWARD_OPTIONS

    builds = {}
    for case in cases:
        for kernel, arguments in record_launches(case):
            compiled = compile_for(
                kernel, sm, arguments, **{name: arguments[name] for name in FORWARD_OPTIONS}
            )
            ptx = compiled.asm["ptx"]
            builds[f"{case} {arguments.get('PHASE', 'forward')}"] = resource_usage(compiled) | {
                "tensor_cores": "mma.sync" in ptx or "mma_async" in ptx or "tcgen05.mma" in ptx,
                "ordering": ORDERING.findall(ptx),
            }
    return builds


def assert_ordered(instructions, num_atomics):
    """Each atomic releases and acquires across the GPU, between two barriers, and no load escapes that."""
    atomics = [index for index, name in enumerate(instructions) if name.startswith(("atom", "red"))]
    assert len(atomics) == num_atomics
    for index in atomics:
        before, atomic, after = instructions[index - 1 : index + 2]
        assert {"acq_rel", "gpu", "add"} <= set(atomic.split("."))
        assert before.startswith("bar") and after.startswith("bar")
    assert not atomics or not any(".nc" in name for name in instructions)  # the read-only cache


@pytest.mark.slow
@pytest.mark.parametrize("sm", SHARED_MEMORY_LIMIT)
def test_kernels_fit_the_gpu_use_its_tensor_cores_and_order_their_memory(sm):
    # A build takes seconds, so the rarest variant is built only for the GPU with the least shared memory.
    cases = {86: list(CASES), 100: ["imagenet1000", "cifar"]}.get(sm, list(CASES)[:-1])
    builds = run_without_interpreter(__file__, sm, *cases)
    assert len(builds) == sum(3 if CASES[case][-1].get("hold_delta", True) else 4 for case in cases)
    for name, build in builds.items():
        assert build["shared"] <= SHARED_MEMORY_LIMIT[sm], name
        assert build["stack"] <= (1024 if "unaligned" in name else 0 if sm in (80, 90) else 128), name
        assert build["tensor_cores"], name
        assert_ordered(build["ordering"], num_atomics=2 if name.endswith("forward") else 0)


if __name__ == "__main__":
    print(json.dumps(describe_builds(int(sys.argv[1]), sys.argv[2:])))
