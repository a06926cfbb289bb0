"""Check that a replayed step does what the eager one does, by taking both from the same state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from cpns.engine.runtime.ranks import Ranks

# Of the size of the eager step's change. A collective or a stream that the graph has missed costs far more.
_TOLERANCE = 0.05
# Muon multiplies a gradient's weakest directions, and the rounding in them, by up to 40. So its filters only
# have to move the same way. Their momentum is linear in the gradient, and is held to the usual tolerance.
MUON_FILTERS = "filters"
_MUON_TOLERANCE = 0.5
_ROUNDING = 1e-6  # of the size of the tensors themselves
# Kernels that sum in any order make two eager steps differ too, in bf16 by up to a sixth of the change.
_NOISE_FACTOR = 2
_MAX_REPEATS = 3  # two eager steps can agree by chance


@torch.no_grad()
def replay_mismatch(
    eager: Callable[[], None], replay: Callable[[], None], state: Sequence[tuple[str, Tensor]], ranks: Ranks
) -> str | None:
    """Take one step, and name a kind of tensor that the replay gets wrong on any rank.

    A difference is wrong if repeating the eager step does not show one of about its size. `state` has all
    that a step writes, each with its kind. It ends with the eager result, or unchanged if `replay` raises.
    """
    kinds, tensors = [kind for kind, _ in state], [tensor for _, tensor in state]
    before = [tensor.clone() for tensor in tensors]
    gpus = [ranks.device] if ranks.device.type == "cuda" else []

    def take(step: Callable[[], None]) -> None:
        _restore(tensors, before)
        with torch.enable_grad(), torch.random.fork_rng(gpus):  # so all draw the same dropout masks
            step()

    take(eager)
    expected = [tensor.clone() for tensor in tensors]
    changes = _norms(kinds, map(torch.sub, expected, before))
    tolerances = torch.tensor(
        [_MUON_TOLERANCE if k == MUON_FILTERS else _TOLERANCE for k in dict.fromkeys(kinds)]
    )
    allowed = tolerances * changes + _ROUNDING * _norms(kinds, expected)
    take(replay)
    errors = _norms(kinds, map(torch.sub, tensors, expected))

    def last_wrong(noise: Tensor | float) -> int:
        """Return a wrong kind's number from 1, or 0. The meter reports an eager step that has diverged."""
        is_wrong = changes.isfinite() & ~(errors <= allowed + _NOISE_FACTOR * noise)
        return ranks.all_max(int((is_wrong * torch.arange(1, len(errors) + 1)).max()))[0]

    wrong, noise = last_wrong(0), torch.zeros_like(errors)
    for _ in range(_MAX_REPEATS):
        if not wrong:
            break
        take(eager)
        noise = noise.fmax(_norms(kinds, map(torch.sub, tensors, expected)))
        wrong = last_wrong(noise)
    _restore(tensors, expected)
    return list(dict.fromkeys(kinds))[wrong - 1] if wrong else None


def _norms(kinds: list[str], tensors: Iterable[Tensor]) -> Tensor:
    """Return one norm over all the tensors of each kind, on the CPU, in order of first appearance."""
    by_kind = defaultdict(list)
    for kind, tensor in zip(kinds, tensors, strict=True):
        by_kind[kind].append(tensor.double().norm())
    return torch.stack([torch.stack(norms).norm() for norms in by_kind.values()]).cpu()


def _restore(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
