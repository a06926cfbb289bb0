"""The one loop over steps."""

from collections.abc import Generator
from contextlib import closing

import torch

from cpns.engine.methods.base import Stage
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.training.bank import FeatureBank
from cpns.engine.training.monitor import StageMonitor
from cpns.engine.training.prefetch import Prefetcher, to_device
from cpns.engine.training.step import TrainStep
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.sampler import StageSampler

# BatchNorm's running statistics trail the weights by some ten steps. After a shorter stage, as in a dry run,
# they fit so badly that the extractor's features, once it is frozen, are large enough to overflow the loss.
_STEPS_FOR_RUNNING_STATISTICS = 20
_BATCHES_TO_SETTLE_ON = 4


def run_stage(
    stage: Stage,
    step: TrainStep,
    plan: StageSampler,
    first_step: int,
    *,
    loader: Loader,
    images: ImageSet,
    runtime: Runtime,
    monitor: StageMonitor,
    bank: FeatureBank | None,
) -> Generator[int, None, None]:
    """Yields the number of steps done after each one. The stage can be taken up again at any of them."""
    feed, ranks = Prefetcher(plan, loader, images, step.fixed, runtime), runtime.ranks
    with closing(feed.starting_at(first_step)) as inputs:
        for index, fed in enumerate(inputs, first_step):
            _seed_dropout(int(fed.batch.view_seeds[0, 0]) ^ ranks.rank, ranks.device)
            if index % plan.steps_per_epoch == 0:
                with torch.no_grad():
                    stage.before_epoch()
            banked = [bank.features[to_device(bank.draw(fed.own), ranks.device)]] if bank else []
            step.optimizers.set_learning_rates(plan.epochs_before(index))
            step(fed.pixels, fed.labels, *banked, *fed.features)
            monitor.after_step(step, fed.batch)
            if bank and (index + 1) % plan.steps_per_epoch == 0:
                bank.age()
            if index + 1 < plan.steps:
                yield index + 1
    if plan.steps < _STEPS_FOR_RUNNING_STATISTICS:
        latest = plan.starting_at(max(0, plan.steps - _BATCHES_TO_SETTLE_ON))
        step.recompute_bn_stats(list(loader.batches(images, map(feed.rank_request, latest))))
    step.broadcast_buffers()
    yield plan.steps


def _seed_dropout(seed: int, device: torch.device) -> None:
    """Whatever a model or a loss draws follows from the batch, so no checkpoint needs a generator's state."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
