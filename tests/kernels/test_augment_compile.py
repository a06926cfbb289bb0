"""Compiles the augmentation kernel for real GPUs, and looks for what the interpreter cannot show."""

import json
import re
import sys
from itertools import product

import pytest
import torch

from compile_targets import SHARED_MEMORY_LIMIT, compile_for, resource_usage, run_without_interpreter

# The assembler may fuse arithmetic that names no rounding mode. A `.nc` load may miss a recent store.
UNSAFE_INSTRUCTION = re.compile(r"fma|approx|full|\.nc\b|^(add|sub|mul)\.f(32|64)")


def describe_compiled_kernel(sm, side):
    from cpns.kernels.augment.op import LAUNCH_OPTIONS, VALUES_PER_BLOCK, augment_kernel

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
    "targets",
    [
        pytest.param([(90, 32)], id="one"),
        pytest.param(list(product(SHARED_MEMORY_LIMIT, (32, 224))), id="all", marks=pytest.mark.slow),
    ],
)
def test_compiles_without_spills_or_inexact_arithmetic(targets):
    reports = run_without_interpreter(__file__, json.dumps(targets))
    for (sm, side), report in zip(targets, reports, strict=True):
        target = f"sm_{sm} at {side}x{side}"
        assert report["shared"] <= SHARED_MEMORY_LIMIT[sm], target
        assert report["stack"] == 0, target
        assert {"div.rn.f32", "div.rn.f64"} <= set(report["instructions"]), target
        assert not list(filter(UNSAFE_INSTRUCTION.search, report["instructions"])), target


if __name__ == "__main__":
    print(json.dumps([describe_compiled_kernel(*target) for target in json.loads(sys.argv[1])]))
