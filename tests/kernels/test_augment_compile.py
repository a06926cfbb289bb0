"""Compiles the augmentation kernel for real GPUs, and looks for what the interpreter cannot show."""

import json
import re
import sys

import pytest
import torch
from kernels.compile_targets import SHARED_MEMORY_LIMIT, compile_for, resource_usage, run_without_interpreter


def describe_compiled_kernel(sm, side):
    from cpns.kernels.augment_triton import LAUNCH_OPTIONS, VALUES_PER_BLOCK, augment_kernel

    arguments = {
        "pixels": torch.empty(1, dtype=torch.uint8),
        "plans": torch.empty(1, dtype=torch.float64),
        "scratch": torch.empty(1, dtype=torch.uint8),
        "output": torch.empty(1, dtype=torch.float32),
        "H": side,
        "W": side,
        "BLOCK": VALUES_PER_BLOCK,
    }
    compiled = compile_for(augment_kernel, sm, arguments, **LAUNCH_OPTIONS)
    instructions = set(re.findall(r"\b(?:fma|add|sub|mul|div|rcp|ld)\.[\w.]+", compiled.asm["ptx"]))
    return resource_usage(compiled) | {"instructions": sorted(instructions)}


@pytest.mark.parametrize(
    ("sm", "side"),
    [
        pytest.param(sm, side, marks=() if (sm, side) == (90, 32) else pytest.mark.slow)
        for sm in SHARED_MEMORY_LIMIT
        for side in (32, 224)
    ],
)
def test_compiles_without_spills_or_inexact_arithmetic(sm, side):
    report = run_without_interpreter(__file__, sm, side)
    assert report["shared"] <= SHARED_MEMORY_LIMIT[sm]
    assert report["stack"] == 0
    instructions = report["instructions"]
    assert {"div.rn.f32", "div.rn.f64"} <= set(instructions)
    # The assembler may fuse arithmetic that names no rounding mode. A `.nc` load may miss a recent store.
    unsafe = re.compile(r"fma|approx|full|\.nc\b|^(add|sub|mul)\.f(32|64)")
    assert not list(filter(unsafe.search, instructions))


if __name__ == "__main__":
    print(json.dumps(describe_compiled_kernel(*map(int, sys.argv[1:]))))
