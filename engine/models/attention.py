"""TagFex's merge attention. B rows, n tokens a map, d channels, H heads of width e = d / H."""

import torch
from torch import Tensor, nn


class _Source(nn.Module):
    """The norm and the key and value matrices for one feature map."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.key = _matrix(width)
        self.value = _matrix(width)

    def tokens(self, feature_map: Tensor) -> Tensor:
        return self.norm(feature_map.flatten(2).transpose(1, 2))  # [B, n, d]


class MergeAttention(nn.Module):
    """Task-specific tokens attend to both maps; the result is the mean over those queries, [B, d]."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = _matrix(width)
        self.agnostic = _Source(width)
        self.specific = _Source(width)

    def forward(self, specific_map: Tensor, agnostic_map: Tensor) -> Tensor:
        agnostic, specific = self.agnostic.tokens(agnostic_map), self.specific.tokens(specific_map)
        queries = self._by_head(specific @ self.query)  # [B, n, H, e]
        keys = self._by_head(torch.cat([agnostic @ self.agnostic.key, specific @ self.specific.key], dim=1))
        scores = torch.einsum("bqhe,bkhe->bhqk", queries * queries.shape[-1] ** -0.5, keys)
        # The output is linear in the weights and only its mean over queries is used, so the weights are
        # averaged first and mix the tokens before the value matrices do: mean(σ(S)·Z·V) = (mean σ(S)·Z)·V.
        # That leaves H vectors a row to project, not 2n.
        on_agnostic, on_specific = scores.softmax(-1, dtype=self.query.dtype).mean(2).chunk(2, dim=-1)
        merged = torch.einsum("bhd,dhe->bhe", on_agnostic @ agnostic, self._by_head(self.agnostic.value))
        merged = merged + torch.einsum(
            "bhd,dhe->bhe", on_specific @ specific, self._by_head(self.specific.value)
        )
        return merged.flatten(1)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))


def _matrix(width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(width, width) * width**-0.5)
