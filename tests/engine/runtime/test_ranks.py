from functools import cache

import pytest
import torch

from on_ranks import BATCHES
from support import PAIRS, ROOT, checkpoint_of, finish, logged, results_of, same_weights, start_python

load_once = cache(torch.load)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("ranks")
    # A process that has seen a GPU cannot safely fork.
    finish(start_python(ROOT / "tests/on_ranks.py", home, CUDA_VISIBLE_DEVICES=""), timeout=1200)
    return {count: home / str(count) for count in (1, 2, 3)}


def outcomes(folders, count, name):
    return [load_once(folders[count] / f"rank{rank}.pt")[name] for rank in range(count)]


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


@pytest.mark.parametrize("count", [2, 3])
def test_a_pass_with_gradients_does_not_depend_on_the_ranks(folders, count):
    """With the larger batch, the third rank has none."""
    (alone,) = outcomes(folders, 1, "fisher")
    assert all(importance.count_nonzero() > 0.9 * len(importance) for importance in alone)
    torch.testing.assert_close(outcomes(folders, count, "fisher"), [alone] * count, rtol=2e-7, atol=0)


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


def test_between_readings_of_the_losses_no_host_reads_a_value_or_waits_for_another(folders):
    for steps in outcomes(folders, 2, "between"):
        # The ranks meet after 1 step and 16 more, and log after every 15.
        assert [number for number, step in enumerate(steps, 1) if step["reading"]] == [1, 15, 17]
        assert all(step["collectives_after"] for step in steps if step["reading"])
        quiet = [step for step in steps[2:] if not step["reading"]]  # DDP sorts its buckets in the second
        assert {(step["host_reads"], step["collectives_after"]) for step in quiet} == {(0, 0)}


@pytest.mark.parametrize("count", [1, 2, 3])
def test_working_ahead_changes_no_loss(folders, count):
    ahead, in_turn = (logged(folders[count] / name) for name in ("ahead", "whole"))
    assert results_of(folders[count] / "ahead")["runtime"]["steps_ahead"] == 2
    assert ahead.keys() == in_turn.keys()
    for tag, values in in_turn.items():
        assert ahead[tag] == pytest.approx(values, rel=1e-4, abs=1e-6), tag


def test_a_replay_that_is_wrong_on_one_rank_is_refused_on_all(folders):
    assert outcomes(folders, 3, "replay") == [("weight", [1, 1, 1])] * 3


def test_a_fast_path_that_fails_on_one_rank_is_given_up_on_all(folders):
    causes = {"fold_batchnorm": "no fold", "compile": "no C compiler", "cuda_graph": "capture invalidated"}
    for used in outcomes(folders, 2, "faults"):
        for path, cause in causes.items():
            assert used[path] is False and f"on rank 1, RuntimeError: {cause}" in used["given_up"][path]
    assert same_weights(*(checkpoint_of(folders[2] / name)["model"] for name in ("faulty", "plain")))


def test_the_first_rank_alone_lists_the_data_and_the_others_get_its_results_and_errors(folders):
    main, *others = outcomes(folders, 3, "shared")
    assert [each["listings"] for each in (main, *others)] == [1, 0, 0]
    for other in others:
        assert (other["images"], other["error"]) == (main["images"], "no such folder")
        assert other["value"]["rest"][1] == "text"
        assert other["value"]["large"].flatten().tolist() == list(range(2**15))
