"""Choose between a Triton kernel and its PyTorch reference."""

import torch

try:
    import triton
except ImportError:
    HAS_TRITON = INTERPRETED = False
else:
    HAS_TRITON = True
    # Triton reads TRITON_INTERPRET when a kernel is defined, so setting it later changes nothing.
    INTERPRETED = bool(triton.knobs.runtime.interpret)

BACKENDS = ("auto", "triton", "torch")


def resolve_backend(backend: str, device: torch.device) -> str:
    """Return "triton" or "torch". "auto" never picks the interpreter for CPU tensors: it is slow."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    if backend == "torch":
        return "torch"
    obstacle = _obstacle_to_triton(device.type, device.index)
    if backend == "auto":
        return "torch" if obstacle else "triton"
    if obstacle and not (INTERPRETED and device.type in ("cpu", "cuda")):
        raise ValueError(
            f'backend="triton" cannot run: {obstacle}. Use backend="auto" or "torch". To run the kernels '
            "slowly on a CPU, start Python with Triton installed and TRITON_INTERPRET=1."
        )
    return "triton"


@torch.compiler.assume_constant_result
def _obstacle_to_triton(device_type: str, index: int | None) -> str:
    """Say why compiled kernels cannot run on this device; empty if they can."""
    if not HAS_TRITON:
        return "the triton package cannot be imported"
    if device_type != "cuda":
        return f"the tensors are on {device_type}, not on a CUDA device"
    if torch.version.hip is not None:
        return "the kernels are written for NVIDIA GPUs, and this PyTorch is built for ROCm"
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"Triton needs compute capability 8.0 or later, and this GPU has {major}.{minor}"
    return ""
