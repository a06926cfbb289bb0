import random

import numpy as np
import pytest
import torch

from cpns.kernels.augment import op as augment_triton
from cpns.kernels.augment import plan as augment_plan
from cpns.kernels.augment.check import check_augment_kernel
from cpns.kernels.augment.params import Op
from cpns.kernels.augment.reference import augment_torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random_states():
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), keys.tolist(), position, torch.get_rng_state().tolist()


def test_the_kernel_passes_and_no_global_generator_moves():
    before = random_states()
    check_augment_kernel(DEVICE)
    assert random_states() == before


def test_a_kernel_that_only_rounds_its_normalisation_otherwise_passes(monkeypatch):
    monkeypatch.setattr(augment_triton, "augment_triton", lambda *given: augment_torch(*given) * (1 + 2e-7))
    check_augment_kernel(DEVICE)


# A plan has no translations and no INVERT: they are cases of ROTATE and SOLARIZE.
@pytest.mark.parametrize(
    "op", sorted(set(Op) - {Op.NONE, Op.TRANSLATE_X, Op.TRANSLATE_Y, Op.INVERT}), ids=lambda op: op.name
)
def test_a_kernel_that_skips_an_op_is_caught(op, monkeypatch):
    def faulty_kernel(pixels, plan):
        ops = plan[:, augment_plan.STAGES :: augment_plan.STAGE_COLUMNS]
        ops[ops == op] = Op.NONE
        return augment_torch(pixels, plan)

    monkeypatch.setattr(augment_triton, "augment_triton", faulty_kernel)
    with pytest.raises(RuntimeError, match=op.name):
        check_augment_kernel(DEVICE)
