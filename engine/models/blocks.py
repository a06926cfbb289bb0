"""An extractor's blocks: reading their outputs, and sharing the lower ones between extractors."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from cpns.configs.errors import UserError
from cpns.engine.models.backbones import Extractor

Forward = Callable[[nn.Module, Tensor], Any]


def blocks(extractor: Extractor) -> list[nn.Sequential]:
    """Return the extractor's own layers, in runs of one width and resolution, such as a ResNet's stages."""
    runs: list[nn.Sequential] = []
    for layer in extractor.layers:
        conv = next((each for each in layer.modules() if isinstance(each, nn.Conv2d)), None)
        if not runs or (conv and (conv.in_channels != conv.out_channels or conv.stride != (1, 1))):
            runs.append(nn.Sequential())
        runs[-1].append(layer)
    if len(runs) < 2:
        raise UserError(
            "This method needs a backbone of several blocks. Set model.backbone to resnet18, resnet32, "
            "resnet9, or a convnet whose layers differ in width."
        )
    return runs


class InnerMaps(nn.Module):
    """Maps images to the output of each of an extractor's `blocks`. The last is its feature map."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks(extractor))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return maps[1:]


class Branch(Extractor):
    """An extractor made of a `top` of its own, on a `trunk` that other branches may have too.

    A trunk is held, stored and exported once, and runs once for all the branches that read an image together.
    """

    def __init__(self, trunk: nn.Module, top: nn.Module, width: int) -> None:
        super().__init__([trunk, top], width)

    @property
    def trunk(self) -> nn.Module:
        return self.layers[0]

    @property
    def top(self) -> nn.Module:
        return self.layers[1]


def as_branch(extractor: Extractor) -> Branch:
    """Return the same layers, with the last block as the top and the others as the trunk."""
    *lower, top = blocks(extractor)
    return Branch(nn.Sequential(*lower), top, extractor.width)


def feature_maps(
    extractors: Iterable[nn.Module],
    images: Tensor,
    forward: Forward = nn.Module.__call__,
    trunk_maps: dict[nn.Module, Tensor] | None = None,
) -> Iterator[Tensor]:
    """Yield each extractor's last feature map. `trunk_maps` keeps the trunks' outputs for a later call."""
    trunk_maps = {} if trunk_maps is None else trunk_maps
    for extractor in extractors:
        if not isinstance(extractor, Branch):
            yield forward(extractor, images)
            continue
        if extractor.trunk not in trunk_maps:
            trunk_maps[extractor.trunk] = forward(extractor.trunk, images)
        yield forward(extractor.top, trunk_maps[extractor.trunk])
