import pytest
import torch

from on_ranks import BATCHES
from support import PAIRS, ROOT, checkpoint_of, finish, results_of, same_weights, start_torchrun


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {count: tmp_path_factory.mktemp(f"ranks{count}") for count in (1, 2, 3)}
    for count, folder in folders.items():
        finish(start_torchrun(ROOT / "tests/on_ranks.py", folder, processes=count))
    return folders


def outcomes(folders, count, name):
    return [torch.load(folders[count] / f"rank{rank}.pt")[name] for rank in range(count)]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("batch", BATCHES)
def test_loss_and_gradients_do_not_depend_on_the_ranks(folders, batch, count):
    (alone,) = outcomes(folders, 1, batch)
    assert (alone["terms"]["transfer"] > 0) == (batch != "no new row at all")
    for shared in outcomes(folders, count, batch):
        assert shared["terms"] == pytest.approx(alone["terms"], rel=1e-6)
        torch.testing.assert_close(shared["gradients"], alone["gradients"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("count", [2, 3])
def test_exemplars_and_accuracy_do_not_depend_on_the_ranks(folders, count):
    (alone,) = outcomes(folders, 1, "herding")
    assert outcomes(folders, count, "herding") == [alone] * count
    assert list(map(len, alone["exemplars"])) == [7] * 4  # a budget of 30
    correct = alone["scores"][-1]["nme"]["top1"] * 101 / 100
    assert correct == pytest.approx(round(correct))
    assert 0 < correct < 101


def test_two_ranks_continue_a_run_exactly(folders):
    assert results_of(folders[2] / "parts")["runtime"]["ranks"] == 2
    assert same_weights(
        checkpoint_of(folders[2] / "parts")["model"], checkpoint_of(folders[2] / "whole")["model"]
    )


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_pair_trains_on_two_ranks_and_has_the_gradients_of_one(folders, pair):
    name = "-".join(pair)
    results = results_of(folders[2] / name)
    assert (results["finished"], len(results["accuracy"]), results["runtime"]["ranks"]) == (True, 3, 2)
    (alone,) = outcomes(folders, 1, name)
    for shared in outcomes(folders, 2, name) + outcomes(folders, 3, name):
        assert shared["terms"] == pytest.approx(alone["terms"], rel=1e-5)
        torch.testing.assert_close(shared["gradients"], alone["gradients"], rtol=1e-7, atol=1e-10)
