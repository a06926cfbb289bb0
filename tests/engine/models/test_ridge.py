"""Ridge regression against scikit-learn's, and calibration against SciPy's minimiser."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn import linear_model

from cpns.engine.closed_form.calibration import inverse_temperature, rejection_threshold
from cpns.engine.closed_form.ridge import Ridge

COUNTS = [1, 3, 30, 12]
FORMS = pytest.mark.parametrize("columns", [5, 46, 80], ids=["primal", "square", "dual"])


def problem(columns, counts=COUNTS, seed=0):
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts)
    features = random.normal(size=(len(counts), columns))[labels] + random.normal(size=(len(labels), columns))
    return features / columns**0.5, labels


def ours(features, labels, earlier=None):
    return Ridge(torch.from_numpy(features), torch.from_numpy(labels), lambda rows: rows, earlier)


def theirs(features, labels, lam, without=None):
    weights = 1 / np.bincount(labels)[labels]
    if without is not None:
        weights[without] = 0
    model = linear_model.Ridge(lam, fit_intercept=False, solver="svd")
    return model.fit(features, np.eye(labels.max() + 1)[labels], weights).coef_.T


@pytest.mark.parametrize(("columns", "scale"), [(5, 1), (80, 1), (600, 30), (1500, 30)])
def test_the_weights_are_those_of_a_regression_in_which_classes_weigh_the_same(columns, scale):
    features, labels = problem(columns, [scale * count for count in COUNTS])
    found = ours(features, labels).weights(1e-3)
    np.testing.assert_allclose(found, theirs(features, labels, 1e-3), atol=1e-9)


@FORMS
def test_the_left_out_error_is_that_of_solving_without_each_image(columns):
    features, labels = problem(columns)
    errors = np.array(
        [
            np.square(features[row] @ theirs(features, labels, 0.01, row) - np.eye(4)[label]).sum()
            for row, label in enumerate(labels)
        ]
    )
    expected = np.mean([errors[labels == label].mean() for label in (1, 2, 3)])
    assert ours(features, labels).left_out_error(0.01, torch.arange(len(labels))) == pytest.approx(
        expected, rel=1e-9
    )


@FORMS
@pytest.mark.parametrize("scale", [1e-2, 1, 1e2])
def test_the_search_ends_at_the_best_lambda_of_all(columns, scale):
    features, labels = problem(columns)
    ridge, alone = ours(scale * features, labels), torch.arange(len(labels))
    least = min(
        ridge.left_out_error(digit * 10.0**power, alone) for power in range(-8, 8) for digit in (1, 3)
    )
    assert ridge.left_out_error(ridge.best_lam(alone), alone) == pytest.approx(least)


@pytest.mark.parametrize("kept", [[0, 1, 2], [0, 2, 3], [0, 1, 2, 3]], ids=["grown", "other", "same"])
def test_earlier_sums_serve_only_where_they_still_hold(kept):
    features, labels = problem(5)
    rows = np.isin(labels, kept)
    earlier = ours(features[rows], np.searchsorted(kept, labels[rows])).sums
    found = ours(features, labels, earlier)
    assert (found.sums.gram is earlier.gram) == (kept != [0, 2, 3])
    np.testing.assert_allclose(found.weights(0.1), theirs(features, labels, 0.1), atol=1e-12)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3])
def test_the_temperature_is_the_one_that_drew_the_labels(scale):
    logits = 2 * torch.randn(20_000, 5, generator=(random := torch.Generator().manual_seed(0)))
    labels = torch.multinomial(logits.softmax(1), 1, generator=random)[:, 0]
    best = minimize_scalar(lambda t: torch.nn.functional.cross_entropy(t * logits.double(), labels).item()).x
    assert scale * inverse_temperature(scale * logits, labels) == pytest.approx(best, rel=2e-3)
    assert best == pytest.approx(1, abs=0.03)


def test_eight_right_answers_make_a_model_nine_tenths_sure():
    labels = torch.arange(8) % 3
    scores = torch.eye(3)[labels]
    assert (inverse_temperature(scores, labels) * scores).softmax(1).amax(1) == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize(("count", "kept"), [(1, 1), (19, 19), (38, 38), (39, 38), (200, 191)])
def test_the_threshold_keeps_95_percent_and_no_more_than_it_must(count, kept):
    familiarity = torch.randperm(count) / count
    assert (familiarity >= rejection_threshold(familiarity)).sum() == kept


@pytest.mark.parametrize("count", [1, 2, 3, 6, 12, 19, 25, 100])
def test_95_percent_of_new_images_are_kept_however_few_were_held_out(count):
    draws = 1 + 0.2 * torch.randn(2000, count + 1, generator=torch.Generator().manual_seed(0))
    assert np.mean([draw[0] >= rejection_threshold(draw[1:]) for draw in draws]) > 0.935
