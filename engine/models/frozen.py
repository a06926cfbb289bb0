"""The frozen stack: extractors that no longer learn, rebuilt for inference alone."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cpns.engine.models.backbones import ConvNorm, Extractor, pool
from cpns.engine.models.blocks import Branch, Forward, feature_maps
from cpns.engine.models.fused import FusedExtractors, fuse_epilogues
from cpns.pipelines.sampler import rank_slice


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
        # In one call, so that what the extractors share is copied once.
        copies: list[nn.Module] = [copy.eval() for copy in deepcopy(list(extractors))]
        self._has_branches = any(isinstance(copy, Branch) for copy in copies)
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
        copies = self._copies[rank_slice(len(self._copies), lane, lanes)]
        if self._has_branches:  # on several streams, a trunk would run once for each
            copies = [] if lane else self._copies
        trunk_maps: dict[nn.Module, Tensor] = {}
        for copy in copies:
            images = images.to(self._dtype, memory_format=self._memory_format)
            # Fused extractors leave the compiler nothing to do.
            is_fused = isinstance(copy, FusedExtractors)
            yield from copy(images) if is_fused else feature_maps([copy], images, forward, trunk_maps)
