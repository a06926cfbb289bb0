"""A head that is solved and not trained. Its logits are calibrated, and it can say "none of these"."""

from typing import Any

import torch
from torch import Tensor, nn

from cpns.engine.closed_form.calibration import class_means, inverse_temperature, keeping_threshold
from cpns.engine.models.numerics import l2_normalize


class Resizable(nn.Module):
    """Its buffers' shapes depend on the images that it has seen, so it takes those of a checkpoint."""

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, torch.empty_like(state[prefix + name], device=buffer.device))
        super()._load_from_state_dict(state, prefix, *others)


class SolvedHead(Resizable):
    projection: Tensor  # [width, columns]; with no columns, the head reads the features themselves
    weight: Tensor  # [classes, columns or width]
    means: Tensor  # [classes, width], of the unit features
    sharpness: Tensor  # 1 / temperature
    threshold: Tensor

    def __init__(self, width: int = 0, columns: int = 0, normalize: bool = True) -> None:
        """Without `normalize` it reads the features as they are, through a standard normal projection."""
        super().__init__()
        self.normalize = normalize
        # At the first scale ‖ReLU(fR)‖ ≈ ‖f‖ = 1, so a λ means the same with any number of columns.
        scale = (2 / max(columns, 1)) ** 0.5 if normalize else 1
        self.register_buffer("projection", torch.randn(width, columns) * scale)
        self.register_buffer("weight", torch.empty(0, columns or width))
        self.register_buffer("means", torch.empty(0, width))
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("threshold", torch.zeros(()))

    def lift(self, features: Tensor) -> Tensor:
        if self.normalize:
            features = l2_normalize(features)
        return (features @ self.projection.to(features.dtype)).relu() if self.projection.numel() else features

    def forward(self, features: Tensor) -> Tensor:
        return self.sharpness * self._scores(features)

    def rejection_score(self, features: Tensor) -> Tensor:
        """[n]. Above 0, an image is unlike every class."""
        return self.threshold - self._familiarity(features)

    def _scores(self, features: Tensor) -> Tensor:
        return self.lift(features) @ self.weight.T

    def _familiarity(self, features: Tensor) -> Tensor:
        """The best score tells a similar, unknown class best, and the best cosine an unrelated picture."""
        cosines = l2_normalize(features) @ l2_normalize(self.means).T
        return self._scores(features).amax(1) + cosines.amax(1)

    def remember_means(self, features: Tensor, labels: Tensor) -> None:
        self.means = class_means(l2_normalize(features), labels).float()

    def calibrate(self, weight: Tensor, features: Tensor, labels: Tensor) -> None:
        """Take the `weight`, with the temperature and the threshold that suit these held-out images."""
        self.weight, parts = weight.float().contiguous(), features.split(4096)
        self.sharpness.fill_(inverse_temperature(torch.cat(list(map(self._scores, parts))), labels))
        self.threshold.fill_(keeping_threshold(torch.cat(list(map(self._familiarity, parts)))))
