"""Cross-validation in closed form, against really solving each head again without each group."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.preprocessing import normalize

from cpns.engine.closed_form import ridge
from cpns.engine.closed_form.calibration import inverse_temperature, rejection_threshold
from cpns.engine.closed_form.fitting import wilson_interval
from cpns.engine.methods.base import Labelled
from cpns.engine.methods.closed_form import ClassMeans, RanPac, RidgeRegression

WIDTH, LAM = 6, 0.05
# By class, the sizes of its groups: one photo, one group, two photos, and mixtures.
GROUPS = [[1], [4], [1, 1], [3, 1, 2, 1, 1, 3], [25, 1, 1, 2], [1] * 12]
HEADS = {
    "ncm": (ClassMeans, {}),
    "simplecil": (ClassMeans, {"normalize": False}),
    "ridge": (RidgeRegression, {"lam": LAM}),
    "unbalanced": (RidgeRegression, {"lam": LAM, "balanced": False}),
    "primal": (RanPac, {"lam": LAM, "columns": 20}),
    "dual": (RanPac, {"lam": LAM, "columns": 200}),
}


def photos(sizes=GROUPS):
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(sizes)), list(map(sum, sizes)))
    groups = np.repeat(np.arange(sum(map(len, sizes))), np.concatenate(sizes))
    centres = (
        random.normal(size=(len(sizes), WIDTH))[labels] + random.normal(size=(len(labels), WIDTH))[groups]
    )
    return (centres + 0.1 * random.normal(size=centres.shape)).astype(np.float32), labels, groups


def fitted(head, features, labels, groups):
    """Return the method, and its left-out scores before the temperature."""
    kind, settings = HEADS[head]
    torch.manual_seed(0)
    method = kind(SimpleNamespace(new_extractor=lambda **_: SimpleNamespace(width=WIDTH)), **settings)
    logits = method.fit(Labelled(*map(torch.from_numpy, (features, labels, groups))), None).left_out
    return method, (logits / method.head.inverse_temperature).numpy()


def refitted(head, method, features, labels, groups, keeps_weights=lambda left: False):
    """Solve in float64 without each group. `keeps_weights` says for which the class weights stay."""
    settings, classes = HEADS[head][1], labels.max() + 1
    rows = normalize(features.astype(float)) if settings.get("normalize", True) else features.astype(float)
    if "columns" in settings:
        rows = np.maximum(0, rows @ method.head.projection.double().numpy())
    scores = np.empty((len(labels), classes))
    for group in set(groups):
        left = groups == group
        targets, counts = np.eye(classes)[labels[~left]], np.bincount(labels[~left], minlength=classes)
        if "lam" not in settings:
            cosines = normalize(rows[left]) @ normalize(targets.T @ rows[~left]).T
            scores[left] = np.where(counts > 0, cosines, -1)
            continue
        is_balanced, sizes = (
            settings.get("balanced", True),
            np.bincount(labels) if keeps_weights(left) else counts,
        )
        weighted = rows[~left].T / (sizes[labels[~left]] if is_balanced else 1)
        solution = np.linalg.solve(weighted @ rows[~left] + LAM * np.eye(len(weighted)), weighted @ targets)
        scores[left] = rows[left] @ solution * (1 + is_balanced / np.maximum(counts, 1))
    return scores


@pytest.mark.parametrize("batch", [384, 5])
@pytest.mark.parametrize("head", HEADS)
def test_the_scores_are_those_of_the_head_that_never_saw_the_group(head, batch, monkeypatch):
    monkeypatch.setattr("cpns.engine.closed_form.leave_out._ROWS_IN_A_BATCH", batch)
    method, found = fitted(head, *photos())
    np.testing.assert_allclose(found, refitted(head, method, *photos()), atol=2e-6)


@pytest.mark.parametrize("head", HEADS)
def test_a_group_with_two_labels_and_a_large_class_keep_the_class_weights(head, monkeypatch):
    """The group of 25 then has more images than the primal has columns, and takes a way of its own."""
    monkeypatch.setattr(ridge, "_LARGEST_REWEIGHTED", 12)
    features, labels, groups = photos()
    groups[-1], groups[-2] = groups[7], groups[0]

    def keeps_weights(left):
        return len(set(labels[left])) > 1 or labels[left][0] == 4

    method, found = fitted(head, features, labels, groups)
    np.testing.assert_allclose(
        found, refitted(head, method, features, labels, groups, keeps_weights), atol=2e-6
    )


@pytest.mark.parametrize("head", ["ncm", "ridge", "dual"])
def test_calibration_counts_one_photo_of_each_group_in_the_classes_that_have_several(head):
    features, labels, groups = photos()
    method, _ = fitted(head, features, labels, groups)
    scores, cosines = (refitted(name, method, features, labels, groups) for name in (head, "ncm"))
    rows = np.unique(groups, return_index=True)[1][2:]
    expected = inverse_temperature(torch.from_numpy(scores[rows]), torch.from_numpy(labels[rows]))
    assert float(method.head.inverse_temperature) == pytest.approx(expected, rel=1e-4)
    threshold = rejection_threshold(torch.from_numpy(scores[rows].max(1) + cosines[rows].max(1)))
    assert float(method.head.threshold) == pytest.approx(threshold, abs=1e-5)


def test_copies_do_not_talk_lambda_down():
    features, labels, groups = map(torch.from_numpy, photos([[6] * 4] * 3))
    projection = torch.randn(WIDTH, 200, generator=torch.Generator().manual_seed(0)).double() / 25
    regression = ridge.Ridge(features, labels, lambda rows: (rows @ projection).relu())
    assert regression.best_lam(groups) >= 10 * regression.best_lam(torch.arange(len(labels)))


@pytest.mark.parametrize(("right", "count"), [(0, 3), (8, 15), (90, 90), (1700, 1768)])
def test_the_interval_is_wilsons(right, count):
    expected = 100 * np.array(binomtest(right, count).proportion_ci(method="wilson"))
    assert wilson_interval(100 * right / count, count) == pytest.approx(expected, abs=1e-4)
