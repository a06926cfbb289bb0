"""How a run computes: `runtime.*` resolved against this machine, with the reason for each choice."""

import ctypes
import platform
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from cpns.configs.schema import TIMM_PREFIX, Config, RuntimeConfig
from cpns.engine.compiled import CompiledForward
from cpns.engine.models.frozen import Forward, FrozenStack
from cpns.engine.optimizers import apex_fused_sgd
from cpns.engine.ranks import Ranks
from cpns.kernels.backend import resolve_backend
from cpns.pipelines.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Compiling costs about a minute. A GPU repays that by the step; a CPU, slowly, by the image.
_STEPS_WORTH_COMPILING_ON_GPU = 5_000
_ROWS_WORTH_COMPILING_ON_CPU = 5_000_000


@dataclass
class Runtime:
    settings: RuntimeConfig
    ranks: Ranks
    precision: str
    loss_kernel: str
    compile: bool
    cuda_graph: bool
    reasons: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.device, self.dtype = self.ranks.device, DTYPES[self.precision]
        self.memory_format = torch.channels_last if self.settings.channels_last else torch.contiguous_format
        self._compiled = CompiledForward() if self.compile else None
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.backends.cudnn.benchmark = self.settings.cudnn_benchmark
        elif self.settings.reuse_cpu_memory and platform.libc_ver()[0] == "glibc":
            _keep_freed_memory()
        # These last the whole run, because the allocator keeps each stream's memory apart.
        self.frozen_streams = [torch.cuda.Stream() for _ in range(on_gpu * self.settings.frozen_streams)]
        # On one GPU only: DDP has never been run on gradients that come from two streams.
        branches = on_gpu and self.settings.overlap_trained and self.ranks.count == 1
        self.branch_stream = torch.cuda.Stream() if branches else None
        self.capture_stream = torch.cuda.Stream() if self.cuda_graph else None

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

    def freeze(self, extractors: Iterable[nn.Module]) -> FrozenStack:
        settings = self.settings
        fuse = settings.fuse_frozen and settings.channels_last and self.device.type == "cuda"
        return FrozenStack(
            extractors,
            dtype=self.dtype,
            memory_format=self.memory_format,
            fold=settings.fold_batchnorm,
            fuse=fuse,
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
    compiled, why_compiled = _compile(config, ranks.device, precision, planned_steps)
    cuda_graph, why_graph = _cuda_graph(settings, ranks, capturable)
    reasons = {
        "precision": why_precision,
        "kernel": why_kernel,
        "compile": why_compiled,
        "cuda_graph": why_graph,
    }
    return Runtime(settings, ranks, precision, kernel, compiled, cuda_graph, reasons)


def _keep_freed_memory() -> None:
    """PyTorch caches no CPU memory, and glibc hands large blocks back to the kernel as soon as they are free.

    Every step would then fault all its activations in again, page by page.
    """
    trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in <malloc.h>
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def _precision(wanted: str, device: torch.device) -> tuple[str, str]:
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if wanted == "bf16" and device.type == "cuda" and not native_bf16:
        raise UserError("runtime.precision=bf16 needs an Ampere GPU or a later one. Use fp16.")
    if wanted != "auto":
        return wanted, "as set"
    if native_bf16:
        return "bf16", "the hardware has it"
    if device.type == "cuda":
        return "fp16", "with loss scaling; this GPU has no bf16"
    return "fp32", "this CPU has no bf16 instructions"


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


def _compile(config: Config, device: torch.device, precision: str, steps: int) -> tuple[bool, str]:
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
    if device.type == "cuda":
        worth_it = steps >= _STEPS_WORTH_COMPILING_ON_GPU
    elif precision == "fp32":
        return False, "a CPU in fp32 spends its time in convolutions, which compiling leaves as they are"
    else:
        worth_it = steps * config.train.batch_size >= _ROWS_WORTH_COMPILING_ON_CPU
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
    if ranks.count > 1:
        return False, "capturing NCCL calls needs runtime.cuda_graph=true"
    return True, "one GPU"
