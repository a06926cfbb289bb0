"""A comparison at start-up of a loader with the Pillow reference, on this machine and this data."""

from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.errors import UserError
from cpns.kernels.augment.params import Op
from cpns.pipelines.augment.draws import draw_params
from cpns.pipelines.augment.pillow_views import render
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.sampler import Request

_IMAGES = 8
# The limit on a view's mean absolute error, in 8-bit levels. Decoders and resampling round differently,
# whereas a wrong crop, colour order or buffer costs tens of levels.
_MAX_LEVELS = 4.0
# These can turn a difference of one level into dozens.
_AMPLIFIERS = (Op.EQUALIZE, Op.AUTOCONTRAST, Op.SOLARIZE, Op.POSTERIZE)


def _steady_seeds(policy: Policy, count: int) -> NDArray[np.uint64]:
    """Return seeds of views whose operations do not amplify a rounding difference."""
    seeds = np.arange(32 * count, dtype=np.uint64)
    amplified = np.isin(draw_params(policy, seeds).ops, _AMPLIFIERS).any(axis=1)
    return seeds[~amplified][:count]


def check_loader(loader: Loader, policy: Policy, images: ImageSet) -> None:
    """Raise a UserError unless a few evaluation and training views come out as Pillow makes them."""
    count = min(_IMAGES, loader.max_batch)
    ids = np.linspace(0, len(images) - 1, count).astype(np.int64)
    requests = {
        "evaluation": Request(ids, None),
        "training": Request(ids, _steady_seeds(policy, 2 * count).reshape(2, count)),
    }
    with closing(loader.batches(images, requests.values())) as batches:
        for (kind, request), batch in zip(requests.items(), batches, strict=True):
            views = batch.cpu().permute(0, 2, 3, 1)
            levels = (views * torch.tensor(policy.std) + torch.tensor(policy.mean)) * 255
            worst = (levels - render(images, request, policy)).abs().mean(dim=(1, 2, 3)).max()
            if not worst <= _MAX_LEVELS:  # NaN fails too
                raise UserError(
                    f"On this machine one of the loader's {kind} views differs from Pillow's by "
                    f"{worst:.1f} of 255 levels on average.\nSet data.loader=torchvision."
                )
