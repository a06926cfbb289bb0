"""The loop over a stage's steps, which every method shares."""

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
_BATCHES_FOR_BN_STATS = 4


def run_stage(
    stage: Stage,
    step: TrainStep,
    sampler: StageSampler,
    first_step: int,
    *,
    loader: Loader,
    images: ImageSet,
    runtime: Runtime,
    monitor: StageMonitor,
    bank: FeatureBank | None,
) -> Generator[int, None, None]:
    """Train a stage, and yield the number of steps done after each one. It can resume from any of them."""
    prefetcher, ranks = Prefetcher(sampler, loader, images, step.fixed, runtime), runtime.ranks
    with closing(prefetcher.starting_at(first_step)) as inputs:
        for index, fed in enumerate(inputs, first_step):
            seed_dropout(int(fed.batch.view_seeds[0, 0]) ^ ranks.rank, ranks.device)
            if index % sampler.steps_per_epoch == 0:
                with torch.no_grad():
                    stage.before_epoch()
            banked = [bank.features[to_device(bank.draw(fed.request), ranks.device)]] if bank else []
            step.optimizers.set_learning_rates(sampler.epochs_before(index))
            step(fed.pixels, fed.labels, *banked, *fed.features)
            monitor.after_step(step, fed.batch)
            if bank and (index + 1) % sampler.steps_per_epoch == 0:
                bank.age()
            if index + 1 < sampler.steps:
                yield index + 1
    if sampler.steps < _STEPS_FOR_RUNNING_STATISTICS:
        latest = sampler.starting_at(max(0, sampler.steps - _BATCHES_FOR_BN_STATS))
        step.recompute_bn_stats(list(loader.batches(images, map(prefetcher.rank_request, latest))))
    step.broadcast_buffers()
    yield sampler.steps


def seed_dropout(seed: int, device: torch.device) -> None:
    """Seed PyTorch's generators from the batch, so that no checkpoint needs a generator's state."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
