"""`cpns train` with the BatchNorm of several GPUs, in one process: `batchnorm_slices.py RANKS SETTINGS...`.

Each slice of a batch is normalised by its own statistics, and the first slice's running ones are kept.
Nothing else in a step depends on the ranks. It serves methods of one view, whose slices are unbroken.
"""

import sys
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.engine import cli


def normalise_by_slice(ranks: int) -> None:
    whole = nn.BatchNorm2d.forward

    def forward(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
        if not norm.training:
            return whole(norm, x)
        edges = [len(x) * rank // ranks for rank in range(ranks + 1)]
        first, *others = x.split([stop - start for start, stop in pairwise(edges)])
        rest = [F.batch_norm(rows, None, None, norm.weight, norm.bias, True, eps=norm.eps) for rows in others]
        return torch.cat([whole(norm, first), *rest])

    nn.BatchNorm2d.forward = forward


if __name__ == "__main__":
    normalise_by_slice(int(sys.argv[1]))
    sys.exit(cli.main(["train", *sys.argv[2:]]))
