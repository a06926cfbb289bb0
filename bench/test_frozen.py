"""The frozen stack, and the alternative of one network with grouped convolutions."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from cpns.engine.models import fused
from cpns.engine.models.backbones import build_extractor
from cpns.engine.models.frozen import fold_batchnorm
from cpns.engine.models.pruning import add_masks, compact
from workloads import BATCH, DEVICE, configure, forward_flops, random_images, replayed

ROWS = BATCH["cifar100"]


def measure_stack(measure, runtime, config, extractors, count, rows=ROWS, profile=False):
    """The arithmetic is that of `count` whole extractors."""
    stack, images = runtime.freeze(extractors), random_images(config, rows)
    flops = count * rows * forward_flops(config)
    work = partial(stack, images, runtime.forward(full_batch=True))
    work = replayed(work) if runtime.cuda_graph else work
    measure(work, items=rows, flops=flops, runtime=runtime, profile=profile)


@pytest.mark.parametrize(("path", "count"), [("plain", 9), *(("fast", count) for count in range(1, 10))])
def test_frozen_stack(measure, path, count):
    config, runtime = configure("cifar100", f"runtime={path}")
    extractors = [build_extractor(config.model).to(DEVICE) for _ in range(count)]
    measure_stack(measure, runtime, config, extractors, count)


@pytest.mark.parametrize("count", [9])
def test_pruned_stack(measure, count):
    config, runtime = configure("cifar100", "method=tagfex_p")
    masked = [add_masks(build_extractor(config.model), config.method.prune_rate) for _ in range(count)]
    measure_stack(measure, runtime, config, [compact(extractor).to(DEVICE) for extractor in masked], count=0)


@pytest.mark.parametrize("count", [9])
def test_grouped_stack(measure, count):
    config, runtime = configure("cifar100")
    single = build_extractor(config.model).eval()
    fold_batchnorm(single)
    grouped = deepcopy(single)
    for conv in (module for module in grouped.modules() if isinstance(module, nn.Conv2d)):
        conv.groups = 1 if conv.in_channels == 3 else count  # all the stems read the same image
        conv.weight = nn.Parameter(conv.weight.repeat(count, 1, 1, 1))
        conv.bias = nn.Parameter(conv.bias.repeat(count))
    image = torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(grouped(image), single(image).repeat(1, count, 1, 1), rtol=1e-3, atol=1e-4)
    measure_stack(measure, runtime, config, [grouped.to(DEVICE)], count)


@pytest.mark.parametrize("together", [0, 1, 4, 10])
def test_stems_at_imagenet_shape(measure, monkeypatch, together):
    """Ten extractors on a chunk. With 0 each stem is cuDNN's 7 × 7 convolution and PyTorch's pooling."""
    monkeypatch.setattr(
        fused, *(("MOST_SHARED_STEMS", together) if together else ("_standard_stem", lambda _: None))
    )
    config, runtime = configure("imagenet1k")
    extractors = [build_extractor(config.model).to(DEVICE) for _ in range(10)]
    measure_stack(
        measure, runtime, config, extractors, 10, rows=2 * BATCH["imagenet1k"], profile=together == 4
    )
