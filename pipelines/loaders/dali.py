"""The loader for large images: DALI decodes each file once and crops every view, then `augment` edits them.

A batch passes through three hands: the reader threads, the one thread that runs DALI, and the caller.
The look-ahead is a queue of futures that belongs to the iterator, and no pipeline holds a batch between
two runs. So iterators can interleave or be abandoned while the same few pipelines serve a whole run.
"""

import logging
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import nvidia.dali
import torch
from PIL import Image
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.kernels.augment.api import augment
from cpns.pipelines.augment.draws import draw_params
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Batches, Loader
from cpns.pipelines.loaders.check import check_loader
from cpns.pipelines.loaders.dali_samples import Feed, Sample, make_feed, read_sample
from cpns.pipelines.reading import READERS
from cpns.pipelines.sampler import Request

log = logging.getLogger("cpns")
dali: Any = nvidia.dali  # its type stubs lack the constants and the backend's functions

Reads = list[Future[list[Sample]]]

_FILES_AHEAD = 512  # and at least the batch after the one that is asked for
_BUFFERS_IN_USE = 4
_MOST_FAILURES_IN_A_ROW = 3
_USUAL_SIDE = 640  # most of ImageNet's photos are 500 pixels long


def _decoder_sizes(policy: Policy) -> dict[str, int]:
    """Return the sizes of the GPU decoder's buffers, which are allocated at the start and grow on demand.

    The hints are multiplied by the largest batch, so they describe a usual photo and not the largest one.
    """
    side = policy.size if policy.crop == "pad" else _USUAL_SIDE
    return {"preallocate_width_hint": side, "preallocate_height_hint": side}


def build_graph(policy: Policy, views: int, on_gpu: bool) -> Any:
    """From the inputs that `make_feed` names to uint8 [views, size, size, 3] for each image."""
    fn, types = dali.fn, dali.types

    def source(name: str, dtype: Any) -> Any:
        return fn.external_source(name=name, dtype=dtype, ndim=1)

    pictures = fn.decoders.image(
        source("encoded", types.UINT8),
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,  # `read_sample` has turned the images that are to be turned
        jpeg_fancy_upsampling=True,  # the chroma filter of libjpeg, and so of Pillow
        affine=False,  # the ranks of a node would pin their threads to the same cores
        **(_decoder_sizes(policy) if on_gpu else {}),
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
            interp_type=types.INTERP_CUBIC if policy.interpolation == "bicubic" else types.INTERP_LINEAR,
            antialias=True,
        )
        for view in range(views)
    ]
    return fn.stack(*crops, axis_name="F")


def _cannot_work(error: RuntimeError) -> UserError:
    cause = " ".join(str(error).split())[:400]
    return UserError(
        f"DALI fails on this machine, on images that Pillow reads: {cause}\nSet data.loader=torchvision."
    )


class DaliLoader(Loader):
    def __init__(
        self, policy: Policy, device: torch.device, max_batch: int, workers: int, backend: str
    ) -> None:
        super().__init__(policy, device, max_batch)
        self._on_gpu = device.type == "cuda"
        self._threads = max(workers, 1)
        self._backend = backend
        self._readers = ThreadPoolExecutor(READERS, "cpns-read")
        self._runner = ThreadPoolExecutor(1, "cpns-dali")
        self._pipelines: dict[int, Any] = {}  # by the number of views; only the runner touches them
        self._in_use: deque[tuple[torch.cuda.Event, Any]] = deque()
        self._failures_allowed, self._failures = _MOST_FAILURES_IN_A_ROW, 0

    def check(self, images: ImageSet) -> None:
        """With no help from Pillow, and also on a JPEG of our own: the few of `images` may hold none."""
        self._failures_allowed = 0
        try:
            check_loader(self, self.policy, images)
            with TemporaryDirectory() as folder:
                path, size = Path(folder) / "gradient.jpg", self.policy.size
                Image.radial_gradient("L").resize((size, size)).convert("RGB").save(path)
                check_loader(self, self.policy, ImageSet(np.zeros(1, np.int64), [str(path)]))
        finally:
            self._failures_allowed = _MOST_FAILURES_IN_A_ROW

    def _batches(self, images: ImageSet, requests: Iterable[Request]) -> Batches:
        ahead: deque[tuple[Request, Reads, Future[Any]]] = deque()

        def oldest() -> Tensor:
            request, _, crops = ahead[0]
            batch = self._edit(crops.result(), request)
            ahead.popleft()
            return batch

        try:
            for request in requests:
                if len(request.ids) > self.max_batch:
                    raise ValueError(f"{len(request.ids)} ids exceed max_batch={self.max_batch}.")
                samples = self._read(images, request, trust_jpegs=True)
                ahead.append((request, samples, self._runner.submit(self._crop, images, request, samples)))
                while len(ahead) > 1 and sum(len(queued.ids) for queued, _, _ in ahead) >= _FILES_AHEAD:
                    yield oldest()
            while ahead:
                yield oldest()
        finally:
            for _, samples, crops in reversed(ahead):
                for future in (crops, *samples):
                    future.cancel()

    def _read(self, images: ImageSet, request: Request, trust_jpegs: bool) -> Reads:
        """Start reading a request's files, several to a job: a job costs the host as much as a file does.

        At least two requests are under way, so each needs jobs for only half of the readers.
        """
        read = partial(read_sample, images, request, policy=self.policy, trust_jpegs=trust_jpegs)
        columns = range(len(request.ids))
        each = max(1, 2 * len(columns) // READERS)
        return [self._readers.submit(list, map(read, columns[i : i + each])) for i in columns[::each]]

    def _crop(self, images: ImageSet, request: Request, samples: Reads) -> Any:
        def feed(reads: Reads) -> Feed:
            return make_feed([sample for job in reads for sample in job.result()], request, self.policy)

        inputs = feed(samples)
        try:
            crops = self._run(inputs, request.views)
        except RuntimeError as error:
            # DALI does not say which file it failed on. Pillow either names the file or decodes it.
            inputs = feed(self._read(images, request, trust_jpegs=False))
            self._failures += 1
            if self._failures > self._failures_allowed:
                raise _cannot_work(error) from error
            # At the level that every rank prints.
            log.error("DALI failed on %s, on a batch that Pillow can read. Pillow decodes it.", self.device)
        else:
            self._failures = 0
            return crops
        try:
            return self._run(inputs, request.views)
        except RuntimeError as error:
            raise _cannot_work(error) from error

    def _run(self, inputs: Feed, views: int) -> Any:
        views = 1 if self.policy.crop == "pad" else views  # those views differ only in their edits
        if is_new := views not in self._pipelines:
            free_before = self._free_gb()
            self._pipelines[views] = self._build(views)
        try:
            # Without a stream argument the outputs are complete on return, so any stream may read them.
            (crops,) = self._pipelines[views].run(**inputs)
        except RuntimeError:
            self._discard(views)  # a pipeline that has raised cannot run again
            raise
        if is_new and self._on_gpu:
            message = "DALI's pipeline for %d view(s) has started. Free GPU memory went from %.1f to %.1f GB."
            log.info(message, views, free_before, self._free_gb())
        return crops.as_tensor()

    def _free_gb(self) -> float:
        return torch.cuda.mem_get_info(self.device)[0] / 1e9 if self._on_gpu else 0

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
        # When a GPU tensor from DLPack is dropped, one of DALI's threads synchronises the whole device, which
        # breaks any capture under way. `as_tensor` shares the memory through the CUDA array interface.
        share = partial(torch.as_tensor, device=self.device) if self._on_gpu else torch.from_dlpack
        pixels = share(crops)  # [b, crops, size, size, 3]
        count, crops_each = pixels.shape[:2]
        rows = (np.arange(count) * crops_each + np.arange(request.views)[:, None] % crops_each).ravel()
        params = None if request.view_seeds is None else draw_params(policy, request.view_seeds.ravel())
        batch = augment(pixels.flatten(0, 1), rows, params, policy.mean, policy.std, backend=self._backend)
        if self._on_gpu:
            self._hold_until_read((crops, pixels))
        return batch

    def _hold_until_read(self, buffer: Any) -> None:
        """Keep DALI from reusing a buffer before the kernels queued on the caller's stream have read it."""
        read = torch.cuda.Event()
        read.record(torch.cuda.current_stream(self.device))
        self._in_use.append((read, buffer))
        if len(self._in_use) > _BUFFERS_IN_USE:
            # The CPU can be dozens of captured steps ahead of the GPU, and each would hold a buffer.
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
