"""How a run computes: its precision, compiler, streams and clock."""

import ctypes
import logging
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import InitVar, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from cpns.configs.errors import UserError
from cpns.configs.schema import RuntimeSettings
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.frozen import Forward, FrozenStack
from cpns.engine.models.winograd import winograd_forward
from cpns.engine.runtime.clock import Clock
from cpns.engine.runtime.compiled import CompiledForward
from cpns.engine.runtime.ranks import Ranks

log = logging.getLogger("cpns")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_keeps_freed_memory = False
# For each fast path: the attributes that giving it up switches off, and their plain value.
_PLAIN: dict[str, tuple[list[str], Any]] = {
    "kernel": (["loss_kernel"], "torch"),
    "augment_kernel": (["augment_kernel"], "torch"),
    "pool_kernel": (["pool_kernel"], "torch"),
    "fold_batchnorm": (["fold_batchnorm", "fuse_frozen", "join_stems"], False),
    "fuse_frozen": (["fuse_frozen", "join_stems"], False),
    "join_stems": (["join_stems"], False),
    "compile": (["compile"], False),
    "cuda_graph": (["cuda_graph"], False),
    "loader": ([], "torchvision"),
}


@dataclass
class Runtime:
    """The fast paths that a run uses now, with its device, streams and clock."""

    settings: RuntimeSettings
    ranks: Ranks
    precision: str
    loss_kernel: str
    image_kernels: InitVar[str]
    compile: bool
    cuda_graph: bool
    steps_ahead: Callable[[int], int]  # for a stage of so many views
    reasons: dict[str, str] = field(default_factory=dict)
    named: dict[str, str] = field(default_factory=dict)  # fast paths that the user asked for, and by what

    def __post_init__(self, image_kernels: str) -> None:
        self.device, self.dtype = self.ranks.device, DTYPES[self.precision]
        self.memory_format = torch.channels_last if self.settings.channels_last else torch.contiguous_format
        self.clock = Clock(self.device)
        self._compiled = CompiledForward() if self.compile else None
        on_gpu = self.device.type == "cuda"
        self.augment_kernel = self.pool_kernel = image_kernels
        self.fold_batchnorm = self.settings.fold_batchnorm
        can_fuse = on_gpu and self.fold_batchnorm and self.settings.channels_last
        self.fuse_frozen = self.join_stems = can_fuse and self.settings.fuse_frozen
        self.given_up: dict[str, str] = {}  # fast paths that have failed, and why
        if on_gpu:
            torch.backends.cudnn.benchmark = self.settings.cudnn_benchmark
        elif self.settings.reuse_cpu_memory:
            keep_freed_memory(True)
        # These last the whole run, because the allocator keeps each stream's memory apart. A step's small
        # kernels go first, and those of the work ahead fill what they leave.
        urgent = partial(torch.cuda.Stream, priority=-1)
        self.frozen_streams = [urgent() for _ in range(self.settings.frozen_streams)] if on_gpu else []
        self.branch_stream = urgent() if on_gpu and self.settings.overlap_trained else None
        if self.branch_stream and self.ranks.world_size > 1:
            # DDP collects every gradient on one stream, and the second branch's come from another.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        self.capture_stream = urgent() if self.cuda_graph else None
        self.ahead_stream = torch.cuda.Stream() if on_gpu else None

    def keep_precision(self, earlier: str) -> None:
        """Under `auto`, go on in the precision of a run's earlier steps, if the hardware has it."""
        may_change = self.settings.precision == "auto" and earlier != self.precision
        if may_change and has_precision(earlier, self.device):
            self.precision, self.dtype = earlier, DTYPES[earlier]
            self.reasons["precision"] = "as the run began"

    def give_up(self, path: str, why: str) -> None:
        """Go on without a fast path, or raise a UserError if the user named it. Every rank must call it."""
        if setting := self.named.get(path):
            key = setting.partition("=")[0]
            raise UserError(f"{setting} cannot run: {why}\nWith {key}=auto, the run goes on without it.")
        attributes, plain = _PLAIN[path]
        for attribute in attributes:
            setattr(self, attribute, plain)
        self.given_up[path], self.reasons[path] = why, "the fast path failed its check"
        log.warning(
            "WARNING: the run goes on with %s=%s, which is right but slower. The fast path failed: %s",
            *(path, str(plain).lower(), why),
        )

    def agree_on_compiling(self) -> None:
        """Give up compiling on all ranks, if it has failed on any. Every rank must call it."""
        if self._compiled and self.compile and (why := self.ranks.first_failure(self._compiled.failure)):
            self.give_up("compile", why)

    @contextmanager
    def first_call(self, usual_shape: bool) -> Iterator[None]:
        """Wrap a stage's first work at a shape, which compiles and picks cuDNN's algorithms.

        A rare shape, such as an epoch's tail, would never repay timing those algorithms.
        """
        slow = self.device.type == "cuda" or (self.compile and usual_shape)
        timed = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = timed and usual_shape
        try:
            with self.clock.part("compile") if slow else nullcontext():
                yield
        finally:
            torch.backends.cudnn.benchmark = timed

    def autocast(self) -> torch.autocast:
        # Cached casts would outlive a captured step, and each weight is used once anyway.
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def forward(self, full_batch: bool) -> Forward:
        """Return how to call an extractor. Only full batches are compiled, since the tail's size varies."""
        if self._compiled and self.compile and full_batch:
            return self._compiled
        return winograd_forward if self.winograd else nn.Module.__call__

    @property
    def winograd(self) -> bool:
        return self.settings.winograd and self.device.type == "cpu" and self.precision == "fp32"

    @property
    def tune_timm(self) -> bool:
        return self.settings.tune_timm and self.device.type == "cpu" and self.precision == "fp32"

    @property
    def int16(self) -> bool:
        return self.settings.int16 and self.tune_timm

    def place(self, model: nn.Module) -> None:
        """Move a model to the device, in the run's memory format."""
        if self.settings.sync_batchnorm and self.ranks.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.to(self.device, memory_format=self.memory_format)  # type: ignore[call-overload]

    def freeze(self, extractors: Sequence[Extractor]) -> FrozenStack:
        return FrozenStack(
            extractors,
            dtype=self.dtype,
            memory_format=self.memory_format,
            fold=self.fold_batchnorm,
            fuse=self.fuse_frozen,
            join_stems=self.join_stems,
            kernels=self.pool_kernel,
            forward=self.forward(full_batch=False),
        )

    def summary(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if on_gpu else "cpu",
            "ranks": self.ranks.world_size,
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "kernel": self.loss_kernel,
            "augment_kernel": self.augment_kernel,
            "compile": self._compiled is not None and self.compile and not self._compiled.failure,
            "cuda_graph": self.cuda_graph,
            "steps_ahead": self.steps_ahead(1),
            "optimizer": self.settings.optimizer,
            "channels_last": self.settings.channels_last,
            "fold_batchnorm": self.fold_batchnorm,
            "fuse_frozen": self.fuse_frozen,
            "winograd": self.winograd,
            "tune_timm": self.tune_timm,
            "int16": self.int16,
            "given_up": dict(self.given_up),
        }


def keep_freed_memory(keep: bool) -> None:
    """Tell glibc whether to keep freed memory for reuse, instead of returning it to the kernel.

    PyTorch caches no CPU memory, so every step would otherwise fault its activations in again, page by page.
    """
    global _keeps_freed_memory
    if keep == _keeps_freed_memory or platform.libc_ver()[0] != "glibc":
        return
    _keeps_freed_memory = keep
    trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in <malloc.h>
    libc = ctypes.CDLL(None)
    # The earlier values cannot be read, so glibc's defaults are put back.
    libc.mallopt(trim_threshold, 2**31 - 1 if keep else 2**17)
    libc.mallopt(mmap_max, 0 if keep else 2**16)


def has_precision(precision: str, device: torch.device) -> bool:
    """Return whether the hardware has instructions for this precision, however fast they are."""
    if device.type == "cuda":
        return precision != "bf16" or torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "fp32" or bool(torch.cpu.get_capabilities().get(f"avx512_{precision}"))
