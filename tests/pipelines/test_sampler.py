import numpy as np
import pytest

from cpns.pipelines.sampler import StageSampler, rank_slice


def plan(images, **changes):
    settings = {"seed": 1, "task": 2, "stage": 0, "epochs": 2, "views": 2, "batch_size": 128, "ranks": 1}
    return StageSampler(np.arange(images) * 3, **settings | changes)


@pytest.mark.parametrize(
    ("images", "ranks", "sizes"),
    [
        (129, 1, [129]),
        (130, 1, [128, 2]),
        (256, 1, [128, 128]),
        (131, 2, [131]),
        (132, 2, [128, 4]),
        (5, 1, [5]),
    ],
)
def test_a_tail_with_under_two_images_a_rank_joins_the_batch_before(images, ranks, sizes):
    assert [len(batch.ids) for batch in plan(images, ranks=ranks, epochs=1)] == sizes


@pytest.mark.parametrize(("images", "sizes"), [(264, [128, 136]), (288, [128, 128, 32]), (9, [9])])
def test_min_tail_joins_longer_tails(images, sizes):
    assert [len(batch.ids) for batch in plan(images, min_tail=32, epochs=1)] == sizes


def test_every_epoch_shows_every_image_once_and_every_rank_gets_two():
    random = np.random.default_rng(0)
    for _ in range(100):
        ranks = int(random.integers(1, 9))
        images, batch_size = (int(random.integers(2 * ranks, limit)) for limit in (300, 70))
        shown = [[], []]
        for batch in plan(images, ranks=ranks, batch_size=batch_size):
            parts = [batch.ids[rank_slice(len(batch.ids), rank, ranks)] for rank in range(ranks)]
            assert min(map(len, parts)) >= 2
            shown[batch.epoch] += np.concatenate(parts).tolist()
        assert sorted(shown[0]) == sorted(shown[1]) == list(range(0, 3 * images, 3))


def test_too_few_images_for_the_ranks_are_repeated_in_other_views():
    (batch,) = plan(1, ranks=3, epochs=1)
    assert batch.ids.tolist() == [0] * 6
    assert len(np.unique(batch.view_seeds)) == 12


def test_ranks_change_only_whether_an_epochs_tail_is_a_batch_of_its_own():
    random, joined = np.random.default_rng(0), 0
    for _ in range(200):
        ranks = int(random.integers(2, 9))
        images, batch_size = (int(random.integers(2 * ranks, limit)) for limit in (200, 40))
        one, many = (plan(images, ranks=count, batch_size=batch_size) for count in (1, ranks))
        seeds = [np.concatenate([batch.view_seeds for batch in each], axis=1) for each in (one, many)]
        assert np.array_equal(*seeds) and one.steps_per_epoch - many.steps_per_epoch in (0, 1)
        joined += one.steps_per_epoch != many.steps_per_epoch
        on_one = list(one)
        for step, batch in enumerate(many):
            same = one.step_at(step, many.steps_per_epoch)
            assert (batch.epoch, many.epochs_before(step)) == (on_one[same].epoch, one.epochs_before(same))
            assert np.array_equal(batch.ids[: len(on_one[same].ids)], on_one[same].ids)
    assert 20 < joined < 180


def test_batches_follow_from_seed_task_stage_and_epoch():
    def content(epoch=0, **changes):
        batch = list(plan(100, **changes))[epoch]
        return batch.ids.tolist(), batch.view_seeds.tolist()

    for other in (content(seed=2), content(task=3), content(stage=1), content(epoch=1)):
        assert other[0] != content()[0]
        assert other[1] != content()[1]


def test_max_steps_cuts_the_stage_short():
    assert [batch.epoch for batch in plan(256, max_steps=3)] == [0, 0, 1]
    assert plan(256, max_steps=99).steps == 4
