"""The contract between the engine and a loader."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from weakref import WeakSet

import torch
from torch import Tensor

from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.sampler import Request

Batches = Generator[Tensor, None, None]


class Loader(ABC):
    """Turns requests for images and views into batches on the device."""

    def __init__(self, policy: Policy, device: torch.device, max_batch: int) -> None:
        self.policy = policy
        self.device = device
        self.max_batch = max_batch
        self._open_iterators: WeakSet[Batches] = WeakSet()

    def batches(self, images: ImageSet, requests: Iterable[Request]) -> Batches:
        """Yield a float32 [views * b, 3, size, size] channels-last tensor on the device for each request.

        Row i + b is the second view of row i. The caller owns the tensors, may close the iterator early
        and may hold several iterators at once. `requests` is read lazily, a few batches ahead.
        """
        iterator = self._batches(images, requests)
        self._open_iterators.add(iterator)
        return iterator

    @abstractmethod
    def _batches(self, images: ImageSet, requests: Iterable[Request]) -> Batches: ...

    def check(self, images: ImageSet) -> None:  # noqa: B027  (only for a loader that does not decode with Pillow)
        """Raise a UserError if this machine would not make the reference's views of `images`."""

    def close(self) -> None:
        """End the iterators that are still open, and give back workers and memory."""
        for iterator in list(self._open_iterators):
            iterator.close()
