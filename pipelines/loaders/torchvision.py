"""The portable loader: Pillow, as torchvision's transforms use it, in a pool of threads.

Pillow releases the GIL while it decodes and resizes. Worker processes would pass their batches through
shared memory, of which a container has only 64 MB.
"""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cpns.pipelines.augment.pillow_views import render
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Batches, Loader
from cpns.pipelines.sampler import Request

# Few, so that all threads share a batch and a stop waits for little.
_IMAGES_A_JOB = 8


class TorchvisionLoader(Loader):
    def __init__(self, policy: Policy, device: torch.device, max_batch: int, workers: int) -> None:
        super().__init__(policy, device, max_batch)
        self._workers = workers
        self._pool = ThreadPoolExecutor(max(workers, 1), "cpns-pillow")  # it starts threads as it needs them
        self._mean = torch.tensor(policy.mean, dtype=torch.float32, device=device)
        self._std = torch.tensor(policy.std, dtype=torch.float32, device=device)

    def _batches(self, images: ImageSet, requests: Iterable[Request]) -> Batches:
        rendered = (
            self._render_ahead(images, requests)
            if self._workers
            else (render(images, request, self.policy) for request in requests)
        )
        try:
            for pixels in rendered:
                # Bytes travel and the device normalises: a quarter of the traffic.
                scaled = pixels.to(self.device, non_blocking=True).float().div_(255)
                yield scaled.sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)
        finally:
            rendered.close()

    def _render_ahead(self, images: ImageSet, requests: Iterable[Request]) -> Batches:
        """Yield what `render` gives for each request, while the threads work on those after it."""
        ahead: deque[tuple[Tensor, list[Future[None]]]] = deque()

        def oldest() -> Tensor:
            for job in ahead[0][1]:
                job.result()
            return ahead.popleft()[0].flatten(0, 1)

        try:
            for request in requests:
                ahead.append(self._submit(images, request))
                while sum(len(jobs) for _, jobs in list(ahead)[1:]) >= 2 * self._workers:
                    yield oldest()
            while ahead:
                yield oldest()
        finally:
            for _, jobs in ahead:
                for job in jobs:
                    job.cancel()

    def _submit(self, images: ImageSet, request: Request) -> tuple[Tensor, list[Future[None]]]:
        """Return uint8 [views, b, size, size, 3], and the jobs that are filling it."""
        count, size, seeds = len(request.ids), self.policy.size, request.view_seeds
        shape = (request.views, count, size, size, 3)
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")

        def fill(target: NDArray[np.uint8], part: slice) -> None:
            piece = Request(request.ids[part], None if seeds is None else seeds[:, part])
            target[:] = render(images, piece, self.policy).numpy().reshape(target.shape)

        parts = (slice(start, start + _IMAGES_A_JOB) for start in range(0, count, _IMAGES_A_JOB))
        return pixels, [self._pool.submit(fill, pixels.numpy()[:, part], part) for part in parts]

    def close(self) -> None:
        super().close()
        self._pool.shutdown(cancel_futures=True)
