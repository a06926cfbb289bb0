"""FPGM (He et al., 2019) on the inner convolution of each block, so that an extractor keeps its width."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor, nn

from cpns.configs.errors import UserError
from cpns.engine.models.backbones import BasicBlock, ConvNorm, Extractor


class Masked(nn.Module):
    """A convolution whose pruned filters give 0. The mask follows BatchNorm, so it covers the shift too."""

    mask: Tensor

    def __init__(self, full: ConvNorm, rate: float) -> None:
        super().__init__()
        self.full, self.pruned = full, int(rate * full.conv.out_channels)
        self.register_buffer("mask", full.conv.weight.new_empty(full.conv.out_channels))
        self.select()

    @torch.no_grad()
    def select(self) -> None:
        """Prune the filters nearest the geometric median: those with the least summed distance to all."""
        filters = self.full.conv.weight.flatten(1).double()
        redundant = torch.cdist(filters, filters).sum(1).argsort(stable=True)[: self.pruned]
        self.mask.fill_(1).index_fill_(0, redundant, 0)

    def forward(self, x: Tensor) -> Tensor:
        y = self.full(x)
        return y * self.mask.to(y.dtype)[:, None, None]


def _inner_convolutions(extractor: Extractor) -> Iterator[tuple[nn.Module, str, nn.Conv2d]]:
    """Yield each prunable convolution's parent and name, and the only convolution that reads it."""
    plain = []
    for name, layer in extractor.layers.named_children():
        if isinstance(layer, BasicBlock):
            yield layer, "inner", layer.outer.conv
        elif isinstance(layer, ConvNorm | Masked):
            plain.append((name, layer))
    # A network without blocks is taken in pairs of layers, from the last one back.
    for (name, _), (_, reader) in zip(plain[-2::-2], plain[::-2], strict=False):
        assert isinstance(reader, ConvNorm)
        yield extractor.layers, name, reader.conv


def add_masks(extractor: Extractor, rate: float) -> Extractor:
    places = list(_inner_convolutions(extractor))
    if not places:
        raise UserError("Pruning needs model.backbone=resnet18, resnet32, or convnet with 2 layers or more.")
    for parent, name, _ in places:
        setattr(parent, name, Masked(getattr(parent, name), rate))
    return extractor


def reselect(extractor: Extractor) -> None:
    for module in extractor.modules():
        if isinstance(module, Masked):
            module.select()


@torch.no_grad()
def compact(masked: Extractor) -> Extractor:
    """Return a copy that computes the same without the pruned filters and the weights that read them."""
    extractor = deepcopy(masked)
    for parent, name, reader in list(_inner_convolutions(extractor)):
        layer = getattr(parent, name)
        kept, conv, norm = layer.mask.nonzero()[:, 0], layer.full.conv, layer.full.norm
        conv.out_channels = norm.num_features = reader.in_channels = len(kept)
        conv.weight, reader.weight = nn.Parameter(conv.weight[kept]), nn.Parameter(reader.weight[:, kept])
        norm.weight, norm.bias = nn.Parameter(norm.weight[kept]), nn.Parameter(norm.bias[kept])
        norm.running_mean, norm.running_var = norm.running_mean[kept], norm.running_var[kept]
        setattr(parent, name, layer.full)
    return extractor
