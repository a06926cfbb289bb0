"""FOSTER against its definition, in float64."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

from cpns.engine.methods.base import TaskData
from cpns.engine.methods.foster import class_weights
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

FOSTER = ("method=foster", "plugin=none", "method.alignment_betas=[0.9,0.8]")
TASKS = split_into_tasks(8, None, [3, 2, 3])
COUNTS, LABELS = [4, 4, 4, 2, 4, 30, 9, 30], torch.tensor([0, 6, 3, 7, 5, 4])


def weights(beta):
    inverse = [(1 - beta) / (1 - beta**count) for count in COUNTS]
    return torch.tensor([8 * each / sum(inverse) for each in inverse], dtype=torch.float64)


def prepared(stage):
    method, step = make_step(*FOSTER, stage=stage, double=True)
    method.stages(TASKS[-1])[0].prepare(TaskData(torch.tensor(COUNTS), None, None))
    return method, step, deepcopy(method), random_images(6, dtype=torch.float64)


def test_class_weights_on_paper():
    found = class_weights(torch.tensor([20] * 50 + [500] * 10), 0.94)
    assert found[[0, -1]].tolist() == pytest.approx([1.05081, 0.74596], abs=1e-5)


def test_boosting_step():
    method, step, twin, images = prepared(0)
    old, new = pooled(twin.extractors[0].eval(), images).detach(), pooled(twin.extractors[1], images)
    logits = twin.head(torch.cat([old, new], 1))
    remembered = (twin.old_head(old) / 2).softmax(1) * (logits[:, :5] / 2).softmax(1).log()
    terms = {
        "classification": F.cross_entropy(logits / weights(0.8), LABELS),
        "enhancement": F.cross_entropy(twin.enhancement_head(new), LABELS),
        "distillation": -remembered.sum() / 6,
    }
    assert_step_matches(method, step, images, LABELS, twin, terms, sum(terms.values()))


def test_compression_step():
    method, step, twin, images = prepared(1)
    teacher = twin.head(torch.cat([pooled(extractor.eval(), images) for extractor in twin.extractors], 1))
    target = weights(0.97) * (teacher / 2).softmax(1)
    loss = -(target / target.sum(1, keepdim=True) * (twin.student(images) / 2).softmax(1).log()).sum() / 6
    assert_step_matches(method, step, images, LABELS, twin, {"compression": loss}, loss)
    assert {name.split(".")[0] for name, p in method.named_parameters() if p.grad is not None} == {"student"}


def test_a_task_starts_from_the_student_of_the_one_before():
    method = grown_method(tiny_config(*FOSTER), TASKS[:2])
    student = deepcopy(method.student)
    method.grow(TASKS[2])
    for extractor in (*method.extractors, method.student.extractors[0]):
        assert same_weights(extractor.state_dict(), student.extractors[0].state_dict())
    for head in (method.head, method.student.head):
        assert torch.equal(head.weight[:5, :16], student.head.weight)
        assert torch.equal(head.bias[:5], student.head.bias)
    assert (method.head.weight.shape, method.student.head.weight.shape) == ((8, 32), (8, 16))


def test_cpns_reads_the_enhancement_head_at_the_true_label_and_leaves_compression_alone():
    method, step = make_step("method=foster", stage=0, double=True)
    twin, images = deepcopy(method.host), random_images(6, dtype=torch.float64)
    head, new = twin.enhancement_head, LABELS >= 5
    features, labels = pooled(twin.newest, images)[new], LABELS[new]
    p = head(features).softmax(1)
    shifted = head(features + (p - F.one_hot(labels, 8)) @ head.weight).softmax(1)
    step(images, LABELS)
    expected = (p - shifted)[range(3), labels].mean().item()
    assert step.meter.read(1, "")["cpns_intra_pns"] == pytest.approx(expected, rel=1e-5)
    assert [stage.name for stage in method.stages(TASKS[-1])] == [
        "intra",
        "projector",
        "joint",
        "compression",
    ]
