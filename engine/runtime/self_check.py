"""Before training: each fast path against its reference, on this hardware, which we may never have seen."""

from cpns.configs.errors import UserError
from cpns.configs.schema import Config
from cpns.engine.runtime.choices import augment_backend
from cpns.engine.runtime.runtime import Runtime
from cpns.kernels.max_pool.check import check_pool_kernel
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader


def check_fast_paths(config: Config, runtime: Runtime, name: str, loader: Loader, images: ImageSet) -> None:
    """`name` is the loader's."""
    try:
        if runtime.loss_kernel == "triton" and config.plugin.name == "cpns":
            from cpns.kernels.cpns.check import check_cpns_kernel

            variant = {name: getattr(config.plugin, name) for name in ("surrogate", "hold_delta", "epsilon")}
            check_cpns_kernel(runtime.device, runtime.dtype, **variant)
        if augment_backend(config, runtime.device) == "triton" and name != "torchvision":
            from cpns.kernels.augment.check import check_augment_kernel

            check_augment_kernel(runtime.device, size=(config.data.image_size, config.data.image_size))
        if augment_backend(config, runtime.device) == "triton" and config.model.stem == "standard":
            check_pool_kernel(runtime.device, runtime.dtype)
    except Exception as error:  # a wrong result, or any of the ways in which Triton's toolchain fails
        raise UserError(
            "A kernel failed its start-up check. Set runtime.kernels=torch, and if Triton cannot compile "
            f"on this machine, runtime.compile=false too.\n{error}"
        ) from error
    loader.check(images)
