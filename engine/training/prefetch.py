"""Loading each step's views and labels, and prefetching them together with their frozen features.

Nothing frozen depends on a step, and the few images of one rank cannot fill a GPU. So a *chunk* of several
steps is decoded, augmented and run through the fixed extractors at once, on a separate stream, while the
chunk before it trains. A view follows from its seed, so a step gets the same views in any chunk.
"""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice, tee

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from cpns.engine.models.frozen import FrozenStack
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.runtime.streams import fork, on_stream
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.sampler import GlobalBatch, Request, StageSampler, rank_slice


def to_device(array: NDArray[np.int64], device: torch.device) -> Tensor:
    """Copy an array to the device through pinned memory, since an ordinary copy may wait for the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class StepInput:
    batch: GlobalBatch
    request: Request  # this rank's part of it
    pixels: Tensor  # [views · this rank's images, 3, size, size]
    labels: Tensor  # of the global batch
    features: list[Tensor]  # the fixed extractors' joined features of `pixels`, or nothing


class Prefetcher:
    """Yields a stage's step inputs. With `runtime.steps_ahead=0` it loads each only when it is needed."""

    def __init__(
        self, sampler: StageSampler, loader: Loader, images: ImageSet, fixed: FrozenStack, runtime: Runtime
    ) -> None:
        self._sampler, self._loader, self._images = sampler, loader, images
        self._fixed, self._runtime = fixed, runtime
        self._ahead = runtime.steps_ahead(sampler.views)
        self._rows_seen: set[int] = set()

    def rank_request(self, batch: GlobalBatch) -> Request:
        part = rank_slice(len(batch.ids), self._runtime.ranks.rank, self._runtime.ranks.world_size)
        return Request(batch.ids[part], batch.view_seeds[:, part])

    def starting_at(self, first_step: int) -> Generator[StepInput, None, None]:
        """Yield the inputs from `first_step` on. Chunks count from step 0, so a resumed run has the same."""
        length = max(self._ahead, 1)
        upcoming = self._sampler.starting_at(first_step - first_step % length)
        chunks, requested = tee(iter(lambda: list(islice(upcoming, length)), []))
        with closing(self._loader.batches(self._images, map(self._request, requested))) as batches:
            load = self._prefetched if self._ahead else self._on_demand
            yield from islice(load(chunks, batches), first_step % length, None)

    def _request(self, chunk: list[GlobalBatch]) -> Request:
        parts = [self.rank_request(batch) for batch in chunk]
        seeds = np.concatenate([part.view_seeds for part in parts], axis=1)
        return Request(np.concatenate([part.ids for part in parts]), seeds)

    def _labels(self, chunk: list[GlobalBatch]) -> Tensor:
        ids = np.concatenate([batch.ids for batch in chunk])
        return to_device(self._images.labels[ids], self._runtime.device)

    def _on_demand(
        self, chunks: Iterator[list[GlobalBatch]], batches: Iterator[Tensor]
    ) -> Iterator[StepInput]:
        for (batch,) in chunks:
            with self._runtime.clock.waiting_for_data():
                pixels = next(batches)
            yield StepInput(batch, self.rank_request(batch), pixels, self._labels([batch]), [])

    def _prefetched(
        self, chunks: Iterator[list[GlobalBatch]], batches: Iterator[Tensor]
    ) -> Iterator[StepInput]:
        stream, ready = self._runtime.ahead_stream, None
        trained: deque[torch.cuda.Event] = deque()
        for chunk in chunks:
            if len(trained) > 1:
                # Or the CPU would queue dozens of chunks, each holding its memory and delaying a stop.
                trained.popleft().synchronize()
            with self._runtime.clock.waiting_for_data(), on_stream(stream):
                pixels = next(batches)
            # Not after the steps that are queued: only the fixed extractors come from their stream.
            join = fork(stream, partial(self._prepare, chunk, pixels), wait=ready is None)
            if ready:
                yield from self._steps_of(ready[0], *ready[1]())
                if stream:
                    trained.append(torch.cuda.current_stream().record_event())
            ready = chunk, join
        if ready:
            yield from self._steps_of(ready[0], *ready[1]())

    def _prepare(self, chunk: list[GlobalBatch], pixels: Tensor) -> list[Tensor]:
        return [pixels, self._labels(chunk), *([self._features(pixels)] if self._fixed.width else [])]

    def _features(self, pixels: Tensor) -> Tensor:
        """Run the fixed extractors on a chunk, padded to one shape because each new shape is compiled.

        Padding is harmless in eval mode.
        """
        sampler, runtime = self._sampler, self._runtime
        rows_a_step = sampler.views * -(-min(sampler.batch_size, sampler.images) // runtime.ranks.world_size)
        steps = max(min(self._ahead, sampler.steps), -(-len(pixels) // rows_a_step))
        rows, usual = steps * rows_a_step, steps == self._ahead and sampler.images >= sampler.batch_size
        padded = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, rows - len(pixels))) if len(pixels) < rows else pixels
        with runtime.first_call(usual) if rows not in self._rows_seen else nullcontext():
            self._rows_seen.add(rows)
            return torch.cat(self._fixed(padded, runtime.forward(usual)), dim=1)[: len(pixels)]

    def _steps_of(
        self, chunk: list[GlobalBatch], pixels: Tensor, labels: Tensor, *features: Tensor
    ) -> Iterator[StepInput]:
        parts = [self.rank_request(batch) for batch in chunk]
        sizes = [len(part.ids) for part in parts]
        # The chunk's rows are view after view, and so are a step's.
        by_step = [
            rows.unflatten(0, (self._sampler.views, -1)).split(sizes, dim=1)
            for rows in (pixels.permute(0, 2, 3, 1), *features)
        ]
        every_label = labels.split([len(batch.ids) for batch in chunk])
        for batch, part, step_labels, *views in zip(chunk, parts, every_label, *by_step, strict=True):
            step_pixels, *step_features = (rows.flatten(0, 1) for rows in views)
            yield StepInput(batch, part, step_pixels.permute(0, 3, 1, 2), step_labels, step_features)
