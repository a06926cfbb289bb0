"""`F.linear` in 16-bit integers, of which AVX2 multiplies twice as many at once as it does floats.

Each row of the inputs and of the weights is scaled to the length 32,767 and rounded. So every entry fits 16
bits, and by the Cauchy–Schwarz inequality every product of two rows fits 32. Rounding moves a row of K entries
by about √(K / 12) / 32,767 of its length: 2.4·10⁻⁴ at K = 768, where bf16 moves it by 1.7·10⁻³.
"""

import ctypes
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

_TILE_ROWS, _TILE_COLUMNS = 6, 16  # as in op.c


def int16_obstacle() -> str | None:
    """Return why the kernel cannot run on this machine, or None if it can."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return "this CPU has no AVX2"
    return None if shutil.which("gcc") else "gcc is not installed"


@cache
def _library() -> ctypes.CDLL:
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("op.c"), Path(folder) / "op.so"
        flags = ["-O2", "-mavx2", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library))


def _call(function: str, tensors: list[Tensor], sizes: list[int]) -> None:
    pointers = (ctypes.c_void_p(each.data_ptr()) for each in tensors)
    getattr(_library(), function)(*pointers, *map(ctypes.c_int64, sizes))


def _quantize(values: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """From [n, K] to integers [rows, K] and their scales [rows]. The rows beyond n have the scale 0."""
    if (values.dtype, values.device.type) != (torch.float32, "cpu"):
        raise ValueError(f"The int16 kernel takes fp32 on a CPU, not {values.dtype} on {values.device}.")
    integers, scales = values.new_empty(rows, values.shape[1], dtype=torch.int16), values.new_zeros(rows)
    _call("quantize", [values.contiguous(), integers, scales], list(values.shape))
    return integers, scales


class Int16Linear(nn.Linear):
    """A linear layer for inference, with its weights as they were when it was made. It has no gradient."""

    @staticmethod
    def fits(linear: nn.Linear) -> bool:
        return not any(size % _TILE_COLUMNS for size in linear.weight.shape)

    def __init__(self, linear: nn.Linear) -> None:
        if not self.fits(linear):
            raise ValueError(f"The int16 kernel needs widths that {_TILE_COLUMNS} divides, not {linear}.")
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias  # some models read them directly
        integers, scales = _quantize(self.weight.detach(), self.out_features)
        panels = integers.view(torch.int32).unflatten(0, (-1, _TILE_COLUMNS)).mT.contiguous()
        bias = torch.zeros_like(scales) if self.bias is None else self.bias.detach().float().contiguous()
        self._packed = [panels, scales, bias]  # not buffers, since a cast would break the kernel's layout

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(inputs.shape[:-1].numel(), self.in_features)
        rows = len(flat) + -len(flat) % _TILE_ROWS
        outputs = flat.new_empty(rows, self.out_features)
        tensors = [*_quantize(flat, rows), *self._packed, outputs]
        _call("linear", tensors, [rows, self.out_features, self.in_features // 2])
        return outputs[: len(flat)].view(*inputs.shape[:-1], self.out_features)
