"""A head that is solved and not trained. Its logits are calibrated, and it can say "none of these"."""

from typing import Any

import torch
from torch import Tensor, nn

from cpns.engine.closed_form.calibration import class_means, inverse_temperature, rejection_threshold
from cpns.engine.models.numerics import l2_normalize


class Resizable(nn.Module):
    """A module whose buffers take the shapes of a checkpoint's, since they depend on the images seen."""

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, torch.empty_like(state[prefix + name], device=buffer.device))
        super()._load_from_state_dict(state, prefix, *others)


class SolvedHead(Resizable):
    is_solved = True  # so that `Classifier.size` counts its buffers as parameters
    projection: Tensor  # [width, columns]; with no columns, the head reads the features themselves
    weight: Tensor  # [classes, columns or width]
    means: Tensor  # [classes, width], of the unit features
    inverse_temperature: Tensor
    threshold: Tensor

    def __init__(self, width: int = 0, columns: int = 0, normalize: bool = True) -> None:
        """Make an empty head. Without `normalize`, features stay raw and the projection is N(0, 1)."""
        super().__init__()
        self.normalize = normalize
        # At the first scale ‖ReLU(fR)‖ ≈ ‖f‖ = 1, so a λ means the same with any number of columns.
        scale = (2 / max(columns, 1)) ** 0.5 if normalize else 1
        self.register_buffer("projection", torch.randn(width, columns) * scale)
        self.register_buffer("weight", torch.empty(0, columns or width))
        self.register_buffer("means", torch.empty(0, width))
        self.register_buffer("inverse_temperature", torch.ones(()))
        self.register_buffer("threshold", torch.zeros(()))

    def project(self, features: Tensor) -> Tensor:
        if self.normalize:
            features = l2_normalize(features)
        return (features @ self.projection.to(features.dtype)).relu() if self.projection.numel() else features

    def forward(self, features: Tensor) -> Tensor:
        return self.inverse_temperature * self._scores(features)

    def rejection_score(self, features: Tensor) -> Tensor:
        """Return a score [n] that is above 0 for an image unlike every class."""
        return self.threshold - _familiarity(self._scores(features), self._cosines(features))

    def _scores(self, features: Tensor) -> Tensor:
        return self.project(features) @ self.weight.T

    def _cosines(self, features: Tensor) -> Tensor:
        return l2_normalize(features) @ l2_normalize(self.means).T

    def remember_means(self, features: Tensor, labels: Tensor) -> None:
        self.means = class_means(l2_normalize(features), labels).float()

    def scores_and_cosines(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `calibrate` takes. It goes in parts, since a projection makes a row much wider."""
        parts = features.split(4096)
        return torch.cat(list(map(self._scores, parts))), torch.cat(list(map(self._cosines, parts)))

    def calibrate(self, scores: Tensor, cosines: Tensor, labels: Tensor) -> None:
        """Set the temperature and the threshold, from the answers for images that were not learnt."""
        self.inverse_temperature.fill_(inverse_temperature(scores, labels))
        self.threshold.fill_(rejection_threshold(_familiarity(scores, cosines)))


def _familiarity(scores: Tensor, cosines: Tensor) -> Tensor:
    """Add the best score, which exposes a similar class, and the best cosine, for unrelated pictures."""
    return scores.amax(1) + cosines.amax(1)
