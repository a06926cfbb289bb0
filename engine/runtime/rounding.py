"""Telling a fast path's fault from its rounding, by comparing it with the plain path's rounding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_TIMES_THE_PLAIN_ERROR = 2
# In fp32 the plain path may have no error at all, while cuDNN gives the fast one TF32, which has 10 bits.
TF32_ERROR = 5e-3


class Disagreement(RuntimeError):
    """A fast path's result is further from the exact one than rounding explains."""


def require_only_rounding(
    what: str,
    fast: Sequence[Tensor],
    plain: Sequence[Tensor],
    exact: Sequence[Tensor],
    floor: float = TF32_ERROR,
) -> None:
    """Raise Disagreement unless `fast` is about as close to `exact`, the fp32 result, as `plain` is.

    `floor` is a relative error that is always allowed. If `plain` itself overflows, nothing can be judged.
    """
    if [part.shape for part in fast] != [part.shape for part in exact]:
        raise Disagreement(f"its {what} have other shapes than the plain path's")
    error, plain_error = _relative_error(fast, exact), _relative_error(plain, exact)
    if plain_error.isfinite() and not error <= _TIMES_THE_PLAIN_ERROR * plain_error + floor:
        raise Disagreement(
            f"its {what} are off by {error.item():.1%}, and the plain path's by {plain_error.item():.1%}"
        )


@contextmanager
def reference_convolutions(exact: bool) -> Iterator[None]:
    """Keep cuDNN from timing algorithms for a pass that runs once, and from using TF32 if it is `exact`."""
    cudnn = torch.backends.cudnn
    earlier = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = False, cudnn.allow_tf32 and not exact
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = earlier


def describe_failure(error: BaseException) -> str:
    """Shorten an error to one line for the log. A compiler's message can fill pages."""
    text = " ".join(str(error).split())[:600]
    return text if isinstance(error, Disagreement) else f"{type(error).__name__}: {text}"


def _relative_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    errors = [(part.float() - reference).norm() for part, reference in zip(found, exact, strict=True)]
    return torch.stack(errors).norm() / torch.stack([reference.norm() for reference in exact]).norm()
