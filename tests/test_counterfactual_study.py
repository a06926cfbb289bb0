"""The controls of bench/counterfactual.py."""

import counterfactual
import pytest
import torch

from cpns.kernels import cpns_loss
from cpns.kernels.cpns import reference
from cpns_oracle import make_batch


def test_the_random_control_differs_in_direction_alone_and_the_other_has_no_perturbation():
    batch = make_batch(rows=200, width=256, new_rows="all")
    batch["intra_labels"] = (batch["features"] @ batch["intra_weight"].T).argmax(1)

    def study(name):
        torch.manual_seed(0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reference, "bounded_step", reference.bounded_step)  # so that it is put back
            sizes = counterfactual.change_perturbations(name)
            terms = cpns_loss(**batch, epsilon=0.02, backend="torch")
        return terms.intra_pns.item(), [size.item() for size in sizes]

    (paper, sizes), (random, random_sizes), none = map(study, ("paper", "random", "none"))
    # For c drawn from N(0, 1) the KL is near half the square of that share.
    assert random_sizes == pytest.approx(sizes) and sizes == pytest.approx([0.2, 0.2], rel=0.25)
    assert paper > 0.4 and abs(random) < 0.1 and none == (pytest.approx(0, abs=1e-6), [0, 0])
