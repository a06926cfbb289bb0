"""`cpns train` with counterfactuals of a fixed size: `counterfactual.py DIRECTION EPSILON SETTINGS...`.

Both of the reference's perturbations get the length at which KL(σ(c) ‖ σ(c̄)) = EPSILON. DIRECTION is
`paper`, or `random` for the control, and an EPSILON of 0 is no perturbation. The distances are then constant,
so γ is 0. A run's folder does not record these two arguments: give each choice its own `run.dir`.
"""

import sys
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional as F

from cpns.engine import cli
from cpns.kernels.cpns import reference

_LAST_STEPS = 100  # of the run, when its network fits: the sizes that are printed are theirs


@torch.no_grad()
def bounded(features: Tensor, direction: Tensor, epsilon: float) -> Tensor:
    """The step [B, d] along each row's `direction` that has a KL of `epsilon`, and never more.

    That KL rises with the step's length, so bisection finds it. No step is longer than 4‖c‖.
    """
    unit, length = F.normalize(direction), torch.zeros_like(features[:, :1])
    stride = 4 * features.norm(dim=1, keepdim=True)
    for _ in range(12 if epsilon else 0):
        stride = stride / 2
        distance = reference.DISTANCES["kl"](features, features + (length + stride) * unit)
        length = length + stride * (distance[:, None] <= epsilon)
    return length * unit


def gradient_direction(logits: Tensor, is_label: Tensor, weight: Tensor) -> Tensor:
    """The cross-entropy's gradient over 1 − p, where p is the label's probability. It never underflows."""
    return (logits.masked_fill(is_label, -torch.inf).softmax(1) - is_label.to(logits.dtype)) @ weight


def fix_the_size(random: bool, epsilon: float) -> dict[str, list[Tensor]]:
    """Returns where each step's median length of the two perturbations is noted, as a share of ‖c‖."""
    sizes: dict[str, list[Tensor]] = defaultdict(list)

    def perturbation(name: str, features: Tensor, direction: Tensor) -> Tensor:
        step = bounded(features, direction, epsilon)
        if random:
            step = F.normalize(torch.randn_like(step)) * step.norm(dim=1, keepdim=True)
        sizes[name].append((step.norm(dim=1) / features.detach().norm(dim=1)).nanmedian())
        return step

    reference.intra_perturbation = lambda c, *head: perturbation("intra", c, gradient_direction(*head))
    reference.inter_perturbation = lambda c, projected, _: perturbation("inter", c, projected - c)
    return sizes


if __name__ == "__main__":
    direction, epsilon, *settings = sys.argv[1:]
    sizes = fix_the_size({"paper": False, "random": True}[direction], float(epsilon))
    status = cli.main(["train", "plugin=cpns", "plugin.gamma=0", "runtime.kernels=torch", *settings])
    for name, shares in sizes.items():
        print(f"The {name} perturbation is {torch.stack(shares[-_LAST_STEPS:]).median():.1%} of ‖c‖.")
    sys.exit(status)
