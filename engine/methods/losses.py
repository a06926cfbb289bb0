"""Loss terms that are more than one library call."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cpns.engine.methods.batch import Batch
from cpns.engine.models.numerics import l2_normalize, upcast


def info_nce(batch: Batch, queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Return the InfoNCE loss: each row must pick its image's other view among the global batch's keys."""
    keys = batch.gather(l2_normalize(keys))
    similarity = upcast(l2_normalize(queries) @ keys.T) / temperature  # [own rows, all rows]
    other_view = (batch.positions + len(keys) // 2) % len(keys)
    return batch.cross_entropy(similarity.scatter(1, batch.positions[:, None], -torch.inf), other_view)


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Return KL(σ(teacher / τ) ‖ σ(logits / τ)) by row, with no τ² factor and no gradient to the teacher."""
    student = (upcast(logits) / temperature).log_softmax(1)
    teacher = (upcast(teacher_logits.detach()) / temperature).log_softmax(1)
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)


def soft_cross_entropy(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return −Σ σ(target) · log σ(logits) for each row, with no gradient to the target."""
    return F.cross_entropy(upcast(logits), upcast(target_logits.detach()).softmax(1), reduction="none")
