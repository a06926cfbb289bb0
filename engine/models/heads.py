"""Linear heads, and the classifier that puts one on a row of extractors."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from cpns.engine.models.backbones import Extractor, pool
from cpns.engine.models.blocks import feature_maps


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer with weights uniform on ±√(3/inputs) and zero biases, as in PyCIL and TagFex."""
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    nn.init.zeros_(layer.bias)
    return layer


@torch.no_grad()
def inherit(larger: nn.Linear, head: nn.Linear) -> nn.Linear:
    """Copy `head` into the top-left corner of a new, larger head, and return that."""
    larger.weight[: head.out_features, : head.in_features] = head.weight
    larger.bias[: head.out_features] = head.bias
    return larger


@torch.no_grad()
def align_weights(head: nn.Linear, num_old: int) -> None:
    """Scale the new classes' rows to the mean length of the old ones. Biases stay."""
    lengths = head.weight.norm(dim=1)
    head.weight[num_old:] *= lengths[:num_old].mean() / lengths[num_old:].mean()


class Classifier(nn.Module):
    """A method's model for inference: a head on the concatenated, pooled features of its extractors.

    Herding and the nearest-mean rule read the output of `neck`, as the head does.
    """

    def __init__(
        self, extractors: Iterable[Extractor], head: nn.Module, neck: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.extractors = cast(Sequence[Extractor], nn.ModuleList(extractors))
        self.neck, self.head = neck or nn.Identity(), head

    def forward(self, images: Tensor) -> Tensor:
        return self.read(self.features(images))

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([pool(each) for each in feature_maps(self.extractors, images)], dim=1)

    def size(self) -> int:
        """Count the parameters, including those that a solved head or a frozen module holds as buffers."""
        solved = self.head.buffers() if getattr(self.head, "is_solved", False) else ()
        holders = [module for module in self.modules() if getattr(module, "buffers_are_weights", False)]
        frozen = nn.ModuleList(holders).buffers()
        return sum(tensor.numel() for tensor in (*self.parameters(), *solved, *frozen))

    def read(self, features: Tensor) -> Tensor:
        """Return the logits of features that have been computed already."""
        return self.head(self.neck(features))
