"""The loader for large images: DALI decodes each file once and crops every view, then `augment` edits them.

A batch passes through three hands: a reader thread, the one thread that runs DALI, and the caller.
The look-ahead is a queue of futures that belongs to the iterator, and no pipeline holds a batch between
two runs. So iterators can interleave or be abandoned while the same few pipelines serve a whole run.
"""

import logging
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import nvidia.dali
import torch
from torch import Tensor

from cpns.kernels.augment import augment
from cpns.pipelines.dali_samples import Feed, prepare
from cpns.pipelines.draws import draw_edits
from cpns.pipelines.errors import UserError
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loader import Batches, Loader, Request
from cpns.pipelines.policy import Policy

log = logging.getLogger(__name__)
dali: Any = nvidia.dali  # its type stubs lack the constants and the backend's functions

_BATCHES_AHEAD = 4


def build_graph(policy: Policy, views: int, on_gpu: bool) -> Any:
    """From the inputs that `prepare` names to uint8 [views, size, size, 3] for each image."""
    fn, types = dali.fn, dali.types

    def source(name: str, dtype: Any) -> Any:
        return fn.external_source(name=name, dtype=dtype, ndim=1)

    pictures = fn.decoders.image(
        source("encoded", types.UINT8),
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,  # `prepare` has turned the images that are to be turned
        jpeg_fancy_upsampling=True,  # the chroma filter of libjpeg, and so of Pillow
        affine=False,  # the ranks of a node would pin their threads to the same cores
    )
    if policy.crop == "pad":
        return fn.expand_dims(pictures, axes=[0], new_axis_names="F")
    crops = [
        fn.resize(
            fn.slice(
                pictures,
                start=source(f"corner{view}", types.INT32),
                shape=source(f"extent{view}", types.INT32),
                axes=[0, 1],
            ),
            roi_start=source(f"start{view}", types.FLOAT),
            roi_end=source(f"end{view}", types.FLOAT),
            size=[policy.size, policy.size],
            interp_type=types.INTERP_LINEAR,
            antialias=True,
        )
        for view in range(views)
    ]
    return fn.stack(*crops, axis_name="F")


class DaliLoader(Loader):
    def __init__(
        self, policy: Policy, device: torch.device, max_batch: int, workers: int, backend: str
    ) -> None:
        super().__init__(policy, device, max_batch)
        self._on_gpu = device.type == "cuda"
        self._threads = max(workers, 1)
        self._backend = backend
        self._readers = ThreadPoolExecutor(min(self._threads, _BATCHES_AHEAD), "cpns-read")
        self._runner = ThreadPoolExecutor(1, "cpns-dali")
        self._pipelines: dict[int, Any] = {}  # by the number of views; only the runner touches them
        self._in_use: deque[tuple[torch.cuda.Event, Any]] = deque()

    def _batches(self, images: ImageSet, requests: Iterable[Request]) -> Batches:
        remaining = iter(requests)
        ahead: deque[tuple[Request, Future[Feed], Future[Any]]] = deque()
        try:
            while True:
                for request in islice(remaining, _BATCHES_AHEAD - len(ahead)):
                    if len(request.ids) > self.max_batch:
                        raise ValueError(f"{len(request.ids)} ids exceed max_batch={self.max_batch}.")
                    feed = self._readers.submit(prepare, images, request, self.policy)
                    ahead.append((request, feed, self._runner.submit(self._crop, images, request, feed)))
                if not ahead:
                    return
                request, _, crops = ahead.popleft()
                yield self._edit(crops.result(), request)
        finally:
            for _, feed, crops in reversed(ahead):
                crops.cancel()
                feed.cancel()

    def _crop(self, images: ImageSet, request: Request, feed: Future[Feed]) -> Any:
        inputs = feed.result()
        try:
            return self._run(inputs, request.views)
        except RuntimeError:
            # DALI does not say which file it failed on. Pillow either names the file or decodes it.
            inputs = prepare(images, request, self.policy, trust_jpegs=False)
            log.warning("DALI failed on a batch that Pillow can read. Pillow decodes that batch.")
        try:
            return self._run(inputs, request.views)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:400]
            raise UserError(f"DALI fails on this machine: {cause}\nSet data.loader=torchvision.") from error

    def _run(self, inputs: Feed, views: int) -> Any:
        views = 1 if self.policy.crop == "pad" else views  # those views differ only in their edits
        if views not in self._pipelines:
            self._pipelines[views] = self._build(views)
        try:
            # Without a stream argument the outputs are complete on return, so any stream may read them.
            (crops,) = self._pipelines[views].run(**inputs)
        except RuntimeError:
            self._discard(views)  # a pipeline that has raised cannot run again
            raise
        return crops.as_tensor()

    def _discard(self, views: int) -> None:
        """Stop a pipeline now, by the call that its destructor makes; DALI has no public one.

        A pipeline is part of a reference cycle. If it were only dropped, a process forked later could
        collect it, and would wait for ever on threads that a fork does not copy.
        """
        self._pipelines.pop(views)._shutdown()

    def _build(self, views: int) -> Any:
        pipeline = dali.Pipeline(
            batch_size=self.max_batch,
            num_threads=self._threads,
            device_id=self.device.index if self._on_gpu else None,
            prefetch_queue_depth=1,
            exec_dynamic=True,  # each output is a buffer of its own, which the next run leaves alone
        )
        with pipeline:
            pipeline.set_outputs(build_graph(self.policy, views, self._on_gpu))
        pipeline.build()
        return pipeline

    def _edit(self, crops: Any, request: Request) -> Tensor:
        policy = self.policy
        pixels = torch.from_dlpack(crops).to(self.device)  # [b, crops, size, size, 3]; no copy on CUDA
        count, crops_each = pixels.shape[:2]
        rows = (np.arange(count) * crops_each + np.arange(request.views)[:, None] % crops_each).ravel()
        edits = None if request.view_seeds is None else draw_edits(policy, request.view_seeds.ravel())
        batch = augment(pixels.flatten(0, 1), rows, edits, policy.mean, policy.std, backend=self._backend)
        if self._on_gpu:
            self._hold_until_read((crops, pixels))
        return batch

    def _hold_until_read(self, buffer: Any) -> None:
        """Keep DALI from reusing a buffer before the kernels queued on the caller's stream have read it."""
        read = torch.cuda.Event()
        read.record(torch.cuda.current_stream(self.device))
        self._in_use.append((read, buffer))
        if len(self._in_use) > _BATCHES_AHEAD:
            # The host can be dozens of captured steps ahead of the GPU, and each would hold a buffer.
            self._in_use[0][0].synchronize()
        while self._in_use and self._in_use[0][0].query():
            self._in_use.popleft()

    def close(self) -> None:
        super().close()
        self._runner.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        while self._in_use:
            self._in_use[0][0].synchronize()
            self._in_use.popleft()
        for views in list(self._pipelines):
            self._discard(views)
        if self._on_gpu:
            dali.backend.ReleaseUnusedMemory()  # a deleted pipeline's memory otherwise stays in DALI's pool
