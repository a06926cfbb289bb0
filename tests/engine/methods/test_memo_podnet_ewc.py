"""MEMO, PODNet and EWC against their formulas, written out again in float64."""

import math
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from cpns.configs.errors import UserError
from cpns.engine import api, load
from cpns.engine.methods.build import make_method
from cpns.engine.methods.probe import synthetic_data
from cpns.engine.models.backbones import build_extractor
from cpns.engine.models.blocks import InnerMaps
from cpns.pipelines.scenario import Task
from support import (
    Recording,
    assert_step_matches,
    checkpoint_of,
    make_step,
    random_images,
    same_weights,
    tiny_config,
    train,
)

LABELS, LAST_TASK = torch.tensor([0, 6, 3, 7, 5, 4]), Task(2, 5, 8)
IMAGES = random_images(6, dtype=torch.float64)
BACKBONES = {
    "resnet18": ([64, 128, 256, 512], [32, 16, 8, 4]),
    "resnet32": ([16, 32, 64], [32, 16, 8]),
    "resnet9": (None, [16, 8, 4]),
    "convnet": ([8, 16], [16, 8]),
}


def on_backbone(name):
    widths = () if name == "convnet" else ("model.widths=null", "model.strides=null")
    return f"model.backbone={name}", *widths, *(["model.stem=small"] if name == "resnet18" else [])


def step_of(name, *settings, **options):
    method, step = make_step(f"method={name}", "plugin=none", *settings, double=True, **options)
    return method, step, deepcopy(method)


@pytest.mark.parametrize("name", BACKBONES)
def test_inner_maps_are_the_ends_of_a_backbones_stages(name):
    extractor = build_extractor(tiny_config(*on_backbone(name)).model).eval()
    images, (widths, sides) = torch.randn(1, 3, 32, 32), BACKBONES[name]
    maps = InnerMaps(extractor)(images)
    assert [each.shape[2] for each in maps] == sides and torch.equal(maps[-1], extractor(images))
    assert widths is None or [each.shape[1] for each in maps] == widths


@pytest.mark.parametrize("name", ["memo", "podnet"])
def test_a_backbone_of_one_block_is_refused_when_the_method_is_built(name):
    with pytest.raises(UserError, match="needs a backbone of several blocks"):
        make_method(tiny_config(f"method={name}", "plugin=none", "model.widths=[8]", "model.strides=[1]"))


@pytest.mark.parametrize("train_trunk", [True, False])
def test_memo_reads_one_trunk_through_every_top(train_trunk):
    method, step, twin = step_of("memo", f"method.train_trunk={train_trunk}")
    trunk = twin.extractors[0].trunk
    assert (trunk.training, [each.top.training for each in twin.extractors]) == (train_trunk, [0, 0, 1])
    shared = trunk(IMAGES)
    features = [each.top(shared).mean((2, 3)) for each in twin.extractors]
    terms = {
        "classification": F.cross_entropy(twin.head(torch.cat(features, 1)), LABELS),
        "auxiliary": F.cross_entropy(twin.aux_head(features[2]), torch.tensor([0, 2, 0, 3, 1, 0])),
    }
    assert_step_matches(method, step, IMAGES, LABELS, twin, terms, sum(terms.values()))
    assert same_weights(method.extractors[1].top.state_dict(), twin.extractors[1].top.state_dict())
    assert same_weights(method.extractors[0].trunk.state_dict(), trunk.state_dict()) != train_trunk


def passes_over_pixels(work):
    with Recording() as recording:
        work()
    convolutions = (args for op, args, *_ in recording.calls if op is torch.ops.aten.convolution.default)
    return sum(args[0].shape[1] == 3 for args in convolutions)


@pytest.mark.parametrize("train_trunk", [True, False])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_the_trunk_runs_once_in_each_stage_of_cpns_and_in_inference(train_trunk, stage):
    method, step = make_step("method=memo", f"method.train_trunk={train_trunk}", stage=stage)
    assert passes_over_pixels(lambda: step(IMAGES.float(), LABELS)) == 1
    assert passes_over_pixels(lambda: method.classifier()(IMAGES.float())) == 1


def test_a_frozen_trunk_is_stored_once_and_works_with_the_bank(tmp_path):
    settings = ("method=memo", "plugin=none", "method.train_trunk=false", "run.keep_tasks=true")
    train(tmp_path, *settings, "bank.views=2")
    stored = checkpoint_of(tmp_path)["model"]
    assert len({stored[f"extractors.{task}.layers.0.0.0.conv.weight"].data_ptr() for task in range(3)}) == 1
    first, last = load(tmp_path, task=1), load(tmp_path)
    assert same_weights(first.extractors[0].state_dict(), last.extractors[0].state_dict())
    # The stage is so short that the new top's statistics are measured anew, over four batches at most.
    assert last.extractors[2].top[0].norm.num_batches_tracked == 3
    with pytest.raises(UserError, match="cannot use the feature bank"):
        make_method(tiny_config("method=memo", "bank.views=2"))


def pod_embedding(feature_map):
    by_row, by_column = (torch.einsum(f"bchw,bchw->bc{side}", feature_map, feature_map) for side in "hw")
    return F.normalize(torch.cat([by_row.flatten(1), by_column.flatten(1)], 1))


@pytest.mark.parametrize("stage", [0, 1])
def test_podnet_distils_pooled_maps_under_a_head_of_proxies(stage):
    method, step, twin = step_of("podnet", "method.proxies=3", stage=stage)
    (inner, last), (old_inner, old_last) = (
        (middle := net.layers[:2](IMAGES), net.layers[2:](middle)) for net in (twin.extractor, twin.teacher)
    )
    features, proxies = last.mean((2, 3)), torch.cat([twin.head.old, twin.head.new]).view(8, 3, -1)
    cosines = F.cosine_similarity(features[:, None, None], proxies, dim=3)
    logits = twin.head.scale * (cosines.exp() * cosines).sum(2) / cosines.exp().sum(2)
    true = logits[range(6), LABELS]
    denominator = logits.exp().sum(1) - true.exp() + logits.amax(1).exp()
    pairs = ((inner, old_inner), (last, old_last))
    terms = {
        "classification": (denominator.log() - true).mean(),
        "spatial": sum((pod_embedding(a) - pod_embedding(b)).norm(dim=1).mean() for a, b in pairs) / 2,
        "flat": 1 - F.cosine_similarity(features, old_last.mean((2, 3))).mean(),
    }
    total = terms["classification"] + math.sqrt(8 / 3) * (5 * terms["spatial"] + terms["flat"])
    assert last.min() < 0
    assert_step_matches(method, step, IMAGES, LABELS, twin, terms, total)
    assert torch.equal(method.head.old, twin.head.old)


def by_weight(method, vector):
    """Cut one of EWC's vectors into the extractor's weights, the head's rows and its biases."""
    weights = list(method.extractor.parameters())
    *parts, head = vector.tensor_split(torch.tensor([each.numel() for each in weights]).cumsum(0))
    head = head.view(-1, method.extractor.width + 1)
    return [
        *(part.view(each.shape) for part, each in zip(parts, weights, strict=True)),
        head[:, :-1],
        head[:, -1],
    ]


def test_ewc_holds_each_old_weight_by_its_importance():
    method, step, twin = step_of("ewc")
    labels, weights = LABELS.clamp(min=5), [*twin.extractor.parameters(), *twin.head.parameters()]
    parts = zip(weights, by_weight(twin, twin.anchor), by_weight(twin, twin.importance), strict=True)
    terms = {
        "classification": F.cross_entropy(twin.classifier()(IMAGES)[:, 5:], labels - 5),
        "consolidation": sum(
            (held[: len(old)] * (now[: len(old)] - old) ** 2).sum() for now, old, held in parts
        )
        / 2,
    }
    total = terms["classification"] + 1000 * terms["consolidation"]
    assert_step_matches(method, step, IMAGES, labels, twin, terms, total)


def test_ewc_averages_capped_squared_gradients_and_anchors_the_next_task():
    method, _, twin = step_of("ewc", "method.max_importance=0.01")
    labels = LABELS.clamp(min=5)
    with torch.no_grad():
        method.stages(LAST_TASK)[0].conclude(synthetic_data(method, LAST_TASK, IMAGES, labels))
    assert same_weights(method.extractor.state_dict(), twin.extractor.state_dict())
    weights = [*twin.extractor.parameters(), *twin.head.parameters()]
    gradients = torch.autograd.grad(F.cross_entropy(twin.train().classifier()(IMAGES), labels), weights)
    expected = [gradient.square().clamp(max=0.01) for gradient in gradients]
    assert 0 < (expected[0] == 0.01).sum() < expected[0].numel()
    for index, (fisher, old) in enumerate(zip(expected, by_weight(twin, twin.importance), strict=True)):
        rows = slice(5 if index >= len(weights) - 2 else None)
        fisher[rows] = 5 / 8 * old[rows] + 3 / 8 * fisher[rows]
    torch.testing.assert_close(by_weight(method, method.importance), expected)
    method.grow(Task(3, 8, 10))
    torch.testing.assert_close(by_weight(method, method.anchor), weights)
    assert not by_weight(method, method.importance)[-2][8:].any()


@pytest.mark.slow
@pytest.mark.parametrize("pair", ["memo cpns", "podnet none"])
def test_branches_and_inner_maps_compile_and_run_in_bf16(tmp_path, monkeypatch, pair):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    choices = (f"{group}={name}" for group, name in zip(("method", "plugin"), pair.split(), strict=True))
    used = train(tmp_path, *choices, "runtime.compile=true", "runtime.precision=bf16")["runtime"]
    assert (used["compile"], used["given_up"]) == (True, {})


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["resnet18", "resnet32", "resnet9"])
@pytest.mark.parametrize("name", ["memo", "podnet", "ewc"])
def test_each_trains_on_each_backbone(tmp_path, name, backbone):
    short = ("scenario.max_tasks=2", "train.max_steps=1", "data.validation=0.05", "run.keep_images=false")
    results = train(tmp_path, f"method={name}", "plugin=none", *on_backbone(backbone), *short)
    assert len(results["accuracy"]) == 2 and load(tmp_path)(IMAGES.float()).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "convolutions"), [("memo", 4), ("podnet", 2), ("ewc", 2)])
def test_each_exports_with_no_convolution_twice(tmp_path, name, convolutions):
    onnx = pytest.importorskip("onnx")
    train(tmp_path / "run", f"method={name}", "plugin=none")
    assert api.export(tmp_path / "run", tmp_path / "model.onnx")["difference"] < 1e-4
    assert (
        sum(node.op_type == "Conv" for node in onnx.load(tmp_path / "model.onnx").graph.node) == convolutions
    )
