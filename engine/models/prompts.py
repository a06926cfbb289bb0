"""Extractors that are a frozen ViT with prompts, which each image chooses by its query.

An image's query is its features from the ViT without prompts.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from cpns.engine.models.blocks import Branch, Forward
from cpns.engine.models.vit import FrozenViT


class Prompts(nn.Module, ABC):
    """Learnt prompts, and the pass that reads them."""

    def __init__(self, vit: FrozenViT) -> None:
        super().__init__()
        self.vit = vit

    @abstractmethod
    def features(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Return the features [B, d] of images with these queries [B, d] and embedded tokens [B, N, d]."""

    def forward(self, joined: Tensor) -> Tensor:
        return self.features(joined[:, 0], joined[:, 1:])[:, :, None, None]


class Prompted(Branch):
    """The extractor of a set of prompts. Its trunk embeds an image once, for both of its passes."""

    def __init__(self, prompts: Prompts) -> None:
        super().__init__(_QueryTrunk(prompts.vit), prompts, prompts.vit.width)

    def query(self) -> Branch:
        """Return the extractor of the queries. Beside this one it costs nothing."""
        return Branch(self.trunk, _FirstToken(), self.width)


def with_queries(queries: Tensor) -> Forward:
    """Return a way to call the parts of a `Prompted` on images whose queries [B, d] are known already."""
    return lambda part, inputs: part(inputs, queries) if isinstance(part, _QueryTrunk) else part(inputs)


class _QueryTrunk(nn.Module):
    """Maps images to their query and then their embedded tokens, as [B, 1 + N, d]."""

    def __init__(self, vit: FrozenViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor, queries: Tensor | None = None) -> Tensor:
        tokens = self.vit.embed(images)
        queries = self.vit(tokens) if queries is None else queries
        return torch.cat([queries[:, None], tokens], dim=1)


class _FirstToken(nn.Module):
    def forward(self, joined: Tensor) -> Tensor:
        return joined[:, 0, :, None, None]
