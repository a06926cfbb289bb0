"""GeoDL (Simon, Koniusz and Harandi, 2021): LUCIR's features compared along a geodesic of subspaces."""

import torch
from torch import Tensor

from cpns.configs.method_settings import GeoDlSettings
from cpns.engine.methods.base import Losses
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.lucir import Lucir
from cpns.engine.models.numerics import l2_normalize, without_autocast
from cpns.engine.plugins.base import ExtraTerms
from cpns.pipelines.scenario import Task


def _subspace(unit_features: Tensor) -> Tensor:
    """Return an orthonormal basis [d, min(B, d) − 2] of the leading directions of rows [B, d]."""
    centred = unit_features - unit_features.mean(1, keepdim=True)
    return torch.linalg.svd(centred.T, full_matrices=False).U[:, :-2]


def geodesic_kernel(teacher: Tensor, student: Tensor) -> Tensor:
    """Return G = ∫₀¹ Φ(ν)Φ(ν)ᵀ dν, [d, d], where Φ turns from the teacher's subspace into the student's.

    Column k of Φ is p·cos νθ + r·sin νθ, for the k-th principal angle θ. Integrating cos², cos·sin and sin²
    gives the three coefficients below.
    """
    # A GPU is slower at decompositions this small, and would make the CPU wait for each of them.
    # Features that are not finite would fail here; they are left for the loss to report.
    start, end = (_subspace(rows.detach().cpu().double().nan_to_num()) for rows in (teacher, student))
    left, cosines, right = torch.linalg.svd(start.T @ end)
    angles = cosines.clamp(0, 1).acos()
    p = start @ left
    # Where θ vanishes r is undefined, and so is given no length; its coefficients vanish there too.
    r = (end @ right.T - p * cosines) / angles.sin().clamp(min=1e-4)
    along = 0.5 + 0.5 * torch.sinc(2 * angles / torch.pi)
    mixed = (p * 0.5 * angles.sin() * torch.sinc(angles / torch.pi)) @ r.T
    return ((p * along) @ p.T + mixed + mixed.T + (r * (1 - along)) @ r.T).to(student)


class GeoDl(ExtraTerms):
    host_type = Lucir
    capturable = False
    Settings = GeoDlSettings
    settings: GeoDlSettings

    def amend(self, task: Task, batch: Batch, losses: Losses) -> None:
        if task.index == 0:
            return
        assert losses.features is not None
        # Two rows span no subspace of B − 2 dimensions, so LUCIR's own term stands in.
        term = losses.terms["less_forget"]
        if len(batch.all_labels) > 2:
            term = batch.mean(
                self._distances(batch, l2_normalize(losses.features), l2_normalize(batch.teachers[0]))
            )
        losses.terms["geodesic"], losses.weights["geodesic"] = term, self.settings.weight
        if self.settings.replace_less_forget:
            del losses.terms["less_forget"]
            losses.weights["geodesic"] *= losses.weights.pop("less_forget")

    def _distances(self, batch: Batch, student: Tensor, teacher: Tensor) -> Tensor:
        kernel = geodesic_kernel(batch.gather(teacher), batch.gather(student.detach()))

        def product(first: Tensor, second: Tensor) -> Tensor:
            with without_autocast(first):
                return (first @ kernel * second).sum(1)

        if self.settings.form == "quadratic":
            return product(student - teacher, student - teacher)
        lengths = (product(student, student) * product(teacher, teacher)).clamp(min=1e-12).sqrt()
        return 1 - product(student, teacher) / lengths
