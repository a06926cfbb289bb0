"""The frozen stack: extractors that no longer learn, rebuilt for inference alone."""

from collections.abc import Callable, Iterable
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cpns.engine.models.backbones import ConvNorm, pool
from cpns.engine.models.fused import FusedExtractor, fuse_epilogues

Forward = Callable[[nn.Module, Tensor], Tensor]


def fold_batchnorm(module: nn.Module) -> None:
    """Replace, in place, each convolution and eval-mode BatchNorm by the one convolution they equal."""
    for name, child in module.named_children():
        if isinstance(child, ConvNorm):
            setattr(module, name, fuse_conv_bn_eval(child.conv, child.norm))
        else:
            fold_batchnorm(child)


class FrozenStack:
    """Copies of extractors as they are now. The originals keep their fp32 weights, and checkpoints use those.

    The copies run one after another through one `forward`, which takes the module as an argument. So a
    compiled `forward` serves any number of them, where a graph of the whole stack would grow with it.
    """

    def __init__(
        self,
        extractors: Iterable[nn.Module],
        *,
        dtype: torch.dtype,
        memory_format: torch.memory_format,
        fold: bool,
        fuse: bool = False,
    ) -> None:
        self._dtype, self._memory_format = dtype, memory_format
        self._copies = []
        for extractor in extractors:
            copy = deepcopy(extractor).eval()
            if fold:
                fold_batchnorm(copy)  # before the cast, so that each weight is rounded once
            if fuse:
                copy = fuse_epilogues(copy)
            copy.to(dtype=dtype, memory_format=memory_format)  # type: ignore[call-overload]
            self._copies.append(copy.requires_grad_(False))

    @torch.no_grad()
    def __call__(
        self, images: Tensor, forward: Forward = nn.Module.__call__, part: slice = slice(None)
    ) -> list[Tensor]:
        """The pooled features, [B, width], of each extractor or of `part` of them."""
        if not self._copies[part]:
            return []
        images = images.to(self._dtype, memory_format=self._memory_format)
        # A fused extractor leaves the compiler nothing to do.
        return [
            pool(copy(images) if isinstance(copy, FusedExtractor) else forward(copy, images))
            for copy in self._copies[part]
        ]
