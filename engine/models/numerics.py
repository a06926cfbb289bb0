"""Arithmetic that half precision would spoil."""

import torch
from torch import Tensor
from torch.nn import functional as F


def upcast(tensor: Tensor) -> Tensor:
    """Cast to at least fp32, since CPU autocast leaves softmax and norms in half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(tensor: Tensor) -> torch.autocast:
    """Turn autocast off, as products of unit vectors need: bf16 cannot tell a cosine of 0.998 from 1."""
    return torch.autocast(tensor.device.type, enabled=False)


def l2_normalize(features: Tensor) -> Tensor:
    return F.normalize(upcast(features), dim=-1)
