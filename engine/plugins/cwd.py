"""CwD (Shi et al., 2022): in the first task, decorrelate the coordinates of each class's features."""

from typing import Any

from torch import Tensor

from cpns.configs.method_settings import CwdSettings
from cpns.engine.methods.base import Losses
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.lucir import Lucir
from cpns.engine.models.numerics import l2_normalize, without_autocast
from cpns.engine.plugins.base import ExtraTerms
from cpns.pipelines.scenario import Task


def decorrelation(unit_features: Tensor, labels: Tensor) -> Tensor:
    """Return the squared correlations between the coordinates of each class's features, averaged.

    That is Σ_c Σ_{j≠k} (Z_cᵀZ_c)²_jk / (d(d − 1) Σ_c n_c), for Z_c the standardised rows of class c, n_c > 1.
    A product with `same` sums over a row's own class, so all classes are done at once in static shapes.
    A class of one row centres to 0 and drops out by itself.
    """
    same = (labels[:, None] == labels).to(unit_features.dtype)
    sizes, width = same.sum(1, keepdim=True), unit_features.shape[1]
    with without_autocast(unit_features):
        centred = unit_features - same @ unit_features / sizes
        z = centred * (same @ centred.square() / (sizes - 1).clamp(min=1) + 1e-8).rsqrt()
        # ‖ZᵀZ‖² = ‖ZZᵀ‖², and the diagonal of ZᵀZ holds the columns' sums of squares.
        off_diagonal = (same * (z @ z.T).square()).sum() - ((same @ z.square()).square() / sizes).sum()
    return off_diagonal / (width * (width - 1)) / (sizes > 1).sum().clamp(min=1)


class Cwd(ExtraTerms):
    host_type = Lucir
    Settings = CwdSettings
    settings: CwdSettings

    def first_task_changes(self) -> dict[str, Any]:
        return {"decorrelation": self.settings.weight} if self.settings.weight else {}

    def amend(self, task: Task, batch: Batch, losses: Losses) -> None:
        if task.index == 0:
            assert losses.features is not None
            everyone = batch.gather(l2_normalize(losses.features))
            losses.terms["decorrelation"] = decorrelation(everyone, batch.all_labels)
            losses.weights["decorrelation"] = self.settings.weight
