"""Does a replayed step do what the eager one does? Both are taken from the same state, and compared."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cpns.engine.runtime.ranks import Ranks

# Of the size of the eager step's change. Kernels that sum in any order differ by far less, and a collective
# or a stream that the graph has missed by far more.
_TOLERANCE = 0.05
_ROUNDING = 1e-6  # of the size of the tensors themselves


@torch.no_grad()
def replay_mismatch(
    eager: Callable[[], None], replay: Callable[[], None], state: Sequence[tuple[str, Tensor]], ranks: Ranks
) -> str | None:
    """Take one step, and name a kind of tensor that the two ways leave different on any rank.

    `state` has all that a step writes, each with its kind. After a mismatch it holds the eager result.
    """
    tensors = [tensor for _, tensor in state]
    before = [tensor.clone() for tensor in tensors]
    gpus = [ranks.device] if ranks.device.type == "cuda" else []
    with torch.enable_grad(), torch.random.fork_rng(gpus):  # so both draw the same dropout masks
        eager()
    expected = [tensor.clone() for tensor in tensors]
    _restore(tensors, before)
    with torch.enable_grad():
        replay()

    sizes = defaultdict(list)
    for (kind, found), old, new in zip(state, before, expected, strict=True):
        sizes[kind].append(torch.stack([part.double().norm() for part in (found - new, new - old, new)]))
    kinds, wrong = list(sizes), 0
    for number, kind in enumerate(kinds, 1):
        error, change, size = torch.stack(sizes[kind]).norm(dim=0)
        # An eager step that has diverged is for the meter to report.
        if change.isfinite() and not error <= _TOLERANCE * change + _ROUNDING * size:
            wrong = number
    (wrong,) = ranks.largest(wrong)
    if not wrong:
        return None
    _restore(tensors, expected)
    return kinds[wrong - 1]


def _restore(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
