"""Feature extractors. Each maps images [B, 3, H, W] to its last feature map [B, width, h, w]."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.configs.errors import UserError
from cpns.configs.schema import TIMM_PREFIX, ModelSettings
from cpns.configs.targets import instantiate
from cpns.engine.models.pretrained import TimmBackbone, unstride_narrow_convolutions

_RESNET9_WIDTHS = (48, 128, 256)


def blocked_images(images: Tensor) -> Tensor:
    """A 7 × 7 convolution of stride 2 is a 4 × 4 one of stride 1 on blocks of 2 × 2 pixels.

    Tensor cores read 8 channels at once, of which RGB fills 3, and a block 12 of 16.
    """
    height, width = images.shape[2:]
    return _blocks(F.pad(images, (4, 2 + width % 2, 4, 2 + height % 2)))


def blocked_filters(weight: Tensor) -> Tensor:
    """The filters that go with `blocked_images`: 7 × 7 behind a row and a column of zeros."""
    return _blocks(F.pad(weight, (1, 0, 1, 0)))


def _blocks(x: Tensor) -> Tensor:
    return F.pad(F.pixel_unshuffle(x, 2), (0, 0, 0, 0, 0, 4)).contiguous(memory_format=torch.channels_last)


class ConvNorm(nn.Module):
    """A convolution and its BatchNorm: the unit that `fold_batchnorm` turns into one convolution."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        # The compiler makes the blocks in the pass that casts the images.
        if self.conv.kernel_size == (7, 7) and x.is_cuda and torch.compiler.is_compiling():
            return self.norm(F.conv2d(blocked_images(x), blocked_filters(self.conv.weight)))
        return self.norm(self.conv(x))


class ZeroPadShortcut(nn.Module):
    """ResNet-32's downsampling shortcut: the even rows and columns, and as many zero channels again."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, shortcut: nn.Module) -> None:
        super().__init__()
        self.inner = ConvNorm(inputs, outputs, 3, stride=outputs // inputs)
        self.outer = ConvNorm(outputs, outputs, 3)
        self.shortcut = shortcut
        self.activation: nn.Module = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.outer(self.inner(x).relu_()).add_(self.shortcut(x)))


class Extractor(nn.Module):
    def __init__(self, layers: list[nn.Module], width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.width = width

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def drop_last_relu(self) -> Self:
        """Let the features take either sign. A timm backbone stays as it was pretrained."""
        if isinstance(last := self.layers[-1], BasicBlock):
            last.activation = nn.Identity()
        elif isinstance(last, nn.ReLU):
            del self.layers[-1]
        return self


class Backbone(nn.Module):
    """The base of a user's own network, which `model._target_` names. `model.options` are its keywords.

    Its `forward` maps images [B, 3, size, size] to a feature map [B, width, h, w], or to features [B, width].
    """


class AsMap(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features if features.ndim == 4 else features[:, :, None, None]


def _custom(model: ModelSettings, image_size: int) -> Extractor:
    backbone = instantiate("model", str(model._target_), Backbone, **model.options)
    unstride_narrow_convolutions(backbone)
    with torch.no_grad():
        features = backbone.eval()(torch.zeros(2, 3, image_size, image_size))
    if not isinstance(features, Tensor) or features.ndim not in (2, 4):
        found = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise UserError(f"{model._target_} returns {found}, and must return [B, width, h, w] or [B, width].")
    return Extractor([backbone.train(), AsMap()], features.shape[1])


def pool(feature_map: Tensor) -> Tensor:
    return feature_map.mean((2, 3))


def build_extractor(
    model: ModelSettings, image_size: int = 224, fetch_weights: bool = False, native_pooling: bool = False
) -> Extractor:
    """A pretrained backbone needs no `fetch_weights` if a checkpoint is about to replace them."""
    if model.backbone.startswith(TIMM_PREFIX):
        name = model.backbone.removeprefix(TIMM_PREFIX)
        fetch_weights = fetch_weights and model.pretrained
        backbone = TimmBackbone(name, image_size, fetch_weights, native_pooling, model.architecture)
        return Extractor([backbone], backbone.width)
    if model._target_:
        return _custom(model, image_size)
    extractor = _layout(model)
    if model.init == "pytorch":
        for conv in (module for module in extractor.modules() if isinstance(module, nn.Conv2d)):
            conv.reset_parameters()
    return extractor


def _layout(model: ModelSettings) -> Extractor:
    if model.backbone == "resnet18":
        return _resnet(_resnet18_stem(model.stem), [64, 128, 256, 512], blocks=2, learnt_shortcut=True)
    if model.backbone == "resnet32":
        stem = [ConvNorm(3, 16, 3), nn.ReLU(inplace=True)]
        return _resnet(stem, [16, 32, 64], blocks=5, learnt_shortcut=False)
    if model.backbone == "resnet9":
        return _resnet9()
    assert model.widths and model.strides
    layers: list[nn.Module] = []
    for inputs, outputs, stride in zip([3, *model.widths], model.widths, model.strides, strict=False):
        layers += [ConvNorm(inputs, outputs, 3, stride), nn.ReLU(inplace=True)]
    return Extractor(layers, model.widths[-1])


def _resnet9() -> Extractor:
    """Return a ResNet for short runs on small images: few, wide layers, and pooling in place of strides."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([3, *_RESNET9_WIDTHS]):
        unit = ConvNorm(inputs, outputs, 3)
        # Pooling first leaves BatchNorm and the ReLU a quarter of the values.
        layers += [unit.conv, nn.MaxPool2d(2), unit.norm, nn.ReLU(inplace=True)]
        if inputs != 3:
            layers.append(BasicBlock(outputs, outputs, nn.Identity()))
    return Extractor(layers, _RESNET9_WIDTHS[-1])


def _resnet18_stem(stem: str | None) -> list[nn.Module]:
    first = ConvNorm(3, 64, 7, stride=2) if stem == "standard" else ConvNorm(3, 64, 3)
    pooling = [] if stem == "small" else [nn.MaxPool2d(3, stride=2, padding=1)]
    return [first, nn.ReLU(inplace=True), *pooling]


def _resnet(stem: list[nn.Module], widths: list[int], blocks: int, learnt_shortcut: bool) -> Extractor:
    layers, inputs = list(stem), widths[0]
    for outputs in widths:
        for _ in range(blocks):
            shortcut: nn.Module = nn.Identity()
            if outputs != inputs:
                shortcut = ConvNorm(inputs, outputs, 1, stride=2) if learnt_shortcut else ZeroPadShortcut()
            layers.append(BasicBlock(inputs, outputs, shortcut))
            inputs = outputs
    return Extractor(layers, widths[-1])
