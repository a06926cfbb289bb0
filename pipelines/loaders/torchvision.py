"""The portable loader: Pillow in DataLoader workers, as torchvision's transforms run."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cpns.configs.errors import UserError
from cpns.pipelines.augment.pillow_views import render
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.decode import our_pillow_limits
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Batches, Loader
from cpns.pipelines.plan import Request

_STOPS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class _Renderer(Dataset[Tensor | UserError]):
    images: ImageSet
    policy: Policy

    def __getitem__(self, request: Request) -> Tensor | UserError:
        try:
            with our_pillow_limits():  # a worker that was not forked lacks them
                return render(self.images, request, self.policy)
        except UserError as error:
            return error  # if it were raised, DataLoader would put the worker's traceback in the message


def _leave_signals_to_the_parent(_worker: int) -> None:
    """Ctrl-C and SLURM signal every process, and the parent needs its workers until it has saved."""
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _signals_held() -> Iterator[None]:
    """A DataLoader that is interrupted while it forks its workers cannot clean up after itself."""
    held: list[int] = []
    stops = _STOPS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: held.append(number)) for number in stops}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for received in held:
        signal.raise_signal(received)


class TorchvisionLoader(Loader):
    def __init__(self, policy: Policy, device: torch.device, max_batch: int, workers: int) -> None:
        super().__init__(policy, device, max_batch)
        self._workers = workers
        self._mean = torch.tensor(policy.mean, dtype=torch.float32, device=device)
        self._std = torch.tensor(policy.std, dtype=torch.float32, device=device)

    def _batches(self, images: ImageSet, requests: Iterable[Request]) -> Batches:
        loader = DataLoader(
            _Renderer(images, self.policy),
            batch_size=None,
            sampler=iter(requests),
            num_workers=self._workers,
            worker_init_fn=_leave_signals_to_the_parent,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # else DataLoader draws a seed from the global generator
        )
        try:
            with _signals_held():
                rendered: Any = iter(loader)
            for pixels in rendered:
                if isinstance(pixels, UserError):
                    raise pixels
                # Bytes travel and the device normalises: a quarter of the traffic.
                scaled = pixels.to(self.device, non_blocking=True).float().div_(255)
                yield scaled.sub_(self._mean).div_(self._std).permute(0, 3, 1, 2)
        finally:
            rendered = None  # stops the workers now, even if a traceback keeps this frame alive
