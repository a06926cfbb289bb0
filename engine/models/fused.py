"""A folded extractor as cuDNN calls that add the bias, the shortcut and the ReLU inside the convolution.

The activations are then written once, where a separate pass would read and write them again.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.engine.models.backbones import BasicBlock, Extractor, blocked_filters, blocked_images
from cpns.kernels.max_pool.api import pool_stems

_CHANNEL_MULTIPLE = 8  # what tensor cores read at once; the zero channels that fill it up change nothing
MOST_SHARED_STEMS = 4  # their output is by far the largest tensor of a pass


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
        shortcut = deepcopy(shortcut)  # another extractor may have it too
        self.inner, self.outer, self.shortcut = _ConvRelu(inner), _ConvRelu(outer), shortcut
        if isinstance(shortcut, nn.Conv2d):  # its bias would be a pass of its own
            self.outer.bias = nn.Parameter(self.outer.bias + shortcut.get_parameter("bias"))
            shortcut.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return self.outer(self.inner(x), self.shortcut(x))


class _SharedStem(nn.Module):
    """The standard stems of several ResNets as one convolution, since they all read the same pixels."""

    def __init__(self, convs: Sequence[nn.Conv2d], backend: str) -> None:
        super().__init__()
        self.count, self.backend = len(convs), backend
        self.weight = nn.Parameter(blocked_filters(torch.cat([conv.weight for conv in convs])))
        self.bias = nn.Parameter(torch.cat([conv.get_parameter("bias") for conv in convs]))

    def forward(self, images: Tensor) -> list[Tensor]:
        return pool_stems(F.conv2d(blocked_images(images), self.weight), self.bias, self.count, self.backend)


class FusedExtractors(nn.Module):
    """Maps images to the last feature map of each of several extractors, by fused convolutions."""

    def __init__(self, extractors: Sequence[Extractor], backend: str, join_stems: bool) -> None:
        super().__init__()
        self.widths = [extractor.width for extractor in extractors]
        stems = [stem for stem in map(_standard_stem, extractors) if stem and join_stems]
        self.stem = _SharedStem(stems, backend) if stems else None
        self.bodies = nn.ModuleList(
            nn.Sequential(*(_fuse(layer) for layer, *_ in _with_relus(extractor)[2 if stems else 0 :]))
            for extractor in extractors
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.stem:
            inputs = self.stem(images)
        else:
            padded = F.pad(images, (0, 0, 0, 0, 0, _padding(images.shape[1])))
            inputs = [padded.contiguous(memory_format=torch.channels_last)]
        return [body(x)[:, :width] for body, x, width in zip(self.bodies, inputs, self.widths, strict=True)]


def fuse_epilogues(folded: Sequence[Any], backend: str, join_stems: bool) -> Iterator[nn.Module]:
    """Yield the extractors in order, fused. One with other layers or signed features stays as it is."""

    def kind(extractor: nn.Module) -> tuple[bool, bool]:
        fusible = isinstance(extractor, Extractor) and all(map(_can_fuse, _with_relus(extractor)))
        return fusible, fusible and join_stems and bool(_standard_stem(extractor))

    for (fusible, shared), neighbours in groupby(folded, kind):
        members, size = list(neighbours), MOST_SHARED_STEMS if shared else 1
        for start in range(0, len(members), size):
            group = members[start : start + size]
            yield FusedExtractors(group, backend, shared) if fusible else members[start]


def _with_relus(extractor: Extractor) -> list[list[nn.Module]]:
    """Group each layer with the ReLU that follows it."""
    groups: list[list[nn.Module]] = []
    for layer in extractor.layers:
        if isinstance(layer, nn.ReLU) and groups:
            groups[-1].append(layer)
        else:
            groups.append([layer])
    return groups


def _standard_stem(extractor: Any) -> nn.Conv2d | None:
    match list(extractor.layers):
        case [
            nn.Conv2d(
                in_channels=3, out_channels=64, kernel_size=(7, 7), stride=(2, 2), padding=(3, 3)
            ) as conv,
            nn.ReLU(),
            nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
            *_,
        ]:
            return conv
    return None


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
