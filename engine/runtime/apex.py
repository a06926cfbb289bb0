"""NVIDIA apex's optimiser, where it is installed."""

import torch

from cpns.configs.errors import UserError


def apex_fused_sgd(device: torch.device) -> type[torch.optim.Optimizer]:
    try:
        import amp_C  # noqa: F401  (a Python-only apex imports, and fails only when FusedSGD is built)
        from apex.optimizers import FusedSGD
    except ImportError as error:
        raise UserError(
            "runtime.optimizer=apex needs NVIDIA's apex with its CUDA extensions, built from "
            "github.com/NVIDIA/apex or from an NGC container. PyPI's `apex` is an unrelated package. "
            "runtime.optimizer=fused needs nothing more."
        ) from error
    if device.type != "cuda":
        raise UserError("runtime.optimizer=apex needs a GPU. Use runtime.optimizer=fused.")
    return FusedSGD
