"""The feature cache and the feature bank."""

import numpy as np
import pytest
import torch

from cpns.configs.errors import UserError
from cpns.configs.schema import BankSettings
from cpns.engine.evaluation.features import FeatureCache, FeatureReader
from cpns.engine.methods.build import make_method
from cpns.engine.methods.der import Der
from cpns.engine.models.backbones import build_extractor
from cpns.engine.models.vit import FrozenViT
from cpns.engine.runs.data import make_loader, make_scenario
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.training.bank import FeatureBank
from cpns.pipelines.sampler import Request
from support import CPU, tiny_config


class CountingReader(FeatureReader):
    forwards = 0

    def __call__(self, extractors, images, ids, view_seeds=None, queries=None):
        self.forwards += len(extractors) * len(ids)
        self.view_seeds = view_seeds
        return super().__call__(extractors, images, ids, view_seeds, queries)


@pytest.fixture
def parts():
    config = tiny_config()
    read = CountingReader(make_loader("resident", config, CPU), resolve_runtime(config, CPU, lambda: 0), 8)
    return read, make_scenario(config).train, [build_extractor(config.model) for _ in range(2)]


def test_the_cache_runs_an_extractor_once_on_an_image_until_its_weights_change(parts):
    read, images, (first, second) = parts
    cache, ids = FeatureCache(read, images), np.array([30, 2, 11, 5, 7])
    cache([first], ids[2:])
    features = cache([first, second], ids)
    assert read.forwards == 2 * 5
    assert torch.equal(features, read([first, second], images, ids))
    next(second.buffers()).add_(1)
    read.forwards = 0
    changed = cache([first, second], ids)
    assert read.forwards == 5
    assert torch.equal(changed, read([first, second], images, ids))


def test_the_cache_keeps_an_images_query_while_the_prompts_learn(monkeypatch):
    pytest.importorskip("timm")
    vit = ("model.backbone=timm/test_vit", "model.pretrained=false", "data.image_size=32")
    config = tiny_config(*vit, "augment.crop=resized", "method=l2p", "plugin=none")
    read = FeatureReader(make_loader("torchvision", config, CPU), resolve_runtime(config, CPU, lambda: 0), 2)
    images, method, ids = make_scenario(config).train, make_method(config), np.array([30, 2, 11, 5, 7, 8])
    cache, queried, forward = FeatureCache(read, images), [], FrozenViT.forward
    cache([method.extractor], ids[2:])
    method.pool.prompts.data.neg_()
    expected = read([method.extractor], images, ids)

    def counting(vit, tokens, prompts=None):
        queried.append(len(tokens) if prompts is None else 0)
        return forward(vit, tokens, prompts=prompts)

    monkeypatch.setattr(FrozenViT, "forward", counting)
    assert torch.equal(cache([method.extractor], ids), expected)
    assert sum(queried) == 2


def make_bank(parts, ids, seed=1):
    read, images, extractors = parts
    return FeatureBank(BankSettings(3, 2, 1), read, extractors, images, ids, seed=seed, task=2)


def test_the_bank_answers_with_every_stored_view_of_the_right_image(parts):
    read, images, extractors = parts
    ids = np.array([4, 9, 17, 40])
    bank = make_bank(parts, ids[::-1])
    newest = read(extractors, images, ids, read.view_seeds)
    seeds = np.array([[2, 5], [8, 11]], dtype=np.uint64)  # all fall on the last of three slots
    assert torch.equal(bank.features[bank.draw(Request(np.array([17, 4]), seeds))], newest[[2, 0, 2, 0]])
    views = bank.features[bank.draw(Request(np.full(9, 17), np.arange(9, dtype=np.uint64)[None]))]
    assert len(views.unique(dim=0)) == 3


def test_the_bank_renews_its_oldest_view_and_follows_from_the_seed(parts):
    bank = make_bank(parts, np.arange(5))
    assert torch.equal(bank.features, make_bank(parts, np.arange(5)).features)
    assert not torch.equal(bank.features, make_bank(parts, np.arange(5), seed=2).features)
    renewed = []
    for _ in range(8):
        before = bank.features.clone()
        bank.age()
        renewed.append((bank.features != before).view(3, -1).any(1).nonzero().flatten().tolist())
    assert renewed == [[], [0], [], [1], [], [2], [], [0]]


def test_a_method_that_needs_the_same_view_refuses_the_bank(monkeypatch):
    monkeypatch.setattr(Der, "accepts_bank", False)
    with pytest.raises(UserError, match="very same view"):
        make_method(tiny_config("bank.views=4"))
