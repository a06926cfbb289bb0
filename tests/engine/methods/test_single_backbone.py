"""The single-backbone methods and their plug-ins against their definitions, row by row in float64."""

import math
from copy import deepcopy
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cpns.engine.memory.exemplars import Memory
from cpns.engine.methods.base import TaskData
from cpns.engine.methods.build import make_method
from cpns.engine.plugins.cafeboost import Debias
from cpns.engine.plugins.cwd import decorrelation
from cpns.engine.plugins.geodl import geodesic_kernel
from cpns.engine.runs.data import make_scenario
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.scenario import split_into_tasks
from support import (
    assert_step_matches,
    checkpoint_of,
    exemplars_of,
    grown_method,
    make_step,
    pooled,
    random_images,
    results_of,
    tiny_config,
    train,
)

OLD, SEEN = 5, 8
TASKS = split_into_tasks(8, None, [3, 2, 3])
MIXED, ALL_OLD, ALL_NEW = [0, 6, 3, 7, 6, 3], [0, 1, 2, 3, 4, 0], [5, 6, 7, 5, 6, 7]
LESS_FORGET_WEIGHT = 5 * math.sqrt(5 / 3)


def cosine(first, second):
    return first @ second / first.norm() / second.norm()


def kl(p, q):
    return (p * (p / q).log()).sum()


class Case:
    """A step, and beside it a twin of its method with the features of the same images."""

    def __init__(self, name, plugin="none", *overrides, labels=MIXED, **options):
        self.method, self.step = make_step(
            f"method={name}", f"plugin={plugin}", *overrides, double=True, **options
        )
        self.whole_twin = deepcopy(self.method)
        self.twin = getattr(self.whole_twin, "host", self.whole_twin)
        self.images, self.labels = random_images(len(labels), dtype=torch.float64), torch.tensor(labels)
        self.features = pooled(self.twin.extractor, self.images)
        if hasattr(self.twin, "teacher"):
            self.old_features = pooled(self.twin.teacher.extractors[0].eval(), self.images)

    def check(self, terms, **weights):
        total = sum(weights.get(name, 1) * term for name, term in terms.items())
        assert_step_matches(self.method, self.step, self.images, self.labels, self.whole_twin, terms, total)

    def distillation(self, logits, old_logits):
        rows = zip(old_logits, logits[:, :OLD], strict=True)
        return sum(kl((old / 2).softmax(0), (new / 2).softmax(0)) for old, new in rows) / len(logits)

    def lucir_terms(self, features=None, old_features=None):
        features = self.features if features is None else features
        head, rows = self.twin.head, range(len(features))
        cosines = torch.stack([torch.stack([cosine(f, w) for w in (*head.old, *head.new)]) for f in features])
        terms = {"classification": F.cross_entropy(head.scale * cosines, self.labels)}
        if not hasattr(self.twin, "teacher"):
            return terms
        old_features = self.old_features if old_features is None else old_features
        shortfalls = [
            (0.5 - cosines[i, self.labels[i]] + rival).clamp(min=0)
            for i in rows
            if self.labels[i] < OLD
            for rival in sorted(cosines[i, OLD:])[-2:]
        ]
        terms["less_forget"] = sum(1 - cosine(features[i], old_features[i]) for i in rows) / len(rows)
        terms["ranking"] = torch.stack(shortfalls).mean() if shortfalls else torch.zeros(())
        return terms


def test_finetune_step():
    case = Case("finetune")
    case.check({"classification": F.cross_entropy(case.twin.head(case.features), case.labels)})


@pytest.mark.parametrize("name", ["icarl", "lwf_replay", "lwf"])
def test_distilling_step(name):
    case = Case(name, labels=ALL_NEW if name == "lwf" else MIXED)
    logits, first = case.twin.head(case.features), OLD if name == "lwf" else 0
    terms = {
        "classification": F.cross_entropy(logits[:, first:], case.labels - first),
        "distillation": case.distillation(logits, case.twin.teacher.head(case.old_features)),
    }
    case.check(terms, distillation=3 if name == "lwf" else 0.25 * 2**2)


def test_the_class_prior_is_added_to_the_training_logits_in_place_of_weight_aligning(tmp_path, monkeypatch):
    from cpns.engine.methods.batch import Batch

    seen, cross_entropy = [], Batch.cross_entropy
    monkeypatch.setattr(Batch, "cross_entropy", lambda *a: (seen.append(a[1].detach()), cross_entropy(*a))[1])
    settings = (
        "method=der",
        "plugin=none",
        "scenario.max_tasks=2",
        "train.first.lr=1e-30",
        "train.max_steps=1",
    )
    for rebalance in ("none", "prior"):
        train(tmp_path / rebalance, *settings, f"train.rebalance={rebalance}", "train.prior_weight=1.5")
    seen = [logits for logits in seen if len(logits) == 16]  # counting the arithmetic takes smaller batches
    counts = torch.tensor([15, 15, *checkpoint_of(tmp_path / "prior")["image_counts"][2:]])
    added = seen[4] - seen[1]  # each run: the first task's head, then the second's and its auxiliary head
    torch.testing.assert_close((added / 1.5).softmax(1), (counts / counts.sum()).expand(16, 4))
    torch.testing.assert_close(seen[5], seen[2])
    lengths = checkpoint_of(tmp_path / "prior")["model"]["head.weight"].norm(dim=1)
    assert abs(lengths[2:].mean() / lengths[:2].mean() - 1) > 1e-3


@pytest.mark.parametrize(("name", "rule"), [("finetune", "head"), ("lwf", "head"), ("icarl", "nme")])
def test_which_methods_keep_exemplars_and_by_which_rule_they_report(tmp_path, name, rule):
    results = train(tmp_path, f"method={name}", "plugin=none")
    assert (results["rule"], results["accuracy"]) == (rule, results[rule]["accuracy"])
    assert ("nme" in results) == any(exemplars_of(tmp_path)) == (name == "icarl")


def corrected(head, features):
    logits = head.linear(features)
    task_of = [0, 0, 0, 1, 1, 2, 2, 2][: logits.shape[1]]
    pairs = [head.corrections[task] for task in task_of]
    return torch.stack([pair.scale * logits[:, c] + pair.shift for c, pair in enumerate(pairs)], 1)


def test_bic_trains_the_network_through_fixed_corrections():
    case = Case("bic", stage=0)
    logits = corrected(case.twin.head, case.features)
    terms = {
        "classification": F.cross_entropy(logits, case.labels),
        "distillation": case.distillation(logits, corrected(case.twin.teacher.head, case.old_features)),
    }
    case.check(terms, classification=3 / 8, distillation=5 / 8)
    assert all(parameter.grad is None for parameter in case.method.head.corrections.parameters())


def test_bic_then_fits_the_newest_correction_alone():
    case = Case("bic", stage=1)
    logits = corrected(case.twin.head, case.features)
    terms = {
        "classification": F.cross_entropy(logits, case.labels),
        "shift": case.twin.head.corrections[2].shift ** 2,
    }
    case.check(terms, shift=0.05)
    trained = [name for name, parameter in case.method.named_parameters() if parameter.grad is not None]
    assert trained == ["head.corrections.2.scale", "head.corrections.2.shift"]


def test_bics_reserved_images_are_balanced_stay_for_good_and_never_train_the_network():
    config = tiny_config("memory.total=null", "memory.per_class=20")
    scenario = make_scenario(config)
    memory, reserved = Memory(config.memory, 0.1, scenario, seed=1), []
    for task in scenario.tasks:
        memory.begin(task)
        earlier, reserved = reserved, memory.stage_ids(task, "reserved").tolist()
        assert reserved[: len(earlier)] == earlier
        assert np.bincount(scenario.train.labels[reserved]).tolist() == [2] * task.num_seen
        assert not set(reserved) & set(memory.stage_ids(task, "all"))
        memory.update(task, lambda ids: torch.rand(len(ids), 4), Ranks(torch.device("cpu")))
        assert list(map(len, memory.exemplars)) == [18] * task.num_seen


@pytest.mark.parametrize("labels", [MIXED, ALL_OLD, ALL_NEW])
def test_lucir_step(labels):
    case = Case("lucir", labels=labels)
    old_rows = case.method.head.old.clone()
    assert (case.features < 0).any()
    case.check(case.lucir_terms(), less_forget=LESS_FORGET_WEIGHT)
    assert torch.equal(case.method.head.old, old_rows)


def test_lucir_imprints_new_rows_and_carries_its_scale():
    method = grown_method(tiny_config("method=lucir", "plugin=none"), TASKS[:2])
    scale, rows = method.head.scale.item(), method.head.rows()
    method.grow(TASKS[2])
    features = torch.zeros(4, 16)
    features[:, :2] = torch.tensor([[3.0, 0], [0, -2], [0, 50], [3, 4]])
    with torch.no_grad():
        method.stages(TASKS[2])[0].prepare(TaskData(None, torch.tensor([5, 6, 5, 7]), lambda _: features))
    expected = torch.tensor([[0.5**0.5, 0.5**0.5], [0, -1], [0.6, 0.8]]) * rows.norm(dim=1).mean()
    torch.testing.assert_close(method.head.new[:, :2], expected)
    assert method.head.scale.item() == scale != 1
    assert torch.equal(method.head.old, rows)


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
