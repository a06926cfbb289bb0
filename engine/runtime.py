"""How a run computes: `runtime.*` resolved against this machine, with the reason for each choice."""

import ctypes
import logging
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from cpns.configs.schema import MOST_STEPS_AHEAD, TIMM_PREFIX, Config, RuntimeConfig
from cpns.engine.clock import Clock
from cpns.engine.compiled import CompiledForward
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.frozen import Forward, FrozenStack
from cpns.engine.optimizers import apex_fused_sgd
from cpns.engine.ranks import Ranks
from cpns.kernels.backend import resolve_backend
from cpns.pipelines.errors import UserError

log = logging.getLogger("cpns")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_STEPS_WORTH_COMPILING = 5_000  # it costs about a minute
# A chunk that is prepared ahead has about this many pixels, which fill a GPU: 256 views of ImageNet's size.
_CHUNK_PIXELS = 256 * 224**2
# At most so many views, by the kind of crop. DALI holds every photo of a chunk at its full size.
_CHUNK_VIEWS = {"pad": 2048, "resized": 256}


def steps_ahead(config: Config, ranks: Ranks, views: int) -> int:
    """The steps of a chunk, in a stage of so many views. 0 where each step prepares its own images."""
    if isinstance(config.runtime.steps_ahead, int):
        return config.runtime.steps_ahead
    if ranks.device.type != "cuda":
        return 0
    rows = min(_CHUNK_PIXELS // config.data.image_size**2, _CHUNK_VIEWS[config.augment.crop])
    return max(1, min(rows // (views * -(-config.train.batch_size // ranks.count)), MOST_STEPS_AHEAD))


@dataclass
class Runtime:
    settings: RuntimeConfig
    ranks: Ranks
    precision: str
    loss_kernel: str
    compile: bool
    cuda_graph: bool
    steps_ahead: Callable[[int], int]  # for a stage of so many views
    reasons: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.device, self.dtype = self.ranks.device, DTYPES[self.precision]
        self.memory_format = torch.channels_last if self.settings.channels_last else torch.contiguous_format
        self.clock = Clock(self.device)
        self._compiled = CompiledForward() if self.compile else None
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.backends.cudnn.benchmark = self.settings.cudnn_benchmark
        elif self.settings.reuse_cpu_memory and platform.libc_ver()[0] == "glibc":
            _keep_freed_memory()
        # These last the whole run, because the allocator keeps each stream's memory apart. A step's small
        # kernels go first, and those of the work ahead fill what they leave.
        urgent = partial(torch.cuda.Stream, priority=-1)
        self.frozen_streams = [urgent() for _ in range(on_gpu * self.settings.frozen_streams)]
        self.branch_stream = urgent() if on_gpu and self.settings.overlap_trained else None
        if self.branch_stream and self.ranks.count > 1:
            # DDP collects every gradient on one stream, and the second branch's come from another.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        self.capture_stream = urgent() if self.cuda_graph else None
        self.ahead_stream = torch.cuda.Stream() if on_gpu else None

    def keep_precision(self, earlier: str) -> None:
        """Under `auto`, go on in the precision of a run's earlier steps, if the hardware has it."""
        if self.settings.precision == "auto" and earlier != self.precision and _has(earlier, self.device):
            self.precision, self.dtype = earlier, DTYPES[earlier]
            self.reasons["precision"] = "as the run began"

    def give_up_capturing(self, why: str) -> None:
        if self.settings.cuda_graph is True:
            raise UserError(f"runtime.cuda_graph=true cannot run: {why}. Set runtime.cuda_graph=false.")
        log.warning(
            "WARNING: CUDA GRAPHS ARE OFF for the rest of this run, because %s. The results stay right, "
            "and a step may take several times as long.",
            why,
        )
        self.cuda_graph = False

    @contextmanager
    def first_call(self, usual_shape: bool) -> Iterator[None]:
        """Around a stage's first work at a shape, which compiles and picks cuDNN's algorithms.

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
        """Only the full batch is compiled: the tail comes once an epoch, in a size that tasks change."""
        return self._compiled if self._compiled and full_batch else nn.Module.__call__

    def place(self, model: nn.Module) -> None:
        if self.settings.sync_batchnorm and self.ranks.count > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.to(self.device, memory_format=self.memory_format)  # type: ignore[call-overload]

    def freeze(self, extractors: Sequence[Extractor]) -> FrozenStack:
        settings = self.settings
        fuse = settings.fuse_frozen and settings.channels_last and self.device.type == "cuda"
        return FrozenStack(
            extractors,
            dtype=self.dtype,
            memory_format=self.memory_format,
            fold=settings.fold_batchnorm,
            fuse=fuse,
            kernels=settings.kernels,
        )

    def summary(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if on_gpu else "cpu",
            "ranks": self.ranks.count,
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "kernel": self.loss_kernel,
            "compile": self.compile,
            "cuda_graph": self.cuda_graph,
            "steps_ahead": self.steps_ahead(1),
            "optimizer": self.settings.optimizer,
            "channels_last": self.settings.channels_last,
            "fold_batchnorm": self.settings.fold_batchnorm,
        }


def resolve_runtime(config: Config, ranks: Ranks, planned_steps: int, capturable: bool = True) -> Runtime:
    settings = config.runtime
    if settings.optimizer == "apex":
        apex_fused_sgd(ranks.device)
    if settings.sync_batchnorm and ranks.count > 1 and ranks.device.type != "cuda":
        raise UserError("runtime.sync_batchnorm=true needs GPUs: PyTorch has no SyncBatchNorm for CPUs.")
    if settings.sync_batchnorm and config.model.backbone.startswith(TIMM_PREFIX):
        raise UserError("runtime.sync_batchnorm=true would drop the activations inside timm's norm layers.")
    precision, why_precision = _precision(settings.precision, ranks.device)
    kernel, why_kernel = _loss_kernel(config, ranks.device)
    compiled, why_compiled = _compile(config, ranks.device, planned_steps)
    cuda_graph, why_graph = _cuda_graph(settings, ranks, capturable)
    reasons = {
        "precision": why_precision,
        "kernel": why_kernel,
        "compile": why_compiled,
        "cuda_graph": why_graph,
        "steps_ahead": _why_ahead(settings, ranks.device),
    }
    if settings.sync_batchnorm and ranks.count > 1 and not cuda_graph:
        log.warning(
            "Without a CUDA graph, runtime.sync_batchnorm=true waits for the host in every norm layer."
        )
    ahead = partial(steps_ahead, config, ranks)
    return Runtime(settings, ranks, precision, kernel, compiled, cuda_graph, ahead, reasons)


def _keep_freed_memory() -> None:
    """PyTorch caches no CPU memory, and glibc hands large blocks back to the kernel as soon as they are free.

    Every step would then fault all its activations in again, page by page.
    """
    trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in <malloc.h>
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def _has(precision: str, device: torch.device) -> bool:
    """In hardware, however fast."""
    if device.type == "cuda":
        return precision != "bf16" or torch.cuda.is_bf16_supported(including_emulation=False)
    return precision == "fp32" or bool(torch.cpu.get_capabilities().get(f"avx512_{precision}"))


def _precision(wanted: str, device: torch.device) -> tuple[str, str]:
    if wanted == "bf16" and device.type == "cuda" and not _has("bf16", device):
        raise UserError("runtime.precision=bf16 needs an Ampere GPU or a later one. Use fp16.")
    if wanted != "auto":
        return wanted, "as set"
    if device.type == "cuda":
        if _has("bf16", device):
            return "bf16", "the hardware has it"
        return "fp16", "with loss scaling; this GPU has no bf16"
    cpu = torch.cpu.get_capabilities()
    if cpu.get("amx_bf16") and torch.cpu._init_amx():  # a kernel or a sandbox may withhold AMX
        return "bf16", "this CPU has AMX"
    if not _has("bf16", device):
        return "fp32", "this CPU has no bf16 instructions"
    # AMD's bf16 instruction does twice the work of its fp32 one in a cycle. Intel's does not.
    if cpu.get("sse4a"):  # which only AMD has
        return "bf16", "AMD's bf16 instructions are faster than fp32"
    return "fp32", "without AMX, Intel's bf16 instructions are slower than fp32"


def _loss_kernel(config: Config, device: torch.device) -> tuple[str, str]:
    wanted = config.runtime.kernels
    try:
        backend = resolve_backend(wanted, device)
    except ValueError as error:
        raise UserError(f"runtime.kernels={wanted}: {error}") from error
    variant = getattr(config.plugin, "objective", "default"), getattr(config.plugin, "distance", "kl")
    if backend == "triton" and variant != ("default", "kl"):
        limit = "the kernel serves only plugin.objective=default with plugin.distance=kl"
        if wanted == "triton":
            raise UserError(f"runtime.kernels=triton cannot run: {limit}. Use runtime.kernels=auto.")
        return "torch", limit
    if wanted != "auto":
        return backend, "as set"
    return backend, "Triton supports this GPU" if backend == "triton" else "no GPU that Triton supports"


def _compile(config: Config, device: torch.device, steps: int) -> tuple[bool, str]:
    wanted = config.runtime.compile
    if wanted is False:
        return False, "as set"
    obstacle = None
    if device.type == "cuda" and resolve_backend("auto", device) != "triton":
        obstacle = "Triton does not support this GPU"
    elif config.runtime.sync_batchnorm:
        obstacle = "SyncBatchNorm cannot be traced"
    elif not any(map(shutil.which, ("g++", "clang++"))):
        obstacle = "neither g++ nor clang++ is installed"
    if obstacle and wanted is True:
        raise UserError(f"runtime.compile=true cannot run: {obstacle}.")
    if obstacle:
        return False, obstacle
    if wanted is True:
        return True, "as set"
    if device.type != "cuda":
        return False, "a CPU spends its time in convolutions, which compiling leaves as they are"
    worth_it = steps >= _STEPS_WORTH_COMPILING
    return worth_it, f"about {steps:,} steps {'repay it' if worth_it else 'are too few to repay it'}"


def _cuda_graph(settings: RuntimeConfig, ranks: Ranks, capturable: bool) -> tuple[bool, str]:
    if settings.cuda_graph is False:
        return False, "as set"
    obstacle = None
    if ranks.device.type != "cuda":
        obstacle = "no GPU"
    elif not capturable:
        obstacle = "this method's loss makes the host wait for the GPU"
    elif settings.optimizer != "fused":
        obstacle = "only runtime.optimizer=fused reads its learning rate from the device"
    if settings.cuda_graph is True:
        if obstacle:
            raise UserError(f"runtime.cuda_graph=true cannot run: {obstacle}.")
        return True, "as set"
    if obstacle:
        return False, obstacle
    return True, "if each stage's first replay equals its eager step"


def _why_ahead(settings: RuntimeConfig, device: torch.device) -> str:
    if settings.steps_ahead != "auto":
        return "as set"
    return "enough to fill a GPU; fewer in a stage of several views" if device.type == "cuda" else "no GPU"
