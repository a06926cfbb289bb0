"""The single-backbone methods against their definitions, row by row in float64."""

import numpy as np
import pytest
import torch
from single_backbone import ALL_NEW, ALL_OLD, LESS_FORGET_WEIGHT, MIXED, OLD, Case
from torch.nn import functional as F

from cpns.engine.memory.exemplars import Memory
from cpns.engine.methods.base import TaskData
from cpns.engine.runs.data import make_scenario
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.scenario import split_into_tasks
from support import (
    checkpoint_of,
    exemplars_of,
    grown_method,
    tiny_config,
    train,
)

TASKS = split_into_tasks(8, None, [3, 2, 3])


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
