"""Working ahead gives each step the inputs that it would have made for itself."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch

from cpns.configs.compose import load_config
from cpns.engine.models.backbones import build_extractor
from cpns.engine.runs.data import make_loader
from cpns.engine.runtime.choices import resolve_runtime, steps_ahead
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.training.prefetch import Prefetcher
from cpns.pipelines.index import ImageSet
from cpns.pipelines.sampler import StageSampler, rank_slice
from support import GPU, pooled, tiny_config

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
IMAGES = ImageSet(
    np.arange(90), pixels=np.random.default_rng(0).integers(256, size=(90, 8, 8, 3), dtype=np.uint8)
)


@pytest.mark.parametrize("loader_name", ["resident", "dali"])
@pytest.mark.parametrize("seed", range(12))
def test_any_chunk_gives_each_step_its_own_views_labels_and_features(seed, loader_name):
    if loader_name == "dali":
        pytest.importorskip("nvidia.dali")
    draw, config = random.Random(seed), tiny_config()
    count, views, ahead = draw.randint(1, 3), draw.randint(1, 2), draw.choice([1, 2, 3, 8, 16])
    ranks = Ranks(DEVICE, draw.randrange(count), count)
    sizes = {"batch_size": draw.choice([6, 16, 25, 128]), "min_tail": draw.choice([0, 12])}
    config.train.batch_size, config.train.min_tail = sizes.values()
    config.runtime.steps_ahead, config.eval.batch_size = ahead, 1
    plan = StageSampler(
        np.arange(draw.randint(3, 90)), seed=1, task=0, stage=0, epochs=3, views=views, ranks=count, **sizes
    )
    runtime, first = resolve_runtime(config, ranks, lambda: 0), draw.randrange(plan.steps)
    extractors = [build_extractor(config.model).to(DEVICE).eval() for _ in range(2)]
    with closing(make_loader(loader_name, config, ranks)) as loader:
        feed = Prefetcher(plan, loader, IMAGES, runtime.freeze(extractors), runtime)
        whole, resumed = list(feed.starting_at(0)), list(feed.starting_at(first))
        for fed, batch in zip(whole, plan, strict=True):
            assert (
                fed.request.ids.tolist() == batch.ids[rank_slice(len(batch.ids), ranks.rank, count)].tolist()
            )
            (alone,) = loader.batches(IMAGES, [feed.rank_request(batch)])
            assert torch.equal(fed.pixels, alone) and fed.labels.tolist() == batch.ids.tolist()
            expected = torch.cat([pooled(extractor, alone) for extractor in extractors], dim=1)
            tolerance = 1e-2 if DEVICE.type == "cuda" else 1e-5  # a GPU's convolutions are TF32
            torch.testing.assert_close(fed.features, [expected], rtol=tolerance, atol=tolerance)
    for fed, unbroken in zip(resumed, whole[first:], strict=True):
        assert torch.equal(fed.pixels, unbroken.pixels) and torch.equal(*fed.features, *unbroken.features)


def test_chunks_are_counted_from_the_stages_start_and_end_with_it():
    config, ranks, requested = tiny_config("runtime.steps_ahead=4"), Ranks(DEVICE), []
    plan = StageSampler(np.arange(80), seed=1, task=0, stage=0, epochs=2, views=1, batch_size=16, ranks=1)
    runtime = resolve_runtime(config, ranks, lambda: 0)
    with closing(make_loader("resident", config, ranks)) as loader:
        batches = loader.batches
        loader.batches = lambda images, requests: batches(
            images, (requested.append(r) or r for r in requests)
        )
        assert len(list(Prefetcher(plan, loader, IMAGES, runtime.freeze([]), runtime).starting_at(6))) == 4
    ids = [batch.ids.tolist() for batch in plan]
    assert [request.ids.tolist() for request in requested] == [
        [*ids[4], *ids[5], *ids[6], *ids[7]],
        ids[8] + ids[9],
    ]


def test_auto_fills_a_gpu_and_leaves_a_cpu_alone():
    imagenet, cifar = (load_config([f"+exp={name}_tagfex_cpns"]) for name in ("imagenet1k", "cifar100"))
    eight = Ranks(GPU.device, 0, 8)
    assert [steps_ahead(imagenet, ranks, views=2) for ranks in (GPU, eight)] == [1, 8]
    assert [steps_ahead(cifar, ranks, views=2) for ranks in (GPU, eight, Ranks(torch.device("cpu")))] == [
        8,
        16,
        0,
    ]
