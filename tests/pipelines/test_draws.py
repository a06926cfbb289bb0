import hashlib
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from cpns.kernels.augment.params import Op
from cpns.pipelines.augment.autoaugment import as_arrays, strength, sub_policies
from cpns.pipelines.augment.draws import draw_crop_boxes, draw_params
from cpns.pipelines.augment.policy import Policy

STRONG = Policy(32, "pad", 4, True, 63 / 255, "cifar10", 16, (0.5,) * 3, (0.25,) * 3)
SEEDS = np.arange(100_000, dtype=np.uint64)  # consecutive seeds are the hardest for a hash


def test_shifts_flips_brightness_and_cutout_are_uniform_and_independent():
    params = draw_params(STRONG, SEEDS)
    cells = np.bincount((params.shift[:, 0] + 4) * 9 + params.shift[:, 1] + 4)
    assert len(cells) == 81 and stats.chisquare(cells).pvalue > 1e-3
    assert params.flip.mean() == pytest.approx(0.5, abs=0.01)
    assert stats.kstest(params.brightness, "uniform", (1 - 63 / 255, 2 * 63 / 255)).pvalue > 1e-3
    for spans in (params.cutout[:, [0, 2]], params.cutout[:, [1, 3]]):
        found, counts = np.unique(spans, axis=0, return_counts=True)
        assert found.tolist() == [[max(centre - 8, 0), min(centre + 8, 32)] for centre in range(32)]
        assert stats.chisquare(counts).pvalue > 1e-3
    draws = np.column_stack(
        [params.shift, params.flip, params.brightness, params.cutout[:, :2], params.ops[:, 0]]
    )
    with_next_view = np.hstack([draws[:-1], draws[1:]])
    assert np.abs(np.corrcoef(with_next_view.T) - np.eye(14)).max() < 0.015


@pytest.mark.parametrize("name", ["cifar10", "imagenet"])
def test_autoaugment_applies_each_operation_with_its_probability_and_a_fair_sign(name):
    assert len(sub_policies(name)) == 25
    expected = np.zeros((len(Op), len(Op)))
    for (first, p, _), (second, q, _) in sub_policies(name):
        expected[np.ix_([first, Op.NONE], [second, Op.NONE])] += np.outer([p, 1 - p], [q, 1 - q]) / 25
    params = draw_params(replace(STRONG, autoaugment=name), SEEDS)
    found = np.zeros_like(expected)
    np.add.at(found, tuple(params.ops.T), 1 / len(SEEDS))
    np.testing.assert_allclose(found, expected, atol=0.004)
    assert (params.strengths[params.ops == Op.ROTATE] > 0).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("name", "released"), [("cifar10", "b6e488f88259f6f6"), ("imagenet", "e11adc759307aed7")]
)
def test_torchvision_still_has_the_sub_policies_that_stored_runs_were_trained_with(name, released):
    assert hashlib.sha256(b"".join(array.tobytes() for array in as_arrays(name))).hexdigest()[:16] == released


def test_levels_map_to_the_published_strengths():
    assert [strength(Op.POSTERIZE, level, -1) for level in range(10)] == [8, 8, 7, 7, 6, 6, 5, 5, 4, 4]
    ops = (Op.SHEAR_Y, Op.TRANSLATE_X, Op.ROTATE, Op.COLOR, Op.SOLARIZE)
    assert [strength(op, 3, -1) for op in ops] == pytest.approx([-0.1, -50 / 331, -10, 0.7, 512 / 3])


def test_a_view_depends_on_its_seed_and_not_on_its_batch():
    seeds = np.array([2**64 - 1, 0, 7, 2**63], np.uint64)
    together, alone = draw_params(STRONG, seeds), draw_params(STRONG, seeds[2:3])
    for field in fields(together):
        if field.name != "fill":  # the policy's, not a draw
            np.testing.assert_array_equal(getattr(together, field.name)[2:3], getattr(alone, field.name))


def test_augmentations_that_are_off_do_nothing():
    off = replace(STRONG, crop="resized", flip=False, brightness=0, autoaugment="none", cutout=0)
    params = draw_params(off, SEEDS[:100])
    assert not (params.shift.any() or params.flip.any() or params.ops.any())
    assert (params.brightness == 1).all() and (params.cutout[:, :2] == params.cutout[:, 2:]).all()


@pytest.mark.parametrize(
    ("shape", "min_area"),
    [((375, 500), 0.08), ((375, 500), 0.5), ((400, 60), 0.08), ((5, 300), 0.08), ((3, 3), 0.08)],
)
def test_crop_boxes_are_distributed_as_torchvisions(shape, min_area):
    torch.manual_seed(0)
    image = torch.empty(3, *shape)
    theirs = np.array(
        [RandomResizedCrop.get_params(image, (min_area, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    )
    ours = draw_crop_boxes(np.tile(shape, (20_000, 1)), SEEDS[:20_000], min_area)
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()

    def statistics(boxes):
        return [*boxes.T, boxes[:, 2] * boxes[:, 3], boxes[:, 3] / boxes[:, 2]]

    for our_values, their_values in zip(statistics(ours), statistics(theirs), strict=True):
        assert stats.ks_2samp(our_values, their_values, method="asymp").pvalue > 1e-3
