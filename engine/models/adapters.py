"""Extractors that are a shared, frozen ViT with adapters of their own (AdaptFormer; Chen et al., 2022)."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from cpns.engine.models.blocks import Branch
from cpns.engine.models.vit import FrozenViT

_SCALE = 0.1


class Adapter(nn.Module):
    """A bottleneck that runs beside a block's MLP. It starts as zero, so the ViT starts as pretrained."""

    def __init__(self, width: int, bottleneck: int, dropout: float) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, width)
        self.dropout = nn.Dropout(dropout)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        return _SCALE * self.up(self.dropout(self.down(tokens).relu()))


class AdapterTrunk(nn.Module):
    """Makes extractors on one frozen ViT, and computes for all of them what no adapter changes.

    That is the tokens after the first block's attention and after its MLP, as [B, 2, N, d].
    """

    def __init__(self, vit: FrozenViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack(self.vit.first_block(self.vit.embed(images)), dim=1)

    def plain(self) -> Branch:
        """Return the ViT as it was pretrained."""
        return self._branch([])

    def with_adapters(self, bottleneck: int, dropout: float) -> Branch:
        """Return the ViT with a new adapter in each block."""
        return self._branch([Adapter(self.vit.width, bottleneck, dropout) for _ in range(self.vit.depth)])

    def copy(self, extractor: Branch) -> Branch:
        """Return the ViT with a copy of an extractor's adapters."""
        return deepcopy(extractor, {id(self): self, id(self.vit): self.vit})

    def _branch(self, adapters: Sequence[Adapter]) -> Branch:
        return Branch(self, _AdaptedBlocks(self.vit, adapters), self.vit.width)


class _AdaptedBlocks(nn.Module):
    def __init__(self, vit: FrozenViT, adapters: Sequence[Adapter]) -> None:
        super().__init__()
        self.vit, self.adapters = vit, nn.ModuleList(adapters)

    def forward(self, first_block: Tensor) -> Tensor:
        attended, tokens = first_block.unbind(1)
        if self.adapters:
            tokens = tokens + self.adapters[0](attended)
        return self.vit(tokens, start=1, adapters=list(self.adapters))[:, :, None, None]
