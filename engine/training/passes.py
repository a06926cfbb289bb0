"""The passes over a task's training images that a method makes before or after a stage."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cpns.configs.schema import Config
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.memory.exemplars import Ids, Memory
from cpns.engine.methods.base import Method, PerBatch, Stage, StageData, TaskData
from cpns.engine.methods.probe import pass_mode
from cpns.engine.models.backbones import Extractor
from cpns.engine.training.stage_loop import seed_dropout
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.sampler import GlobalBatch, Request, StageSampler
from cpns.pipelines.scenario import Task

_PASS = 2**16  # in place of a stage's index, so that a pass has other batches and views than any stage
_TIMED_BATCHES = 3


def pass_sampler(config: Config, task: Task, ids: Ids) -> StageSampler:
    """Return the batches of a pass: one epoch as a single rank would train it, whatever the real number."""
    position = {"seed": config.seed, "task": task.index, "stage": _PASS}
    return StageSampler(ids, **position, epochs=1, views=1, batch_size=config.train.batch_size, ranks=1)


class Passes:
    """Makes the `TaskData` of a run's stages."""

    def __init__(
        self, config: Config, method: Method, images: ImageSet, loader: Loader, read: FeatureReader
    ) -> None:
        self._config, self._method, self._images = config, method, images
        self._loader, self._read, self._ranks = loader, read, read.runtime.ranks

    def class_counts(self, task: Task, ids: Ids) -> Tensor:
        counts = np.bincount(self._images.labels[ids], minlength=task.num_seen)
        return torch.from_numpy(counts).to(self._ranks.device)

    def task_data(self, task: Task, memory: Memory) -> TaskData:
        new = memory.new_ids(task)

        def batch_means(
            function: PerBatch, data: StageData = "new", *, augmented: bool = False, gradients: bool = False
        ) -> list[Tensor]:
            with pass_mode(self._method, data, gradients):
                if not len(ids := memory.stage_ids(task, data)):
                    return []
                return self._batch_means(function, list(pass_sampler(self._config, task, ids)), augmented)

        return TaskData(
            counts=self.class_counts(task, memory.stage_ids(task, "all")),
            new_labels=torch.from_numpy(self._images.labels[new]).to(self._ranks.device),
            new_features=lambda *extractors: self._features(extractors, new),
            batch_means=batch_means,
        )

    def _features(self, extractors: Sequence[Extractor], ids: Ids) -> Tensor:
        return self._read(extractors, self._images, ids).float()

    def _batch_means(self, function: PerBatch, batches: list[GlobalBatch], augmented: bool) -> list[Tensor]:
        """Share out whole batches, and add in float64, so that the ranks' number changes no float32 digit."""
        ranks, sums = self._ranks, list[Tensor]()
        mine = batches[ranks.rank :: ranks.world_size]
        run = mine or batches[:1]  # a rank without a batch still has to learn the shapes
        gpus = [ranks.device] if ranks.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), closing(self._load(run, augmented)) as loaded:
            for batch, pixels in zip(run, loaded, strict=True):
                seed_dropout(int(batch.view_seeds[0, 0]), ranks.device)
                labels = torch.from_numpy(self._images.labels[batch.ids]).to(ranks.device)
                values = [value.detach() for value in function(pixels, labels)]
                sums = sums or [each.new_zeros(each.shape, dtype=torch.float64) for each in values]
                for total, value in zip(sums, values, strict=True):
                    total.add_(value, alpha=int(bool(mine)))
        return [ranks.sum_(total) / len(batches) for total in sums]

    def _load(self, batches: Sequence[GlobalBatch], augmented: bool) -> Generator[Tensor, None, None]:
        """Yield each batch's pixels. A loader is sized for a rank's share, so it gets a batch in pieces."""
        most, requests = self._loader.max_batch, []
        for batch in batches:
            for part in (slice(start, start + most) for start in range(0, len(batch.ids), most)):
                requests.append(Request(batch.ids[part], batch.view_seeds[:, part] if augmented else None))
        with closing(self._loader.batches(self._images, requests)) as pieces:
            for batch in batches:
                pixels = torch.cat(list(islice(pieces, -(-len(batch.ids) // most))))
                yield pixels.contiguous(memory_format=self._read.runtime.memory_format)


class TimedPasses(Passes):
    """Estimates how long passes take from their first few batches, for `--plan`."""

    def seconds(self, stages: Sequence[Stage], task: Task, memory: Memory) -> float:
        """Run the stages' hooks, and return the time that their passes would take in full."""
        self._seconds = 0.0
        for stage in (stage for stage in stages if len(memory.stage_ids(task, stage.data))):
            with torch.no_grad():
                stage.prepare(self.task_data(task, memory))
                if stage.conclude:
                    stage.conclude(self.task_data(task, memory))
        return self._seconds

    def _features(self, extractors: Sequence[Extractor], ids: Ids) -> Tensor:
        few = ids[: _TIMED_BATCHES * self._config.eval.batch_size * self._ranks.world_size]
        with self._timed(len(ids) / len(few)):
            features = super()._features(extractors, few)
        return features[torch.arange(len(ids)) % len(few)]

    def _batch_means(self, function: PerBatch, batches: list[GlobalBatch], augmented: bool) -> list[Tensor]:
        few = batches[: _TIMED_BATCHES * self._ranks.world_size]
        with self._timed(len(batches) / len(few)):
            return super()._batch_means(function, few, augmented)

    @contextmanager
    def _timed(self, factor: float) -> Iterator[None]:
        clock = self._read.runtime.clock
        clock.read()  # which waits for a GPU
        started = time.perf_counter()
        yield
        clock.read()
        self._seconds += factor * (time.perf_counter() - started)
