"""Features of fixed extractors outside the training step: for herding, evaluation and the bank."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cpns.configs.errors import UserError, is_out_of_memory
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.cpu_inference import cpu_batch_size, is_tunable, tuned_for_cpu
from cpns.engine.models.prompts import Prompted, with_queries
from cpns.engine.models.vit import frozen_weights
from cpns.engine.runtime.runtime import Runtime
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader
from cpns.pipelines.sampler import Request


class FeatureReader:
    def __init__(self, loader: Loader, runtime: Runtime, batch_size: int) -> None:
        self._loader, self.runtime, self._batch_size = loader, runtime, batch_size

    def __call__(
        self,
        extractors: Sequence[Extractor],
        images: ImageSet,
        ids: NDArray[np.int64],
        view_seeds: NDArray[np.uint64] | None = None,
        queries: Tensor | None = None,
    ) -> Tensor:
        """Return the features [len(ids), Σ width] on every rank, of augmented views with `view_seeds` [n].

        Ranks share out whole batches, and the last is padded, which is harmless in eval mode. An image's
        features are then computed once and at one shape, whatever the number of ranks and its neighbours.
        `queries` [n, width] spare a `Prompted` extractor its first pass.
        """
        runtime, width = self.runtime, sum(extractor.width for extractor in extractors)
        features = torch.zeros(len(ids), width, dtype=runtime.dtype, device=runtime.device)
        for start, batch in self._local_batches(extractors, images, ids, view_seeds, queries):
            features[start : start + len(batch)] = batch
        return runtime.ranks.sum_(features)

    def in_rounds(
        self, extractors: Sequence[Extractor], images: ImageSet, ids: NDArray[np.int64]
    ) -> Generator[Tensor, None, None]:
        """Yield the same rows, a batch from each rank at a time, so that a caller can stop in between."""
        runtime, width = self.runtime, sum(extractor.width for extractor in extractors)
        size = self._batch_size * runtime.ranks.world_size
        with closing(self._local_batches(extractors, images, ids, None)) as batches:
            for first in range(0, len(ids), size):
                rows = min(size, len(ids) - first)
                features = torch.zeros(rows, width, dtype=runtime.dtype, device=runtime.device)
                for start, batch in islice(batches, 1):
                    features[start - first : start - first + len(batch)] = batch
                yield runtime.ranks.sum_(features)

    def _local_batches(
        self,
        extractors: Sequence[Extractor],
        images: ImageSet,
        ids: NDArray[np.int64],
        view_seeds: NDArray[np.uint64] | None,
        queries: Tensor | None = None,
    ) -> Generator[tuple[int, Tensor], None, None]:
        runtime, size = self.runtime, self._batch_size
        starts = range(runtime.ranks.rank * size, len(ids), runtime.ranks.world_size * size)
        piece = size  # the images that the extractors take at once
        if runtime.tune_timm and any(map(is_tunable, extractors)):
            extractors = [tuned_for_cpu(each, runtime.int16) for each in extractors]
            most = cpu_batch_size(self._loader.policy.size)
            piece = max(rows for rows in range(1, min(most, size) + 1) if size % rows == 0)
        padded = -(-len(ids) // piece) * piece
        parts = [np.arange(start, min(start + size, padded)).clip(max=len(ids) - 1) for start in starts]
        requests = (Request(ids[p], None if view_seeds is None else view_seeds[None, p]) for p in parts)
        with _explaining_out_of_memory(size), closing(self._loader.batches(images, requests)) as batches:
            stack = runtime.freeze(extractors)
            for start, part, pixels in zip(starts, parts, batches, strict=True):
                features = []
                for rows, each in zip(torch.from_numpy(part).split(piece), pixels.split(piece), strict=True):
                    forward = None if queries is None else with_queries(queries[rows])
                    features.append(torch.cat(stack(each, forward), dim=1))
                yield start, torch.cat(features)[: len(ids) - start]


@contextmanager
def _explaining_out_of_memory(batch_size: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"Out of memory while computing features. Lower eval.batch_size, which is {batch_size}, "
            f"or data.image_size.\n{reason}"
        ) from error


class FeatureCache:
    """Remembers the features of one set of images, so that a frozen extractor reads each of them once.

    An extractor is known by its weights, so no method has to say which of its extractors are final.
    """

    def __init__(self, read: FeatureReader, images: ImageSet) -> None:
        self._read, self._images = read, images
        self._known: dict[int, tuple[NDArray[np.int64], Tensor]] = {}  # ids, and their features

    def __call__(self, extractors: Sequence[Extractor], ids: NDArray[np.int64]) -> Tensor:
        """Return the joined features of distinct `ids`, and forget those of all other images."""
        runtime = self._read.runtime
        keys = [_fingerprint(extractor) for extractor in extractors]
        widths = [extractor.width for extractor in extractors]
        features = torch.empty(len(ids), sum(widths), dtype=runtime.dtype, device=runtime.device)
        blocks = features.split(widths, dim=1)
        missing = np.ones((len(ids), len(extractors)), dtype=bool)
        for column, key in enumerate(keys):
            if key in self._known:
                known_ids, known = self._known[key]
                _, here, there = np.intersect1d(ids, known_ids, assume_unique=True, return_indices=True)
                blocks[column][torch.from_numpy(here)] = known[torch.from_numpy(there)]
                missing[here, column] = False
        queries = self._queries(extractors, ids)
        # Images that lack the same extractors are loaded together, once.
        for pattern in np.unique(missing[missing.any(axis=1)], axis=0):
            rows = np.flatnonzero((missing == pattern).all(axis=1))
            columns = np.flatnonzero(pattern).tolist()
            unread = [extractors[column] for column in columns]
            known_queries = None if queries is None else queries[torch.from_numpy(rows)]
            fresh = self._read(unread, self._images, ids[rows], queries=known_queries)
            for column, block in zip(columns, fresh.split([widths[c] for c in columns], dim=1), strict=True):
                blocks[column][torch.from_numpy(rows)] = block
        self._known = {key: (ids, block) for key, block in zip(keys, blocks, strict=True)}
        return features

    def _queries(self, extractors: Sequence[Extractor], ids: NDArray[np.int64]) -> Tensor | None:
        """Return the queries of a model with prompts. They stay the same while the prompts learn."""
        prompted = [extractor for extractor in extractors if isinstance(extractor, Prompted)]
        return self._query_cache([prompted[0].query()], ids) if len(prompted) == 1 else None

    @cached_property
    def _query_cache(self) -> "FeatureCache":
        return FeatureCache(self._read, self._images)


def _fingerprint(module: nn.Module) -> int:
    """Hash the weights on their device, as their bits times 1, 3, 5, …, summed modulo 2⁶⁴.

    An odd factor has an inverse, so a change to any one weight shows, and a change to many all but surely.
    A frozen ViT's weights never change, so it is enough to know which tensors they are.
    """
    frozen, state = frozen_weights(module), module.state_dict(keep_vars=True).values()
    parts = [tensor.detach().float().flatten() for tensor in state if tensor not in frozen]
    bits = torch.cat(parts or [torch.zeros(1)]).view(torch.int32)
    total = int((bits * torch.arange(1, 2 * len(bits), 2, device=bits.device)).sum())
    return total + sum(map(id, frozen))
