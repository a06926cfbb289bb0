"""A folded extractor as cuDNN calls that add the bias, the shortcut and the ReLU inside the convolution.

The activations are then written once, where a separate pass would read and write them again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.engine.models.backbones import BasicBlock, Extractor

_CHANNEL_MULTIPLE = 8  # what tensor cores read at once; the zero channels that fill it up change nothing


def _padding(channels: int) -> int:
    return -channels % _CHANNEL_MULTIPLE


class _ConvRelu(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        inputs, outputs = _padding(conv.in_channels), _padding(conv.out_channels)
        self.weight = nn.Parameter(F.pad(conv.weight, (0, 0, 0, 0, 0, inputs, 0, outputs)))
        self.bias = nn.Parameter(F.pad(conv.bias, (0, outputs)))
        self.geometry: Any = (conv.stride, conv.padding, conv.dilation, conv.groups)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if shortcut is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, shortcut, 1, self.bias, *self.geometry)


class _Block(nn.Module):
    def __init__(self, inner: nn.Conv2d, outer: nn.Conv2d, shortcut: nn.Module) -> None:
        super().__init__()
        self.inner, self.outer, self.shortcut = _ConvRelu(inner), _ConvRelu(outer), shortcut
        if isinstance(shortcut, nn.Conv2d):  # its bias would be a pass of its own
            self.outer.bias = nn.Parameter(self.outer.bias + shortcut.get_parameter("bias"))
            shortcut.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return self.outer(self.inner(x), self.shortcut(x))


class FusedExtractor(nn.Module):
    def __init__(self, layers: list[nn.Module], width: int) -> None:
        super().__init__()
        self.layers, self.width = nn.Sequential(*layers), width

    def forward(self, images: Tensor) -> Tensor:
        padded = F.pad(images, (0, 0, 0, 0, 0, _padding(images.shape[1])))
        return self.layers(padded.contiguous(memory_format=torch.channels_last))[:, : self.width]


def fuse_epilogues(folded: nn.Module) -> nn.Module:
    """An extractor with any other layer, or whose features are signed, is returned as it is."""
    if not isinstance(folded, Extractor):
        return folded
    groups: list[list[nn.Module]] = []  # each layer, with the ReLU that follows it
    for layer in folded.layers:
        if isinstance(layer, nn.ReLU) and groups:
            groups[-1].append(layer)
        else:
            groups.append([layer])
    if not all(map(_can_fuse, groups)):
        return folded
    return FusedExtractor([_fuse(layer) for layer, *_ in groups], folded.width)


def _can_fuse(group: list[nn.Module]) -> bool:
    match group:
        case (
            [BasicBlock(inner=nn.Conv2d(), activation=nn.ReLU())]
            | [nn.Conv2d(), nn.ReLU()]
            | [nn.MaxPool2d()]
        ):
            return True
    return False


def _fuse(layer: nn.Module) -> nn.Module:
    match layer:
        case BasicBlock(inner=nn.Conv2d() as inner, outer=nn.Conv2d() as outer):
            return _Block(inner, outer, layer.shortcut)
        case nn.Conv2d():
            return _ConvRelu(layer)
    return layer
