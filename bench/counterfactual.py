"""`cpns train` with `plugin.epsilon`, and its controls: `counterfactual.py paper|random|none SETTINGS...`.

`random` turns both perturbations to a random direction and keeps their lengths, and `none` removes them.
It prints how long they are. A run does not record the first argument, so give each its own `run.dir`.
"""

import sys

import torch
from torch import Tensor
from torch.nn import functional as F

from cpns.engine import cli
from cpns.kernels.cpns import reference

CHANGES = {
    "paper": lambda step: step,
    "random": lambda step: F.normalize(torch.randn_like(step)) * step.norm(dim=1, keepdim=True),
    "none": torch.zeros_like,
}
_LAST_STEPS = 100  # of the run, when its network fits


def change_perturbations(name: str) -> list[Tensor]:
    """Returns where their median lengths are noted, as shares of ‖c‖: in each step intra, then inter."""
    bounded_step, sizes = reference.bounded_step, []

    def changed(features: Tensor, direction: Tensor, epsilon: float) -> Tensor:
        step = CHANGES[name](bounded_step(features, direction, epsilon))
        sizes.append((step.norm(dim=1) / features.detach().norm(dim=1)).nanmedian())
        return step

    reference.bounded_step = changed
    return sizes


if __name__ == "__main__":
    sizes = change_perturbations(sys.argv[1])
    status = cli.main(["train", "runtime.kernels=torch", *sys.argv[2:]])
    if len(sizes) >= 2 * _LAST_STEPS:
        intra, inter = torch.stack(sizes[-2 * _LAST_STEPS :]).view(-1, 2).median(0).values
        print(f"The intra perturbation is {intra:.1%} of ‖c‖, and the inter one {inter:.1%}.")
    sys.exit(status)
