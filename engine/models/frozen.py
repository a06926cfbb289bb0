"""The frozen stack: extractors that no longer learn, rebuilt for inference alone."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cpns.engine.models.backbones import ConvNorm, Extractor, pool
from cpns.engine.models.fused import FusedExtractors, fuse_epilogues
from cpns.pipelines.sampler import rank_slice

Forward = Callable[[nn.Module, Tensor], Tensor]


def fold_batchnorm(module: nn.Module) -> None:
    """Replace, in place, each convolution and eval-mode BatchNorm by the one convolution they equal."""
    for name, child in module.named_children():
        if isinstance(child, ConvNorm):
            setattr(module, name, fuse_conv_bn_eval(child.conv, child.norm))
        else:
            fold_batchnorm(child)


class FrozenStack:
    """Inference copies of extractors. The originals keep their fp32 weights, and checkpoints use those.

    The copies run one after another through one `forward`, which takes the module as an argument. So a
    compiled `forward` serves any number of them, where a graph of the whole stack would grow with it.
    """

    def __init__(
        self,
        extractors: Sequence[Extractor],
        *,
        dtype: torch.dtype,
        memory_format: torch.memory_format,
        fold: bool,
        fuse: bool = False,
        join_stems: bool = True,
        kernels: str = "auto",
        forward: Forward = nn.Module.__call__,
    ) -> None:
        self._dtype, self._memory_format, self._forward = dtype, memory_format, forward
        self.width = sum(extractor.width for extractor in extractors)
        copies: list[nn.Module] = [deepcopy(extractor).eval() for extractor in extractors]
        if fold:
            fold_batchnorm(nn.ModuleList(copies))  # before the cast, so that each weight is rounded once
        self._copies = list(fuse_epilogues(copies, kernels, join_stems)) if fuse else copies
        for copy in self._copies:
            copy.to(dtype=dtype, memory_format=memory_format).requires_grad_(False)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(
        self, images: Tensor, forward: Forward | None = None, lane: int = 0, lanes: int = 1
    ) -> list[Tensor]:
        """Return each extractor's pooled features, [B, width]. Each of `lanes` streams takes a share."""
        return [pool(feature_map) for feature_map in self.feature_maps(images, forward, lane, lanes)]

    def feature_maps(
        self, images: Tensor, forward: Forward | None = None, lane: int = 0, lanes: int = 1
    ) -> Iterator[Tensor]:
        forward = forward or self._forward
        for copy in self._copies[rank_slice(len(self._copies), lane, lanes)]:
            images = images.to(self._dtype, memory_format=self._memory_format)
            # Fused extractors leave the compiler nothing to do.
            yield from copy(images) if isinstance(copy, FusedExtractors) else [forward(copy, images)]
