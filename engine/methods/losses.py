"""Loss terms that are more than one library call."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cpns.engine.batch import Batch


def precise(tensor: Tensor) -> Tensor:
    """At least fp32: CPU autocast leaves softmax and norms in half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(tensor: Tensor) -> torch.autocast:
    """For products of unit vectors: bf16 cannot tell a cosine of 0.998 from 1."""
    return torch.autocast(tensor.device.type, enabled=False)


def directions(features: Tensor) -> Tensor:
    return F.normalize(precise(features), dim=1)


def info_nce(batch: Batch, queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Each row must pick its image's other view among the keys of the global batch, its own key left out."""
    keys = batch.gather(directions(keys))
    similarity = precise(directions(queries) @ keys.T) / temperature  # [own rows, all rows]
    other_view = (batch.positions + len(keys) // 2) % len(keys)
    return batch.cross_entropy(similarity.scatter(1, batch.positions[:, None], -torch.inf), other_view)


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """KL(σ(teacher / τ) ‖ σ(logits / τ)) for each row, with no τ² factor and no gradient to the teacher."""
    student = (precise(logits) / temperature).log_softmax(1)
    teacher = (precise(teacher_logits.detach()) / temperature).log_softmax(1)
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)


def soft_cross_entropy(logits: Tensor, target_logits: Tensor) -> Tensor:
    """−Σ σ(target) · log σ(logits) for each row, with no gradient to the target."""
    return F.cross_entropy(precise(logits), precise(target_logits.detach()).softmax(1), reduction="none")
