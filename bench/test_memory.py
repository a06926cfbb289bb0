"""Herding and scoring after task 10, given the features. The frozen stack's rows give the cost of those."""

import numpy as np
import pytest
import torch

from cpns.engine.evaluation.metrics import nearest_mean_logits, score
from cpns.engine.memory.herding import herd, prototypes
from cpns.engine.models.heads import linear
from cpns.pipelines.scenario import split_into_tasks
from workloads import DEVICE

WIDTH = 10 * 512


@pytest.mark.parametrize("images_a_class", [500, 1300])
def test_herding_ten_classes(measure, images_a_class):
    features = torch.rand(10 * images_a_class, WIDTH, device=DEVICE)
    members = np.split(np.arange(len(features)), 10)
    measure(lambda: herd(features, members, 20), items=len(features))


@pytest.mark.parametrize("classes", [100, 1000])
def test_scoring_by_head_and_nme(measure, classes):
    features, exemplars = (torch.rand(rows, WIDTH, device=DEVICE) for rows in (10_000, 20 * classes))
    head = linear(WIDTH, classes).to(DEVICE).requires_grad_(False)
    labels, tasks = (
        torch.randint(classes, (10_000,), device=DEVICE),
        split_into_tasks(classes, None, classes // 10),
    )

    def work():
        score(head(features), labels, tasks)
        score(nearest_mean_logits(features, prototypes(exemplars, [20] * classes)), labels, tasks)

    measure(work, items=len(features))
