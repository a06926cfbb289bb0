"""A comparison at start-up of a loader with the Pillow reference, on this machine and this data."""

from contextlib import closing

import numpy as np
import torch

from cpns.pipelines.errors import UserError
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loader import Loader, Request
from cpns.pipelines.pillow_views import render
from cpns.pipelines.policy import Policy

_IMAGES = 8
# A view disagrees if its mean absolute error, in 8-bit levels, is above this. Decoders and resampling
# round differently, whereas a wrong crop, colour order or buffer costs tens of levels.
_MOST_LEVELS = 4.0
# Equalisation and solarisation can turn one level into dozens, so a few training views may disagree.
_SHARE_EXCUSED_AFTER_AUTOAUGMENT = 0.25


def check_loader(loader: Loader, policy: Policy, images: ImageSet) -> None:
    """Raise a UserError unless a few evaluation and training views come out as Pillow makes them."""
    ids = np.linspace(0, len(images) - 1, _IMAGES).astype(np.int64)
    seeds = np.arange(2 * _IMAGES, dtype=np.uint64).reshape(2, _IMAGES)
    # Requests of one image each, which no `max_batch` forbids.
    evaluation = [Request(ids[[column]], None) for column in range(_IMAGES)]
    training = [Request(ids[[column]], seeds[:, [column]]) for column in range(_IMAGES)]
    excused = 0 if policy.autoaugment == "none" else _SHARE_EXCUSED_AFTER_AUTOAUGMENT
    for kind, requests, allowed in (("evaluation", evaluation, 0), ("training", training, excused)):
        with closing(loader.batches(images, requests)) as batches:
            views = torch.cat(list(batches)).cpu().permute(0, 2, 3, 1)
        levels = (views * torch.tensor(policy.std) + torch.tensor(policy.mean)) * 255
        expected = torch.cat([render(images, request, policy) for request in requests])
        errors = (levels - expected).abs().mean(dim=(1, 2, 3))
        if not errors.isfinite().all() or (errors > _MOST_LEVELS).sum() > allowed * len(errors):
            raise UserError(
                f"On this machine the loader's {kind} views differ from Pillow's, by up to "
                f"{errors.max():.1f} of 255 levels on average. Set data.loader=torchvision."
            )
