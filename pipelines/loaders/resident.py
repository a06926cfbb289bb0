"""The loader for small images: the whole set lives on the device, and batches are augmented there."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.kernels.augment.api import augment
from cpns.pipelines.augment.draws import draw_params
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.decode import load_picture, read_file, require_size
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Batches, Loader
from cpns.pipelines.reading import thread_map
from cpns.pipelines.sampler import Request


class ResidentLoader(Loader):
    def __init__(self, policy: Policy, device: torch.device, max_batch: int, backend: str) -> None:
        super().__init__(policy, device, max_batch)
        self._backend = backend
        self._resident: WeakKeyDictionary[ImageSet, Tensor] = WeakKeyDictionary()

    def _batches(self, images: ImageSet, requests: Iterable[Request]) -> Batches:
        policy = self.policy
        if images not in self._resident:
            self._resident[images] = torch.tensor(_all_pixels(images, policy.size), device=self.device)
        pixels = self._resident[images]
        for request in requests:
            params = None if request.view_seeds is None else draw_params(policy, request.view_seeds.ravel())
            rows = np.tile(request.ids, request.views)
            yield augment(pixels, rows, params, policy.mean, policy.std, backend=self._backend)

    def close(self) -> None:
        super().close()
        self._resident.clear()


def _all_pixels(images: ImageSet, size: int) -> NDArray[np.uint8]:
    if images.pixels is not None and not images.fit:
        require_size(images, 0, images.pixels.shape[1:3], size)
        return np.ascontiguousarray(images.pixels)
    pixels = np.empty((len(images), size, size, 3), np.uint8)
    files = thread_map(read_file, images.paths, each=16) if images.paths else [None] * len(images)
    for row, encoded in enumerate(files):
        picture = np.asarray(load_picture(images, row, encoded))
        require_size(images, row, picture.shape[:2], size)
        pixels[row] = picture
    return pixels
