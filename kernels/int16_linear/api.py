"""`F.linear` in 16-bit integers, of which AVX2 multiplies twice as many at once as it does floats.

Each row of the inputs and of the weights is scaled and rounded, so that its length is at most 32,766 and its
entries at most half of that. The sum of two entries then fits 16 bits, and by the Cauchy–Schwarz inequality
the product of two rows fits 32. Rounding moves an ordinary row of K entries by √(K / 12) / 32,766 of its
length: 2.4·10⁻⁴ at K = 768, where bf16 moves it by 1.7·10⁻³.

One level of Strassen's algorithm saves an eighth of the multiplications. In integers it is exact, so a row's
result does not depend on the other rows.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

from cpns.kernels.native import NativeLibrary

# Those two passes would reorder the sums, which then no longer fit the registers.
LIBRARY = NativeLibrary(Path(__file__).with_name("op.c"), "-fno-tree-reassoc", "-fno-tree-ter")
_TILE_ROWS, _TILE_COLUMNS = 6, 16  # as in op.c
_WIDTH_STEP = 2 * _TILE_COLUMNS


def _pack(values: Tensor, is_weight: bool) -> tuple[Tensor, Tensor]:
    """Round `values` [rows, K], which count as padded to whole groups of two tiles of rows.

    Return Strassen's operands as pairs of integers, [groups, 7, K / 32, tile, 8], and each row's scale.
    """
    if (values.dtype, values.device.type) != (torch.float32, "cpu"):
        raise ValueError(f"The int16 kernel takes fp32 on a CPU, not {values.dtype} on {values.device}.")
    (rows, width), tile = values.shape, _TILE_COLUMNS if is_weight else _TILE_ROWS
    groups = -(-rows // (2 * tile))
    operands = values.new_empty(groups, 7, width // 32, tile, 8, dtype=torch.int32)
    scales = values.new_empty(groups * 2 * tile)
    LIBRARY.call("pack", [values.contiguous(), operands, scales], [rows, width, tile, is_weight])
    return operands, scales


class Int16Linear(nn.Linear):
    """A linear layer for inference, with its weights as they were when it was made. It has no gradient."""

    @staticmethod
    def fits(linear: nn.Linear) -> bool:
        return not any(size % _WIDTH_STEP for size in linear.weight.shape)

    def __init__(self, linear: nn.Linear) -> None:
        if not self.fits(linear):
            raise ValueError(f"The int16 kernel needs widths that {_WIDTH_STEP} divides, not {linear}.")
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias  # some models read them directly
        operands, scales = _pack(self.weight.detach(), is_weight=True)
        bias = torch.zeros_like(scales) if self.bias is None else self.bias.detach().float().contiguous()
        self._packed = [operands.mT.contiguous(), scales, bias]  # as buffers, a cast could break their layout

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(inputs.shape[:-1].numel(), self.in_features)
        operands, scales = _pack(flat, is_weight=False)
        outputs = flat.new_empty(len(scales), self.out_features)
        LIBRARY.call(
            "linear", [operands, scales, *self._packed, outputs], [*outputs.shape, self.in_features // 4]
        )
        return outputs[: len(flat)].view(*inputs.shape[:-1], self.out_features)
