import numpy as np
import pytest
import torch

from cpns.engine.evaluation.metrics import nearest_mean_logits, score, summarise
from cpns.engine.memory import herding
from cpns.engine.memory.herding import herd, prototypes
from cpns.pipelines.scenario import split_into_tasks
from support import Recording


def herd_by_definition(features, count):
    u = features / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-8)
    picks = []
    for k in range(1, min(count, len(u)) + 1):
        distance = np.linalg.norm(u.mean(0) - (u + u[picks].sum(0)) / k, axis=1)
        distance[picks] = np.inf
        picks.append(int(distance.argmin()))
    return picks


@pytest.mark.parametrize("numbers_at_once", [1, 2**27])
@pytest.mark.parametrize("seed", range(3))
def test_herding_follows_its_definition_and_keeps_all_of_a_small_class(seed, numbers_at_once, monkeypatch):
    monkeypatch.setattr(herding, "_NUMBERS_AT_ONCE", numbers_at_once)
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(range(4), [60, 1, 3, 25]))
    features = random.random((len(labels), 17)) * random.uniform(0.5, 9, (len(labels), 1))
    members = [np.flatnonzero(labels == label) for label in range(4)]
    chosen = herd(torch.from_numpy(features), members, 20)
    assert list(map(len, chosen)) == [20, 1, 3, 20]
    for rows, picks in zip(members, chosen, strict=True):
        assert picks.tolist() == rows[herd_by_definition(features[rows], 20)].tolist()


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_duplicate_or_zero_features_give_the_earliest_distinct_picks_and_finite_prototypes(value):
    features = torch.full((6, 4), value)
    (picks,) = herd(features, [np.arange(6)], 4)
    assert picks.tolist() == [0, 1, 2, 3]
    assert prototypes(features[picks], [4]).isfinite().all()


def test_the_nearest_mean_rule_ranks_by_distance():
    exemplars = torch.tensor([[10.0, 0], [0, 1], [-3, 0], [0, 0]])
    means = prototypes(exemplars, [2, 1, 1])
    torch.testing.assert_close(means, torch.tensor([[0.5**0.5, 0.5**0.5], [-1, 0], [0, 0]]))
    features = torch.randn(50, 2, generator=torch.Generator().manual_seed(0))
    distances = torch.cdist(torch.nn.functional.normalize(features), means)
    assert torch.equal(nearest_mean_logits(features, means).argmax(1), distances.argmin(1))


def test_matrix_and_forgetting_of_uneven_tasks_on_paper():
    """One test image a class, in tasks of 5, 1, 3 and 2 classes."""
    tasks = split_into_tasks(11, None, [5, 1, 3, 2])
    wrong_after_task = [[0], [], [0, 1, 5, 6], [0, 1, 2, 5, 10]]
    history = []
    for task, wrong in zip(tasks, wrong_after_task, strict=True):
        logits = torch.eye(task.num_seen)
        logits[wrong] *= -1  # the label now ranks last
        history.append(score(logits, torch.arange(task.num_seen), tasks[: task.index + 1]))
    summary = summarise(history)
    assert summary["matrix"] == [[80], [100, 100], [60, 0, pytest.approx(200 / 3)], [40, 0, 100, 50]]
    assert summary["accuracy"] == pytest.approx([80, 100, 500 / 9, 600 / 11])
    assert summary["top5"] == pytest.approx([100, 100, 500 / 9, 600 / 11])
    assert summary["last"] == pytest.approx(600 / 11)
    assert summary["avg"] == pytest.approx((180 + 500 / 9 + 600 / 11) / 4)
    assert summary["forgetting"] == pytest.approx((60 + 100 + 0) / 3)


def test_herding_holds_nothing_larger_than_the_features():
    features = torch.rand(3000, 4)
    with Recording() as recording:
        herd(features, [np.arange(2900), *np.arange(2900, 3000).reshape(50, 2)], 3)
    assert (
        max(result.numel() for *_, result in recording.calls if torch.is_tensor(result)) <= features.numel()
    )
