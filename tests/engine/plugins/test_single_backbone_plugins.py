"""GeoDL, CwD, CSCCT and CafeBoost against their definitions, row by row in float64."""

from itertools import product

import numpy as np
import pytest
import torch
from single_backbone import ALL_NEW, ALL_OLD, LESS_FORGET_WEIGHT, MIXED, OLD, Case, cosine, kl
from torch.nn import functional as F

from cpns.engine.methods.build import make_method
from cpns.engine.plugins.cafeboost import Debias
from cpns.engine.plugins.cwd import decorrelation
from cpns.engine.plugins.geodl import geodesic_kernel
from cpns.engine.runs.data import make_scenario
from support import (
    checkpoint_of,
    pooled,
    results_of,
    tiny_config,
    train,
)


def integrated_kernel(teacher, student):
    """The mean of the projections along the geodesic, taken by its exponential map and the midpoint rule."""
    start, end = (
        np.linalg.svd((rows - rows.mean(1, keepdims=True)).T)[0][:, : min(rows.shape) - 2]
        for rows in (F.normalize(each.detach()).numpy() for each in (teacher, student))
    )
    left, tangents, right = np.linalg.svd(end @ np.linalg.inv(start.T @ end) - start, full_matrices=False)
    angles = np.arctan(tangents)
    paths = [
        start @ right.T * np.cos(at * angles) + left * np.sin(at * angles)
        for at in np.arange(0.5, 4000) / 4000
    ]
    return torch.from_numpy(np.mean([path @ path.T for path in paths], axis=0))


@pytest.mark.parametrize(
    ("rows", "width", "change"), [(6, 16, 1), (12, 16, 1), (30, 8, 1), (6, 16, 0), (6, 16, 1e-6)]
)
def test_the_geodesic_kernel_is_its_integral(rows, width, change):
    teacher, noise = torch.randn(
        2, rows, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    student = teacher + change * noise
    kernel = geodesic_kernel(F.normalize(teacher), F.normalize(student))
    torch.testing.assert_close(kernel, integrated_kernel(teacher, student), rtol=0, atol=1e-5)
    assert kernel.trace() == pytest.approx(min(rows, width) - 2)
    assert torch.linalg.eigvalsh(kernel).min() > -1e-9
    torch.testing.assert_close(kernel, kernel.T)


@pytest.mark.parametrize(("form", "replaces"), [("cosine", True), ("quadratic", False)])
def test_geodl_step(form, replaces):
    case = Case("lucir", "geodl", f"plugin.form={form}", f"plugin.replace_less_forget={replaces}")
    kernel, terms = integrated_kernel(case.old_features, case.features), case.lucir_terms()
    per_row = [
        1 - f @ kernel @ g / (f @ kernel @ f * (g @ kernel @ g)).sqrt()
        if form == "cosine"
        else (f - g) @ kernel @ (f - g)
        for f, g in zip(F.normalize(case.features), F.normalize(case.old_features), strict=True)
    ]
    terms["geodesic"] = sum(per_row) / 6
    if replaces:
        del terms["less_forget"]
    case.check(terms, less_forget=LESS_FORGET_WEIGHT, geodesic=LESS_FORGET_WEIGHT if replaces else 1)


def test_geodl_falls_back_on_lucirs_term_for_two_rows():
    case = Case("lucir", "geodl", labels=[0, 6])
    terms = case.lucir_terms()
    terms["geodesic"] = terms.pop("less_forget")
    case.check(terms, geodesic=LESS_FORGET_WEIGHT)


@pytest.mark.parametrize("labels", [[0, 1, 0, 2, 0, 1], [0, 1, 2, 3, 4, 5]])
def test_cwd_step(labels):
    case = Case("lucir", "cwd", labels=labels, sizes=(8,))
    total, rows = torch.zeros(()), 0
    for label in {label for label in labels if labels.count(label) > 1}:
        members = F.normalize(case.features)[case.labels == label]
        z = (members - members.mean(0)) / (members.var(0) + 1e-8).sqrt()
        total = total + (z.T @ z)[~torch.eye(16, dtype=torch.bool)].square().sum() / (16 * 15)
        rows += len(members)
    case.check(case.lucir_terms() | {"decorrelation": total / max(rows, 1)}, decorrelation=0.5)


def test_cwd_gives_a_class_of_two_rows_a_loss_of_one_even_under_autocast():
    features = F.normalize(torch.randn(2, 512, generator=torch.Generator().manual_seed(0)))
    with torch.autocast("cpu", torch.bfloat16):
        assert 2 * decorrelation(features, torch.tensor([3, 3])) == pytest.approx(1, abs=0.02)


def test_cwd_leaves_later_tasks_to_lucir():
    case = Case("lucir", "cwd")
    case.check(case.lucir_terms(), less_forget=LESS_FORGET_WEIGHT)


@pytest.mark.parametrize("labels", [MIXED, ALL_OLD, ALL_NEW])
def test_cscct_step(labels):
    case = Case("lucir", "cscct", labels=labels)
    f, g, terms = case.features, case.old_features, case.lucir_terms()
    signed = [
        (1 if labels[i] == labels[j] else -1) * (1 - cosine(f[i], g[j]))
        for i, j in product(range(6), repeat=2)
    ]
    old, new = ([i for i in range(6) if (labels[i] < OLD) == is_old] for is_old in (True, False))

    def likeness(rows, i):
        return torch.stack([cosine(rows[i], rows[j]) / 2 for j in old]).softmax(0)

    terms["clustering"], terms["transfer"] = sum(signed) / 36, torch.zeros(())
    if old and new:
        terms["transfer"] = 4 / len(new) / len(old) * sum(kl(likeness(g, i), likeness(f, i)) for i in new)
    case.check(terms, less_forget=LESS_FORGET_WEIGHT, clustering=3, transfer=1.5)


def debiased(module, features):
    (query, key), (from_features, from_context) = module.attention, module.mixing
    rows = []
    for f in features:
        odds = [
            p * (query(f) @ key(d) / 16**0.5).exp()
            for p, d in zip(module.prior, module.dictionary, strict=True)
        ]
        rows.append(
            f
            + from_features(f)
            + from_context(sum(o / sum(odds) * d for o, d in zip(odds, module.dictionary, strict=True)))
        )
    return torch.stack(rows)


def given_the_newest_task(module, features):
    from_features, from_context = module.mixing
    return features + from_features(features) + from_context(module.dictionary[-1])


@pytest.mark.parametrize(("conditioned", "on_backbone"), [(True, False), (False, False), (False, True)])
def test_cafeboost_step_on_lucir(conditioned, on_backbone):
    settings = (f"plugin.condition_on_task={conditioned}", f"plugin.less_forget_on_backbone={on_backbone}")
    case = Case("lucir", "cafeboost", *settings)
    terms = case.lucir_terms(
        debiased(case.twin.neck, case.features), debiased(case.twin.teacher.neck, case.old_features)
    )
    if conditioned:
        averaged = terms["less_forget"]
        terms = case.lucir_terms(given_the_newest_task(case.twin.neck, case.features))
        terms["less_forget"] = averaged
    if on_backbone:
        terms["less_forget"] = case.lucir_terms()["less_forget"]
    case.check(terms, less_forget=LESS_FORGET_WEIGHT)
    assert case.step.optimizers.rates == pytest.approx([0.05, 0.005])
    assert case.twin.neck.prior.tolist() == pytest.approx([3, 2, 3], abs=0.25)


def test_cafeboost_step_on_icarl():
    case = Case("icarl", "cafeboost")
    twin, teacher = case.twin, case.twin.teacher
    conditioned = twin.head(given_the_newest_task(twin.neck, case.features))
    averaged = twin.head(debiased(twin.neck, case.features))
    old_logits = teacher.head(debiased(teacher.neck, case.old_features))
    terms = {
        "classification": F.cross_entropy(conditioned, case.labels),
        "distillation": case.distillation(averaged, old_logits),
    }
    case.check(terms)


def test_cafeboost_predicts_by_the_average_over_all_tasks_after_a_step():
    case = Case("lucir", "cafeboost")
    case.step(case.images, case.labels)
    neck = case.method.classifier().neck
    assert torch.equal(neck.prior, case.twin.neck.prior)
    torch.testing.assert_close(neck(case.features), debiased(neck, case.features))


def test_cafeboosts_control_is_the_host_with_a_slower_backbone():
    case = Case("lucir", "cafeboost", "plugin.module=false")
    case.check(case.lucir_terms(), less_forget=LESS_FORGET_WEIGHT)
    assert case.step.optimizers.rates == pytest.approx([0.05, 0.005])


@pytest.mark.parametrize("attention", [True, False])
def test_the_debias_module_starts_as_the_identity_and_has_the_size_that_the_appendix_implies(attention):
    module, features = Debias(512, attention), torch.randn(3, 512)
    for classes in (50, 10, 10, 10, 10, 10):
        module.add_task(classes)
    module.dictionary.normal_()
    assert torch.equal(module(features), features)
    if attention:
        assert sum(p.numel() for p in module.parameters()) + module.dictionary.numel() == 1_053_696
        torch.testing.assert_close(module.task_shares(features).sum(1), torch.ones(3))
    else:
        assert module.task_shares(features)[0].tolist() == pytest.approx([0.5, 0.1, 0.1, 0.1, 0.1, 0.1])


def test_the_debias_stage_leaves_the_backbone_and_the_attention_as_they_were(tmp_path):
    settings = ("method=icarl", "plugin=cafeboost", "scenario.max_tasks=1")
    assert train(tmp_path / "with", *settings)["reconstructed"] == ["cafeboost"]
    start = make_method(tiny_config(*settings)).state_dict()
    train(tmp_path / "without", *settings, "plugin.module=false")
    model, control = (checkpoint_of(tmp_path / name)["model"] for name in ("with", "without"))
    assert all(torch.equal(model[key], control[key]) for key in control if "extractor" in key)
    assert all(torch.equal(model[key], start[key]) for key in start if "attention" in key)
    assert model["host.neck.mixing.0.weight"].any()
    scenario = make_scenario(tiny_config(*settings))
    extractor = make_method(tiny_config(*settings)).host.extractor.eval()
    extractor.load_state_dict(
        {k.removeprefix("host.extractor."): v for k, v in model.items() if "extractor" in k}
    )
    images = (torch.from_numpy(scenario.train.pixels).permute(0, 3, 1, 2) / 255 - 0.3) / 0.38
    torch.testing.assert_close(model["host.neck.dictionary"][0], pooled(extractor, images).mean(0))


def test_cafeboost_can_repeat_its_debias_stage(tmp_path):
    train(
        tmp_path,
        "method=lucir",
        "plugin=cafeboost",
        "plugin.debias_every_task=true",
        "plugin.uniform_prior=true",
    )
    assert [task["steps"] for task in checkpoint_of(tmp_path)["history"]] == [6, 6, 6]
    assert checkpoint_of(tmp_path)["model"]["host.neck.prior"].tolist() == [1, 1, 1]
    assert results_of(tmp_path)["finished"]
