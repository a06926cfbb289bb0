"""Compile a Triton kernel for a named GPU on a machine that has none.

A kernel defined under TRITON_INTERPRET=1 cannot be compiled, so a test calls `run_without_interpreter` on a
script, and the script calls `compile_for`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

# The most shared memory that one block may ask for, in bytes.
SHARED_MEMORY_LIMIT = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


def compile_for(kernel, sm, arguments, **options):
    """Compile `kernel` as a launch with these `arguments` (by name; CPU tensors will do) would on that GPU.

    `options` are launch options such as num_warps. The result has `.metadata.shared` and `.asm["ptx"]`.
    """
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        # A launch specialises on integers that are 1, and on integers and addresses that 16 divides.
        is_special_integer = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (is_special_integer and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = mangle_type(value)
        is_aligned_tensor = isinstance(value, torch.Tensor) and value.data_ptr() % 16 == 0
        if is_aligned_tensor or (is_special_integer and value % 16 == 0):
            attributes[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)


def resource_usage(compiled):
    """Return a compiled kernel's shared memory, registers per thread, and stack bytes (its spills)."""
    import triton

    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(cubin)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", listing).groups()
    return {"shared": compiled.metadata.shared, "registers": int(registers), "stack": int(stack)}


def run_without_interpreter(script, *arguments):
    """Run a Python file with the interpreter off, and return the JSON on its last line of output."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    search_path = [str(Path(__file__).parent), environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    command = [sys.executable, str(script), *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])
