"""The feature bank: frozen features of a few stored views stand in for those of the view being trained on."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from cpns.configs.schema import BankSettings
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.models.backbones import Extractor
from cpns.pipelines.index import ImageSet
from cpns.pipelines.sampler import Request, Stream, draw_view_seeds, generator


class FeatureBank:
    """A task's stored features, whole on every rank. They follow from the seed, the task and the age."""

    def __init__(
        self,
        settings: BankSettings,
        read: FeatureReader,
        extractors: Sequence[Extractor],
        images: ImageSet,
        ids: NDArray[np.int64],
        *,
        seed: int,
        task: int,
        age: int = 0,
    ) -> None:
        """Fill the bank as it is after `age` epochs."""
        self._settings, self._read, self._extractors = settings, read, extractors
        self._images, self._ids, self._seed, self._task = images, np.sort(ids), seed, task
        self._epochs, self._generations = age, age // settings.renew_every
        shape = (settings.views * len(ids), sum(extractor.width for extractor in extractors))
        # Row (slot * images + i) is a view of image `_ids[i]`.
        self.features = torch.empty(shape, dtype=read.runtime.dtype, device=read.runtime.device)
        for _ in range(settings.views):
            self._replace_oldest_view()

    def draw(self, request: Request) -> NDArray[np.int64]:
        """Return the row of `features` for each row of the batch. A view's seed also picks its slot."""
        assert request.view_seeds is not None
        slots = (request.view_seeds % np.uint64(self._settings.views)).astype(np.int64)
        return (slots * len(self._ids) + np.searchsorted(self._ids, request.ids)).ravel()

    def age(self) -> None:
        """Count an epoch, and replace the oldest view if that is due."""
        self._epochs += 1
        if self._epochs % self._settings.renew_every == 0:
            self._replace_oldest_view()

    def _replace_oldest_view(self) -> None:
        random = generator(self._seed, Stream.BANK, self._task, self._generations)
        (seeds,) = draw_view_seeds(random, 1, len(self._ids))
        slot = self.features.chunk(self._settings.views)[self._generations % self._settings.views]
        with self._read.runtime.clock.part("bank"):
            slot.copy_(self._read(self._extractors, self._images, self._ids, seeds))
        self._generations += 1
