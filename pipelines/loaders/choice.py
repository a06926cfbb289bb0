"""The choice among the three loaders."""

import importlib
import logging

import torch

from cpns.configs.errors import UserError
from cpns.kernels.augment.api import MAX_SIDE
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.decode import require_size
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader

log = logging.getLogger("cpns")


def _why_dali_cannot_run() -> str | None:
    try:
        importlib.import_module("nvidia.dali")
    except ModuleNotFoundError:
        return "DALI is not installed"
    except (ImportError, OSError, RuntimeError) as error:
        return f"DALI does not load ({error})"
    return None


def _require_usable(name: str, policy: Policy) -> None:
    if name == "resident" and policy.crop != "pad":
        raise UserError(
            "data.loader=resident keeps small images of one size on the device, and cannot make "
            "resized crops. Set data.loader to auto, dali or torchvision."
        )
    if name != "torchvision" and policy.size > MAX_SIDE:
        raise UserError(f"data.loader={name} makes views of up to {MAX_SIDE:,} pixels. Set data.loader=auto.")
    if name == "dali" and (obstacle := _why_dali_cannot_run()):
        raise UserError(
            f"data.loader=dali cannot run: {obstacle}. Install nvidia-dali-cuda130 (nvidia-dali-cuda120 "
            "for CUDA 12), or set data.loader=torchvision."
        )


def choose_loader(name: str, policy: Policy, images: ImageSet, device: torch.device) -> tuple[str, str]:
    """Return the loader that `name` stands for on this machine, and the reason, for the log."""
    if policy.crop == "pad" and images.pixels is not None and not images.fit:
        require_size(images, 0, images.pixels.shape[1:3], policy.size)
    if name != "auto":
        _require_usable(name, policy)
        return name, "named by data.loader"
    if policy.size > MAX_SIDE:
        return "torchvision", f"the others make views of up to {MAX_SIDE:,} pixels"
    if policy.crop == "pad":
        megabytes = len(images) * policy.size**2 * 3 / 1e6
        return "resident", f"small images of one size, {megabytes:.1f} MB in all"
    if torch.device(device).type != "cuda":
        return "torchvision", "resized crops, and no GPU to make them on"
    if obstacle := _why_dali_cannot_run():
        log.warning(
            "Pillow will decode the images, and may leave the GPU waiting: %s. To decode on the GPU, install "
            "nvidia-dali-cuda130 (nvidia-dali-cuda120 for CUDA 12).",
            obstacle,
        )
        return "torchvision", obstacle
    return "dali", "decodes and crops on the GPU"


def open_loader(
    name: str, policy: Policy, device: torch.device, *, max_batch: int, workers: int, backend: str = "auto"
) -> Loader:
    """Build the loader that `choose_loader` named, for requests of up to `max_batch` images."""
    _require_usable(name, policy)
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if name == "resident":
        from cpns.pipelines.loaders.resident import ResidentLoader

        return ResidentLoader(policy, device, max_batch, backend)
    if name == "dali":
        from cpns.pipelines.loaders.dali import DaliLoader

        return DaliLoader(policy, device, max_batch, workers, backend)
    from cpns.pipelines.loaders.torchvision import TorchvisionLoader

    return TorchvisionLoader(policy, device, max_batch, workers)
