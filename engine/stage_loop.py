"""The one loop over steps."""

from collections.abc import Iterator
from contextlib import closing
from itertools import tee

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.engine.bank import FeatureBank
from cpns.engine.methods.base import Stage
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
    stage: Stage,
    step: TrainStep,
    plan: StagePlan,
    first_step: int,
    *,
    loader: Loader,
    images: ImageSet,
    ranks: Ranks,
    monitor: StageMonitor,
    bank: FeatureBank | None,
) -> Iterator[int]:
    """Yields the number of steps done after each one. The stage can be taken up again at any of them."""

    def own_part(batch: PlannedBatch) -> Request:
        own = rank_slice(len(batch.ids), ranks.rank, ranks.count)
        return Request(batch.ids[own], batch.view_seeds[:, own])

    planned, requested = tee(plan.starting_at(first_step))  # the loader reads a few batches ahead
    with closing(loader.batches(images, map(own_part, requested))) as batches:
        for index, (batch, pixels) in enumerate(zip(planned, batches, strict=True), first_step):
            _seed_dropout(int(batch.view_seeds[0, 0]) ^ ranks.rank, ranks.device)
            if index % plan.steps_per_epoch == 0:
                with torch.no_grad():
                    stage.before_epoch()
            inputs = [pixels, to_device(images.labels[batch.ids], ranks.device)]
            if bank:
                inputs.append(bank.features[to_device(bank.draw(own_part(batch)), ranks.device)])
            step.optimizers.set_rates(index, plan.steps_per_epoch)
            step(*inputs)
            monitor.after_step(step, batch.epoch)
            if bank and (index + 1) % plan.steps_per_epoch == 0:
                bank.age()
            if index + 1 < plan.steps:
                yield index + 1
    if plan.steps < _STEPS_FOR_RUNNING_STATISTICS:
        latest = plan.starting_at(max(0, plan.steps - _BATCHES_TO_SETTLE_ON))
        step.settle_statistics(list(loader.batches(images, map(own_part, latest))))
    step.share_statistics()
    yield plan.steps


def _seed_dropout(seed: int, device: torch.device) -> None:
    """Whatever a model or a loss draws follows from the batch, so no checkpoint needs a generator's state."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
