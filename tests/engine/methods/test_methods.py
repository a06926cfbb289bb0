"""DER and TagFex against their definitions, written out row by row in float64."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from cpns.pipelines.scenario import split_into_tasks
from support import (
    assert_step_matches,
    grown_method,
    make_step,
    pooled,
    random_images,
    same_weights,
    tiny_config,
)

OLD, SEEN = 5, 8
MIXED, ALL_OLD, ALL_NEW = [0, 6, 3, 7, 5, 4], [0, 1, 2, 3, 4, 0], [5, 6, 7, 5, 6, 7]


def der_terms(model, images, labels, new_map):
    with torch.no_grad():
        frozen = [pooled(extractor.eval(), images) for extractor in model.extractors[:-1]]
    new = new_map.mean((2, 3))
    logits = model.head(torch.cat([*frozen, new], 1))
    aux_labels = torch.tensor([0 if label < OLD else label - OLD + 1 for label in labels])
    terms = {"classification": F.cross_entropy(logits, labels)}
    return terms | {"auxiliary": F.cross_entropy(model.aux_head(new), aux_labels)}, logits


def contrastive(first, second):
    rows, total = len(first), 0
    for i in range(rows):
        similarity = [F.cosine_similarity(first[i], second[j], dim=0) / 0.2 for j in range(rows)]
        others = sum(similarity[j].exp() for j in range(rows) if j != i)
        total += others.log() - similarity[(i + rows // 2) % rows]
    return total / rows


def merged(attention, specific_map, agnostic_map):
    specific = attention.specific.norm(specific_map.flatten(1).T)
    agnostic = attention.agnostic.norm(agnostic_map.detach().flatten(1).T)
    queries = specific @ attention.query
    keys = torch.cat([agnostic @ attention.agnostic.key, specific @ attention.specific.key])
    values = torch.cat([agnostic @ attention.agnostic.value, specific @ attention.specific.value])
    heads = zip(queries.chunk(8, 1), keys.chunk(8, 1), values.chunk(8, 1), strict=True)
    return torch.cat([(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in heads], 1).mean(0)


def tagfex_terms(model, images, labels):
    new_map, agnostic_map = model.extractors[-1](images), model.agnostic(images)
    terms, logits = der_terms(model, images, labels, new_map)
    agnostic = agnostic_map.mean((2, 3))
    terms["contrastive"] = contrastive(model.projector(agnostic), model.projector(agnostic))
    teacher = model.old_projector(pooled(model.old_agnostic.eval(), images))
    terms["predictive"] = contrastive(model.old_projector(model.predictor(agnostic)), teacher)
    terms["merge"] = terms["transfer"] = torch.zeros(())
    if new_rows := [row for row, label in enumerate(labels) if label >= OLD]:
        merge = torch.stack(
            [model.merge_head(merged(model.attention, new_map[r], agnostic_map[r])) for r in new_rows]
        )
        terms["merge"] = F.cross_entropy(merge, labels[new_rows] - OLD)
        if terms["merge"] < terms["classification"]:
            p, q = (merge.detach() / 2).softmax(1), (logits[new_rows, OLD:] / 2).softmax(1)
            terms["transfer"] = (p * (p / q).log()).sum(1).mean()
    return terms


def test_der_step():
    method, step = make_step("method=der", "plugin=none", double=True)
    twin, images, labels = deepcopy(method), random_images(6, dtype=torch.float64), torch.tensor(MIXED)
    terms, _ = der_terms(twin, images, labels, twin.extractors[-1](images))
    assert_step_matches(method, step, images, labels, twin, terms, sum(terms.values()))


def test_der_kd_step():
    method, step = make_step("method=der_kd", "plugin=none", "method.temperature=3", double=True)
    method.head.weight.data.normal_()  # so that it has moved away from its teacher
    twin, images, labels = deepcopy(method), random_images(6, dtype=torch.float64), torch.tensor(MIXED)
    terms, logits = der_terms(twin, images, labels, twin.extractors[-1](images))
    with torch.no_grad():
        targets = twin.teacher_head(torch.cat([pooled(each, images) for each in twin.extractors[:-1]], 1))
    p, q = (targets / 3).softmax(1), (logits[:, :OLD] / 3).softmax(1)
    terms["distillation"] = (p * (p / q).log()).sum(1).mean()
    total = terms["classification"] + terms["auxiliary"] + 2 * terms["distillation"]
    assert_step_matches(method, step, images, labels, twin, terms, total)
    assert same_weights(method.teacher_head.state_dict(), twin.teacher_head.state_dict())


@pytest.mark.parametrize(
    ("labels", "merge_bias", "gate_open"),
    [(MIXED, 0, True), (MIXED, 30, False), (ALL_OLD, 0, False), (ALL_NEW, 0, True)],
)
def test_tagfex_step(labels, merge_bias, gate_open):
    method, step = make_step("plugin=none", double=True)
    method.merge_head.bias.data[0] = merge_bias
    twin, images, labels = deepcopy(method), random_images(12, dtype=torch.float64), torch.tensor(labels)
    terms = tagfex_terms(twin, images, labels.repeat(2))
    assert (terms["transfer"] > 0) == gate_open
    alpha = OLD / SEEN
    total = terms["classification"] + 2 * terms["auxiliary"] + terms["merge"] + terms["transfer"]
    total = total + (1 - alpha) * terms["contrastive"] + 2 * alpha * terms["predictive"]
    assert_step_matches(method, step, images, labels, twin, terms, total)


def before_and_after_growing(name):
    *earlier, last = split_into_tasks(8, None, [3, 2, 3])
    method = grown_method(tiny_config(f"method={name}", "plugin=none"), earlier)
    before = deepcopy(method)
    method.grow(last)
    assert torch.equal(method.head.weight[:5, :32], before.head.weight)
    assert torch.equal(method.head.bias, torch.cat([before.head.bias, torch.zeros(3)]))
    assert (method.head.weight.shape, method.aux_head.weight.shape) == ((8, 48), (4, 16))
    assert same_weights(method.extractors[1].state_dict(), before.extractors[1].state_dict())
    return before, method


def test_der_starts_a_task_from_a_copy_of_its_last_extractor():
    before, after = before_and_after_growing("der")
    assert same_weights(after.newest.state_dict(), before.newest.state_dict())
    assert after.head.weight[:5, 32:].all()


def test_the_teacher_of_der_kd_is_the_previous_head_and_shares_no_weight_with_the_new_one():
    before, after = before_and_after_growing("der_kd")
    after.head.weight.data.zero_()
    assert same_weights(after.teacher_head.state_dict(), before.head.state_dict())


def test_tagfex_starts_a_task_from_a_blend_with_fresh_statistics():
    before, after = before_and_after_growing("tagfex")
    blend = zip(
        *(module.parameters() for module in (after.newest, before.newest, before.agnostic)), strict=True
    )
    for new, last, agnostic in blend:
        torch.testing.assert_close(new, 0.95 * last + 0.05 * agnostic)
    for norm in (module for module in after.newest.modules() if isinstance(module, nn.BatchNorm2d)):
        assert not norm.running_mean.any()
        assert (norm.running_var == 1).all()
    assert not after.head.weight[:5, 32:].any()
    for now, then in (
        ("old_agnostic", "agnostic"),
        ("old_projector", "projector"),
        ("predictor", "predictor"),
    ):
        assert same_weights(getattr(after, now).state_dict(), getattr(before, then).state_dict())
    assert not torch.equal(after.attention.query, before.attention.query)
