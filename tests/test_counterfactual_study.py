"""The counterfactuals of fixed size that bench/counterfactual.py puts into the reference."""

import counterfactual
import pytest
import torch
from torch.nn import functional as F

from cpns.kernels import cpns_loss
from cpns.kernels.cpns import reference


def randn(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def kl(features, moved):
    return F.kl_div(moved.log_softmax(1), features.softmax(1), reduction="none").sum(1)


@pytest.mark.parametrize("epsilon", [0.01, 0.1])
def test_a_step_reaches_the_bound_and_keeps_its_direction(epsilon):
    features, direction = randn(50, 128).relu(), randn(50, 128, seed=1)
    step = counterfactual.bounded(features, direction, epsilon)
    distances = kl(features, features + step)
    assert (distances <= epsilon).all() and (distances > 0.95 * epsilon).all()
    assert (F.cosine_similarity(step, direction) > 1 - 1e-9).all()


def test_the_direction_is_autograds_even_where_float32_has_lost_it():
    weight, labels = randn(5, 16), torch.arange(5)
    features = (weight * torch.tensor([[0.1], [0.3], [1], [1.5], [2]])).requires_grad_()
    logits = features @ weight.T
    # −log p = log(1 + Σ rivals), which keeps its precision as p nears 1.
    odds = (logits - logits.diag()[:, None]).exp() * (1 - torch.eye(5))
    (expected,) = torch.autograd.grad(odds.sum(1).log1p().sum(), features)
    assert expected.norm(dim=1).min() < 1e-8
    found = counterfactual.gradient_direction(logits.float(), F.one_hot(labels).bool(), weight.float())
    torch.testing.assert_close(F.normalize(found), F.normalize(expected, eps=0).float())


def test_the_loss_takes_both_perturbations_and_the_control_differs_only_in_direction(monkeypatch):
    (features, projected), weight, main = randn(2, 200, 64).relu(), randn(4, 64, seed=1), randn(6, 64, seed=2)
    inter = {"logits": features @ main.T, "new_weight": main, "projected": projected, "num_old": 3}
    for name in ("intra_perturbation", "inter_perturbation"):
        monkeypatch.setattr(reference, name, None)  # so that they are put back

    def study(random, epsilon):
        torch.manual_seed(0)
        sizes = counterfactual.fix_the_size(random, epsilon)
        terms = cpns_loss(features, weight, weight[:, 0] * 0, (features @ weight.T).argmax(1), **inter)
        return terms, [sizes[name][0].item() for name in ("intra", "inter")]

    (paper, sizes), (control, control_sizes), (none, no_sizes) = (
        study(False, 0.1),
        study(True, 0.1),
        study(False, 0),
    )
    assert [paper.intra_distance.item(), paper.inter_distance.item()] == pytest.approx([0.1, 0.1], rel=0.03)
    assert control_sizes == pytest.approx(sizes) and min(sizes) > 0.1 and no_sizes == [0, 0]
    assert paper.intra_pns > 0.7 > control.intra_pns > none.intra_pns == 0
