"""Both backends against a term-by-term float64 transcription of the objective.

Everything runs on the GPU where there is one, and in Triton's interpreter otherwise.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

from cpns.kernels import cpns_loss
from cpns_oracle import BACKENDS, DEVICE, assert_agree, evaluate, make_batch, oracle

READINGS = [
    pytest.param({"surrogate": surrogate, "hold_delta": hold}, id=f"{surrogate}-hold_{hold}")
    for surrogate, hold in itertools.product(["probability", "log"], [True, False])
]
FIXED = {"epsilon": 0.05}
READINGS += [pytest.param({"surrogate": name} | FIXED, id=f"{name}-fixed") for name in ("probability", "log")]
# The reading in which every path of the gradient is live.
LOG = {"surrogate": "log", "hold_delta": False}


def check(batch, backend, tolerance=3e-5, **settings):
    if "epsilon" in settings:
        tolerance = max(tolerance, 1e-4)  # the search leaves 4·10⁻⁶ of ‖c‖, and a step is a fraction of that
    actual = evaluate(cpns_loss, batch, backend=backend, **settings)
    assert_agree(actual, evaluate(oracle, batch, dtype=torch.float64, **settings), tolerance)
    return actual


@pytest.mark.parametrize("backend", BACKENDS)
def test_worked_example(backend):
    inputs = {
        "features": [[1, 0, 2], [0.5, 1.5, 0]],
        "intra_weight": [[0, 1, 0], [1, 0, -1], [0.5, -1, 1]],
        "intra_bias": [0, 0.5, 0],
        "intra_labels": [2, -1],
        "logits": [[1, 0, 0.5, 2], [2, 1, 1.5, 0]],
        "new_weight": [[0.0, 1, 0], [1, 0, 0], [0, 0, 1], [1, -1, 1]],
        "projected": [[0.0, 1, 1], [1, 1, 1]],
    }
    batch = {name: torch.tensor(value, device=DEVICE) for name, value in inputs.items()} | {"num_old": 2}
    with_log = {
        "loss": [4.530373],
        "intra_risk": [1.822165],
        "intra_distance": [0.006185],
        "inter_risk": [0.900531],
        "inter_distance": [0.001757],
        "projection": [2.25],
        "features": [0.139651, -1.729113, 1.440134, -0.000676, 0.001177, -0.000501],
        "intra_bias": [-0.685227, -0.386573, 1.071800],
        "projected": [-1, 1, -1, 0.5, -0.5, 1],
        "intra_weight": [-0.668666, -0.192324, -1.209912],
        "logits": [-0.069794, -0.017469, 0.021002, 0.066261],
        "new_weight": [0.012307, -0.012307, 0.012307],
    }
    with_defaults = {
        "loss": [3.512373],
        "features": [0.002847, -0.047887, 0.038204],
        "intra_bias": [-0.024510, -0.010838, 0.035348],
    }
    for settings, expected in ((LOG, with_log), ({}, with_defaults)):
        actual = evaluate(cpns_loss, batch, backend=backend, **settings)
        for name, values in expected.items():
            assert actual[name].flatten()[: len(values)].tolist() == pytest.approx(values, abs=3e-6), name


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reading", READINGS)
def test_every_reading_with_other_weights_and_a_loss_scale(backend, reading):
    check(make_batch(), backend, upstream=1024.0, beta=0.2, lam=0.7, gamma=1.3, intra=0.6, **reading)


@pytest.mark.parametrize("backend", BACKENDS)
def test_odd_sizes_over_several_tiles(backend):
    check(make_batch(rows=17, width=67, num_intra=69, num_classes=131, num_old=65), backend, **LOG)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reading", READINGS)
def test_every_reading_over_several_tiles(backend, reading):
    check(make_batch(rows=19, width=131, num_intra=70, num_classes=199, num_old=130), backend, **reading)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_of_many_blocks(backend):
    check(make_batch(rows=261), backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reading", [{}, LOG, FIXED], ids=["default", "log", "fixed"])
def test_rows_longer_than_the_widest_tile(backend, reading):
    check(make_batch(width=261, num_intra=259, num_classes=300, num_old=270), backend, **reading)


@pytest.mark.gpu
@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("sizes", [(256, 512, 101, 1000, 900), (2048, 2048, 1000, 1100, 100)])
def test_full_sizes(sizes, reading):
    check(make_batch(*sizes), "triton", tolerance=1e-3, **reading)


EDGES = {
    "one_row": {"rows": 1, "new_rows": "all"},
    "one_intra_output": {"num_intra": 1},
    "one_old_and_one_new_class": {"num_intra": 2, "num_classes": 2, "num_old": 1},
    "no_new_row": {"new_rows": "none"},
    "no_old_row": {"new_rows": "all"},
    "no_inter_part": {"num_classes": None},
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("reading", [{}, LOG, FIXED], ids=["default", "log", "fixed"])
def test_edge_batches(backend, edge, reading):
    check(make_batch(**EDGES[edge]), backend, **reading)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_counterfactual_of_fixed_size_does_not_vanish_once_the_rows_are_learnt(backend):
    batch = make_batch(width=300, new_rows="all")
    batch["intra_labels"] = (batch["features"] @ batch["intra_weight"].T).argmax(1)
    batch["intra_bias"], batch["intra_weight"] = batch["intra_bias"] * 0, batch["intra_weight"] * 2000
    usual, fixed = (cpns_loss(**batch, backend=backend, epsilon=epsilon) for epsilon in (None, 1e-3))
    assert usual.intra_distance < 1e-6 and usual.intra_pns == 0 and fixed.intra_pns > 0.3
    assert [fixed.intra_distance.item(), fixed.inter_distance.item()] == pytest.approx([1e-3] * 2, rel=2e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_of_fixed_size_from_a_peaked_feature_or_without_a_direction(backend):
    batch = make_batch()
    batch["features"][0, 0], batch["projected"][1] = 150, batch["features"][1]
    batch["intra_weight"][:, 0] = batch["new_weight"][:, 0] = 0
    check(batch, backend, tolerance=2e-3, **FIXED)


def test_the_literal_objective_with_a_fixed_size():
    batch = make_batch()
    check(batch, "auto", objective="literal", labels=batch["intra_labels"].abs(), **FIXED)


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_memory_layout_and_label_type(backend):
    batch = make_batch()
    for name in ("features", "intra_weight", "logits", "new_weight", "projected"):
        batch[name] = batch[name].T.contiguous().T
    batch["intra_bias"] = batch["intra_bias"].repeat_interleave(2)[::2]
    batch["intra_labels"] = batch["intra_labels"].int().repeat_interleave(2)[::2]
    check(batch, backend, **LOG)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reading", READINGS)
def test_logits_of_ten_thousand(backend, reading):
    batch = make_batch()
    batch["logits"] = 1e4 * batch["logits"].sign()
    batch["logits"][0, :4], batch["logits"][0, 4:] = 1e4, -1e4
    batch["logits"][1:3, :4], batch["logits"][1:3, 4:] = -1e4, 1e4
    batch["logits"][3:, [0, 4]] = 1e4 + batch["features"][3:, :2]  # Keeps N(o) away from a tie at ½.
    batch["intra_bias"] = torch.tensor([1e4, -1e4, 0, -1e4, 1e4], device=DEVICE)
    if "epsilon" in reading:
        batch["intra_bias"][4] += 2  # or the rows' gradients of the bias cancel to less than its rounding
    # fp32 resolves 1e4 to 1e-3, and so the probabilities too.
    check(batch, backend, tolerance=5e-3, **reading)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("counts", [(0.5, 0.25), (0.0, 9.5), (0.0, 0.0)])
def test_given_counts_replace_the_denominators(backend, counts):
    new_count, row_count = torch.tensor(counts, device=DEVICE)
    check(make_batch(), backend, new_count=new_count, row_count=row_count, **LOG)


@pytest.mark.parametrize("backend", BACKENDS)
def test_intra_off_leaves_the_inter_part(backend):
    actual = check(make_batch(), backend, intra=0.0, **LOG)
    assert not actual["intra_distance"] and not actual["intra_weight"].any() and actual["inter_pns"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_half_precision_error_is_at_most_twice_pytorchs(backend, reading, dtype):
    batch = make_batch(rows=16, width=64, num_intra=11, num_classes=50, num_old=40, dtype=dtype)
    exact = evaluate(oracle, batch, dtype=torch.float64, **reading)
    own = evaluate(oracle, batch, dtype=dtype, **reading)
    actual = evaluate(cpns_loss, batch, backend=backend, **reading)
    for name, value in exact.items():
        # PyTorch's rounding errors can cancel in a single number, so allow that number's own rounding.
        floor = torch.finfo(dtype).eps / 4 * value.abs() if value.dim() == 0 else 0
        assert (actual[name] - value).norm() <= 2 * max((own[name] - value).norm(), floor), name


@pytest.mark.parametrize("backend", BACKENDS)
def test_bf16_and_mixed_dtypes(backend):
    batch = make_batch(dtype=torch.bfloat16)
    batch["logits"], batch["projected"] = batch["logits"].half(), batch["projected"].float()
    batch["intra_bias"] = batch["intra_bias"].half()
    check(batch, backend, tolerance=1e-2, **LOG)


@pytest.mark.parametrize("backend", BACKENDS)
def test_results_repeat_exactly_and_ignore_autocast(backend):
    def under_autocast(**arguments):
        with torch.autocast(DEVICE, torch.bfloat16):
            return cpns_loss(**arguments)

    batch = make_batch(dtype=torch.float16)
    first, second = (evaluate(function, batch, backend=backend) for function in (cpns_loss, under_autocast))
    for name, value in first.items():
        assert torch.equal(value, second[name]), name


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["features", "intra_weight", "logits", "new_weight"])
@pytest.mark.parametrize(
    "reading", [{}, pytest.param(FIXED, marks=pytest.mark.slow)], ids=["default", "fixed"]
)
def test_a_nan_input_reaches_the_loss(backend, name, reading):
    batch = make_batch(dtype=torch.float16, new_rows="all")
    # All bits set, as NVIDIA's arithmetic makes them: the pattern that rounding by integer addition loses.
    batch[name][1, 1] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert cpns_loss(**batch, backend=backend, **reading).loss.isnan()


@pytest.mark.parametrize("reading", READINGS[:4])
@pytest.mark.parametrize("objective", ["default", "literal"])
@pytest.mark.parametrize("distance", ["kl", "mse", "cross_entropy", "wasserstein"])
def test_reference_in_float64_for_each_objective_and_distance(objective, distance, reading):
    batch = make_batch(dtype=torch.float64)
    batch = {
        name: value.double() if name.endswith(("weight", "bias")) else value for name, value in batch.items()
    }
    labels = torch.where(batch["intra_labels"] >= 0, 4 + batch["intra_labels"] % 3, 2)
    check(batch, "auto", tolerance=1e-11, objective=objective, distance=distance, labels=labels, **reading)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_training_follows_the_oracle(backend):
    def train(loss_function, **settings):
        batch = make_batch()
        trained = [batch[name].requires_grad_() for name in ("features", "intra_weight", "intra_bias")]
        head = batch["new_weight"].clone().requires_grad_()
        optimizer = torch.optim.SGD([*trained, head], lr=0.1, momentum=0.9)
        losses = []
        for _ in range(12):
            inputs = batch | {"new_weight": head, "logits": F.linear(batch["features"], head)}
            loss = loss_function(**inputs, **LOG, **settings).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    assert train(cpns_loss, backend=backend) == pytest.approx(train(oracle), rel=1e-4)
