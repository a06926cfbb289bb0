"""Resolving the `runtime.*` settings against this machine, with a reason for each choice."""

import logging
import shutil
from collections.abc import Callable
from functools import partial

import torch

from cpns.configs.errors import UserError
from cpns.configs.schema import MOST_STEPS_AHEAD, TIMM_PREFIX, Config, RuntimeSettings
from cpns.engine.models.cpu_inference import is_amd
from cpns.engine.runtime.apex import apex_fused_sgd
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.runtime import Runtime, has_precision
from cpns.kernels.backend import resolve_backend
from cpns.kernels.int16_linear.api import LIBRARY as INT16_LIBRARY

log = logging.getLogger("cpns")
_STEPS_WORTH_COMPILING = 5_000  # it costs about a minute
# A chunk that is prepared ahead has about this many pixels, which fill a GPU: 256 views of ImageNet's size.
_CHUNK_PIXELS = 256 * 224**2
# At most so many views, by the kind of crop. DALI holds every photo of a chunk at its full size.
_CHUNK_VIEWS = {"pad": 2048, "resized": 256}


def resolve_runtime(
    config: Config, ranks: Ranks, planned_steps: Callable[[], int], capturable: bool = True
) -> Runtime:
    """Choose each fast path, or raise a UserError if one that the user named cannot run."""
    settings = config.runtime
    if settings.optimizer == "apex":
        apex_fused_sgd(ranks.device)
    if settings.sync_batchnorm and ranks.world_size > 1 and ranks.device.type != "cuda":
        raise UserError("runtime.sync_batchnorm=true needs GPUs: PyTorch has no SyncBatchNorm for CPUs.")
    if settings.sync_batchnorm and config.model.backbone.startswith(TIMM_PREFIX):
        raise UserError("runtime.sync_batchnorm=true would drop the activations inside timm's norm layers.")
    precision, why_precision = _precision(settings.precision, ranks.device)
    if settings.int16:
        _check_int16(config, ranks.device, precision)
    kernel, why_kernel = _loss_kernel(config, ranks.device)
    compiled, why_compiled = _compile(config, ranks.device, planned_steps)
    cuda_graph, why_graph = _cuda_graph(settings, ranks, capturable)
    reasons = {
        "precision": why_precision,
        "kernel": why_kernel,
        "compile": why_compiled,
        "cuda_graph": why_graph,
        "steps_ahead": _why_ahead(settings, ranks.device),
        "tune_timm": _why_tune_timm(settings, ranks.device, precision),
    }
    if settings.sync_batchnorm and ranks.world_size > 1 and not cuda_graph:
        log.warning(
            "Without a CUDA graph, runtime.sync_batchnorm=true waits for the CPU in every norm layer."
        )
    ahead, named = partial(steps_ahead, config, ranks), _named(config)
    image_kernels = augment_backend(config, ranks.device)
    return Runtime(
        settings, ranks, precision, kernel, image_kernels, compiled, cuda_graph, ahead, reasons, named
    )


def _named(config: Config) -> dict[str, str]:
    """Return the fast paths that the user asked for by name, each with its setting."""
    named = {}
    if config.runtime.kernels == "triton":
        named = dict.fromkeys(("kernel", "augment_kernel", "pool_kernel"), "runtime.kernels=triton")
    for path in ("compile", "cuda_graph"):
        if getattr(config.runtime, path) is True:
            named[path] = f"runtime.{path}=true"
    if config.data.loader == "dali":
        named["loader"] = "data.loader=dali"
    return named


def steps_ahead(config: Config, ranks: Ranks, views: int) -> int:
    """Return how many steps to prefetch at once in a stage with so many views. 0 turns it off."""
    if isinstance(config.runtime.steps_ahead, int):
        return config.runtime.steps_ahead
    if ranks.device.type != "cuda":
        return 0
    rows = min(_CHUNK_PIXELS // config.data.image_size**2, _CHUNK_VIEWS[config.augment.crop])
    return max(1, min(rows // (views * -(-config.train.batch_size // ranks.world_size)), MOST_STEPS_AHEAD))


def _precision(wanted: str, device: torch.device) -> tuple[str, str]:
    if wanted == "bf16" and device.type == "cuda" and not has_precision("bf16", device):
        raise UserError("runtime.precision=bf16 needs an Ampere GPU or a later one. Use fp16.")
    if wanted != "auto":
        return wanted, "as set"
    if device.type == "cuda":
        if has_precision("bf16", device):
            return "bf16", "the hardware has it"
        return "fp16", "with loss scaling; this GPU has no bf16"
    cpu = torch.cpu.get_capabilities()
    if cpu.get("amx_bf16") and torch.cpu._init_amx():  # a kernel or a sandbox may withhold AMX
        return "bf16", "this CPU has AMX"
    if not has_precision("bf16", device):
        return "fp32", "this CPU has no bf16 instructions"
    # AMD's bf16 instruction does twice the work of its fp32 one in a cycle. Intel's does not.
    if is_amd():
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


def _compile(config: Config, device: torch.device, planned_steps: Callable[[], int]) -> tuple[bool, str]:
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
    worth_it = (steps := planned_steps()) >= _STEPS_WORTH_COMPILING
    return worth_it, f"about {steps:,} steps {'repay it' if worth_it else 'are too few to repay it'}"


def _cuda_graph(settings: RuntimeSettings, ranks: Ranks, capturable: bool) -> tuple[bool, str]:
    if settings.cuda_graph is False:
        return False, "as set"
    obstacle = None
    if ranks.device.type != "cuda":
        obstacle = "no GPU"
    elif not capturable:
        obstacle = "this method's loss makes the CPU wait for the GPU"
    elif settings.optimizer != "fused":
        obstacle = "only runtime.optimizer=fused reads its learning rate from the device"
    if settings.cuda_graph is True:
        if obstacle:
            raise UserError(f"runtime.cuda_graph=true cannot run: {obstacle}.")
        return True, "as set"
    if obstacle:
        return False, obstacle
    return True, "if each stage's first replay equals its eager step"


def _why_ahead(settings: RuntimeSettings, device: torch.device) -> str:
    if settings.steps_ahead != "auto":
        return "as set"
    return "enough to fill a GPU; fewer in a stage of several views" if device.type == "cuda" else "no GPU"


def _why_tune_timm(settings: RuntimeSettings, device: torch.device, precision: str) -> str:
    if not settings.tune_timm:
        return "as set"
    if device.type != "cpu" or precision != "fp32":
        return "it serves fp32 on a CPU"
    products = "oneDNN's products, since MKL's can be slow on AMD" if is_amd() else "the usual products"
    return f"if the backbone is a frozen timm transformer, it gets small batches and {products}"


def _check_int16(config: Config, device: torch.device, precision: str) -> None:
    obstacle: str | None
    if device.type != "cpu" or precision != "fp32":
        obstacle = "it needs runtime.device=cpu and runtime.precision=fp32"
    elif not config.runtime.tune_timm:
        obstacle = "it needs runtime.tune_timm=true"
    elif not config.model.backbone.startswith(TIMM_PREFIX):
        obstacle = "it serves only timm backbones"
    else:
        obstacle = INT16_LIBRARY.obstacle
    if obstacle:
        raise UserError(f"runtime.int16=true cannot run: {obstacle}.")


def augment_backend(config: Config, device: torch.device) -> str:
    """Return the backend of the image kernels. On a CPU, Triton's interpreter is too slow for them."""
    return resolve_backend(config.runtime.kernels, device) if device.type == "cuda" else "torch"
