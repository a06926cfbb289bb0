"""Before training, compare each fast path with its plain version, and give up those that fail.

Compiled extractors and captured steps are checked when they are first used, since only then do they exist.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from cpns.configs.errors import UserError
from cpns.configs.schema import TIMM_PREFIX, Config
from cpns.engine.models.backbones import Extractor, build_extractor
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.runtime.rounding import describe_failure, reference_convolutions, require_only_rounding
from cpns.engine.runtime.runtime import Runtime
from cpns.kernels.max_pool.check import check_pool_kernel
from cpns.pipelines.decode import UnreadableImages
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.base import Loader

_PROBE_IMAGES = 2


def check_fast_paths(config: Config, runtime: Runtime, loader_name: str) -> None:
    """Check the kernels and the frozen extractors. Every rank must call it."""
    device, size = runtime.device, config.data.image_size
    _check(runtime, "compile", runtime.compile, lambda: None)  # one node may lack a compiler
    _check(runtime, "cuda_graph", runtime.cuda_graph, lambda: None)
    if config.plugin.name == "cpns":
        _check(runtime, "kernel", runtime.loss_kernel == "triton", partial(_check_loss, config, runtime))

    def check_augment() -> None:
        from cpns.kernels.augment.check import check_augment_kernel

        if loader_name != "torchvision":
            check_augment_kernel(device, size=(size, size))

    _check(runtime, "augment_kernel", runtime.augment_kernel == "triton", check_augment)
    if not (config.model._target_ or config.model.backbone.startswith(TIMM_PREFIX)):
        _check_frozen_extractors(config, runtime)


def check_dali(runtime: Runtime, name: str, loader: Loader, images: ImageSet) -> bool:
    """Check `loader` if it is DALI, and return whether it may be used. Every rank must call it."""
    _check(runtime, "loader", name == "dali", partial(loader.check, images))
    return name != "dali" or "loader" not in runtime.given_up


def _check(runtime: Runtime, path: str, is_on: bool, check: Callable[[], None]) -> None:
    """Give `path` up on all ranks if `check` raises on any, or if only some of them have it."""
    if not runtime.ranks.all_max(int(is_on))[0]:
        return
    failure = None if is_on else "it is not available"
    try:
        if is_on:
            check()
    except UnreadableImages:  # which no other path could read either
        raise
    except UserError as error:
        failure = str(error).partition("\n")[0].removesuffix(".")
    except Exception as error:  # a wrong result, or any of the ways in which a toolchain fails
        failure = describe_failure(error)
    if failure := runtime.ranks.first_failure(failure):
        runtime.give_up(path, failure)


def _check_loss(config: Config, runtime: Runtime) -> None:
    from cpns.kernels.cpns.check import check_cpns_kernel

    variant = {name: getattr(config.plugin, name) for name in ("surrogate", "hold_delta", "epsilon")}
    check_cpns_kernel(runtime.device, runtime.dtype, **variant)


def _check_frozen_extractors(config: Config, runtime: Runtime) -> None:
    """Check the frozen extractors' fast paths one at a time, so that only the faulty one is lost.

    Each of them builds on those before it.
    """
    if not runtime.fold_batchnorm:
        return
    has_stems = runtime.fuse_frozen and config.model.stem == "standard"
    extractors, images = _probes(config, 2 if has_stems else 1, runtime.device)

    def feature_maps(dtype: torch.dtype, fold: bool, fuse: bool = False, join: bool = False) -> list[Tensor]:
        stack = FrozenStack(
            extractors,
            dtype=dtype,
            memory_format=runtime.memory_format,
            fold=fold,
            fuse=fuse,
            join_stems=join,
            kernels=runtime.pool_kernel,
        )
        return list(stack.feature_maps(images))  # pooling would average a misplaced pixel away

    with reference_convolutions(exact=True):
        exact = feature_maps(torch.float32, fold=False)

    def compare(**paths: bool) -> None:
        require_only_rounding("features", feature_maps(runtime.dtype, fold=True, **paths), plain, exact)

    with reference_convolutions(exact=False):
        plain = feature_maps(runtime.dtype, fold=False)
        _check(runtime, "fold_batchnorm", True, compare)
        _check(runtime, "fuse_frozen", runtime.fuse_frozen, partial(compare, fuse=True))
        if has_stems and runtime.fuse_frozen:
            check_pool = partial(check_pool_kernel, runtime.device, runtime.dtype)
            _check(runtime, "pool_kernel", runtime.pool_kernel == "triton", check_pool)
            _check(runtime, "join_stems", runtime.join_stems, partial(compare, fuse=True, join=True))


@torch.no_grad()
def _probes(config: Config, count: int, device: torch.device) -> tuple[list[Extractor], Tensor]:
    """Return random extractors of the run's architecture, and images. The global generator is unchanged."""
    size = config.data.image_size
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        extractors = [build_extractor(config.model, size) for _ in range(count)]
        for module in nn.ModuleList(extractors).modules():
            if isinstance(module, nn.Conv2d):  # so that the image, not the biases, decides the last layer
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):  # a new one changes nothing, folded rightly or not
                assert module.running_mean is not None and module.running_var is not None
                module.weight.uniform_(0.5, 1.2)
                module.running_var.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.3)
                module.running_mean.normal_(0, 0.3)
        images = torch.randn(_PROBE_IMAGES, 3, size, size)
    return [extractor.to(device) for extractor in extractors], images.to(device)
