"""The one loop over steps."""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from itertools import tee

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.engine.bank import FeatureBank
from cpns.engine.monitor import StageMonitor
from cpns.engine.ranks import Ranks
from cpns.engine.step import TrainStep
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loader import Loader, Request
from cpns.pipelines.plan import PlannedBatch, StagePlan, rank_slice

# BatchNorm's running statistics trail the weights by some ten steps. After a shorter stage, as in a dry run,
# they fit so badly that the extractor's features, once it is frozen, are large enough to overflow the loss.
_STEPS_FOR_RUNNING_STATISTICS = 20
_BATCHES_TO_SETTLE_ON = 4


def to_device(array: NDArray[np.int64], device: torch.device) -> Tensor:
    """From pinned memory, since a copy from ordinary memory may wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def run_stage(
    step: TrainStep,
    plan: StagePlan,
    *,
    loader: Loader,
    images: ImageSet,
    ranks: Ranks,
    monitor: StageMonitor,
    bank: FeatureBank | None,
    after_epoch: Callable[[int], None],
) -> None:
    def own_part(batch: PlannedBatch) -> Request:
        own = rank_slice(len(batch.ids), ranks.rank, ranks.count)
        return Request(batch.ids[own], batch.view_seeds[:, own])

    planned, requested = tee(plan)  # the loader reads a few batches ahead
    latest: deque[Tensor] = deque(
        maxlen=_BATCHES_TO_SETTLE_ON if plan.steps < _STEPS_FOR_RUNNING_STATISTICS else 0
    )
    with closing(loader.batches(images, map(own_part, requested))) as batches, closing(step):
        for index, (batch, pixels) in enumerate(zip(planned, batches, strict=True)):
            inputs = [pixels, to_device(images.labels[batch.ids], ranks.device)]
            if bank:
                inputs.append(bank.features[to_device(bank.draw(own_part(batch)), ranks.device)])
            step.optimizers.set_rates(index, plan.steps_per_epoch)
            step(*inputs)
            latest.append(pixels)
            monitor.after_step(step, batch.epoch)
            if (index + 1) % plan.steps_per_epoch == 0:
                after_epoch(batch.epoch + 1)
                if bank:
                    bank.age()
        if latest:
            step.settle_statistics(latest)
        step.share_statistics()
