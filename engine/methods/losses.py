"""Loss terms that are more than one library call."""

import torch
from torch import Tensor
from torch.nn import functional as F

from cpns.engine.batch import Batch


def precise(tensor: Tensor) -> Tensor:
    """At least fp32: CPU autocast leaves softmax and norms in half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def info_nce(batch: Batch, queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Each row must pick its image's other view among the keys of the global batch, its own key left out."""
    keys = batch.gather(F.normalize(precise(keys), dim=1))
    similarity = precise(F.normalize(precise(queries), dim=1) @ keys.T) / temperature  # [own rows, all rows]
    other_view = (batch.positions + len(keys) // 2) % len(keys)
    return batch.cross_entropy(similarity.scatter(1, batch.positions[:, None], -torch.inf), other_view)


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """KL(σ(teacher / τ) ‖ σ(logits / τ)) for each row, with no τ² factor and no gradient to the teacher."""
    student = (precise(logits) / temperature).log_softmax(1)
    teacher = (precise(teacher_logits.detach()) / temperature).log_softmax(1)
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
