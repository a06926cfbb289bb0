"""A report averages and compares only what belongs together, and its labels imply no cause."""

import shutil
from itertools import count

import numpy as np
import pytest

from cpns.engine.analysis.report.notes import cautions
from cpns.engine.analysis.report.published import published_for
from cpns.engine.analysis.report.rows import make_rows, paired_difference
from cpns.engine.analysis.report.runs import read_runs
from cpns.engine.analysis.report.summaries import runs_table
from cpns.engine.analysis.report.sweeps import find_sweeps
from support import ROOT

OWN = {"method.name": "custom", "method._target_": "lab.Mine"}
PHOTOS = "cifar100_der dataset=folder data.root=photos"
WHOLE = {"accuracy": range(90, 40, -5)}


@pytest.fixture
def add(tmp_path, write_run):
    numbers = count(1)
    return lambda settings=None, preset="cifar100_der", **fields: write_run(
        tmp_path / f"run{next(numbers):02d}", preset, settings=settings, **fields
    )


@pytest.fixture
def rows(tmp_path):
    return lambda: make_rows(read_runs([tmp_path]))


def seeds_of(rows):
    return [sorted(row.by_seed) for row in rows]


def write_fingerprint(folder, first_digest, train=40, test=20, classes=20):
    """As earlier releases wrote it."""
    kind = [("label", "<i4"), ("key", "<u8"), ("size", "<i8"), ("digest", "<u8")]
    splits = {
        split: np.array([(row % classes, row, 9, first_digest + row) for row in range(size)], kind)
        for split, size in (("train", train), ("test", test))
    }
    np.savez(folder / "fingerprint.npz", version=1, **splits)


def test_runs_on_other_images_are_never_seeds_of_one_row(add, rows):
    for seed, (images, last) in enumerate([("aaa", 90), ("bbb", 25), ("aaa", 92)]):
        add({"seed": seed}, PHOTOS, images_digest=images, accuracy=(95, last), cpns_version=f"0.{seed}")
    found = rows()
    assert [(row.label, row.spread("last")[0]) for row in found] == [
        ("DER (images aaa)", 91),
        ("DER (images bbb)", 25),
    ]
    assert "The runs differ in their images: row 1 against row 2." in cautions(found, [])
    assert [record["Version"] for record in runs_table(found, []).records] == ["0.0", "0.2", "0.1"]


def test_released_runs_are_told_apart_by_their_fingerprints(add, rows):
    write_fingerprint(add({"seed": 1}, PHOTOS), 100)
    write_fingerprint(add({"seed": 2}, PHOTOS), 500)
    write_fingerprint(add({"seed": 3}, PHOTOS, images_digest="new", evaluated_on="held-out"), 500)
    assert seeds_of(rows()) == [[1], [2, 3]]


def test_released_runs_without_fingerprints_are_told_apart_by_their_folders(add, rows):
    add({"seed": 1}, PHOTOS)
    add({"seed": 2}, PHOTOS.replace("photos", "others"))
    add({"seed": 3}, PHOTOS)
    assert seeds_of(rows()) == [[1, 3], [2]]


def test_a_run_without_a_record_does_not_join_two_that_differ(add, rows):
    for seed, images in enumerate([None, "aaa", "bbb"]):
        add({"seed": seed}, images_digest=images)
    assert seeds_of(rows()) == [[0, 1], [2]]


def test_cross_validation_is_never_averaged_with_a_test_score(add, rows):
    add({"seed": 1}, PHOTOS)
    add({"seed": 2}, PHOTOS, evaluated_on="cross-validation")
    assert [row.label for row in rows()] == ["DER", "DER (cross-validation)"]


def test_other_code_is_another_row_and_no_point_of_a_sweep(add, rows):
    for seed, code in enumerate(["old", "new", "old"]):
        add(OWN | {"seed": seed}, code={"lab": code}, code_digest=code)
    add(OWN | {"seed": 3})  # of an earlier release
    add(OWN | {"seed": 0, "memory.total": 9}, code={"lab": "third"}, code_digest="third")
    found = rows()
    assert seeds_of(found) == [[0, 2], [1], [3], [0]]
    assert [row.label for row in found[:2]] == ["Mine (code old)", "Mine (code new)"]
    assert "The runs differ in the source of lab: rows 1, 2, 4." in cautions(found, [])
    assert not find_sweeps([found[0], found[3]])


def test_stored_warnings_are_shown(add, rows):
    add(warnings=["3 files cannot be read."])
    add({"memory.total": 9})
    assert cautions(rows(), [])[0] == "Warning in row 1: 3 files cannot be read."


def test_the_results_of_every_release_still_report(tmp_path, rows):
    for version in "1234":
        shutil.copytree(ROOT / f"tests/fixtures/v{version}/tagfex-cpns", tmp_path / version)
    found = rows()
    assert sum(len(row.runs) for row in found) == 4
    assert all(row.label.startswith("TagFex + CPNS") and "images" not in row.label for row in found)


def test_a_label_names_every_difference_or_the_preset(add, rows):
    add(preset="cifar100_fit")
    add(preset="cifar100_fit_best")
    add({"augment.strong": True, "train.rebalance": "prior"}, "cifar100_fit")
    add({"bank.views": 3}, "cifar100_fit_best")
    assert [row.label for row in rows()] == [
        "DER",
        "DER, cifar100_fit_best",
        "DER, augment.strong = true, train.rebalance = prior",
        "DER, 7 settings changed",
    ]


def test_a_label_does_not_credit_a_plugin_with_other_settings(add, rows):
    add()
    add({"train.batch_size": 64}, "cifar100_der_cpns")
    add({"plugin.epsilon": 0.001, "plugin.lam": 1.0}, "cifar100_der_cpns")  # the others' results lack ε
    assert [row.label for row in rows()][1:] == [
        "DER + CPNS, train.batch_size = 64",
        "DER + CPNS, λ = 1, epsilon = 0.001",
    ]


def test_a_label_names_no_setting_that_had_no_effect(add, rows):
    add()
    add({"augment.cutout": 3, "memory.total": 9})  # only augment.strong cuts out
    assert rows()[1].label == "DER, memory.total = 9"


def test_differences_pair_the_seeds_that_both_rows_have(add, rows):
    for seed, first in ((1, 80), (2, 83), (3, 89)):
        add({"seed": seed}, accuracy=(first, 60))
    for seed, first, last in ((1, 80, 61), (2, 83, 63), (4, 10, 10)):
        add({"seed": seed}, "cifar100_der_cpns", accuracy=(first, last))
    add({"seed": 9}, "cifar100_tagfex")
    reference, cpns, unpaired = rows()
    mean, deviation = paired_difference(cpns, reference)
    assert mean.tolist() == [0, 2] and deviation == pytest.approx([0, 2**0.5])
    assert paired_difference(unpaired, reference) is None


def test_no_difference_is_taken_between_other_classes(add, rows):
    add(sizes=[1, 1], classes=["a", "b"])
    add({"scenario.order_seed": 1}, sizes=[1, 1], classes=["b", "a"], accuracy=(99, 62))
    np.testing.assert_array_equal(paired_difference(*rows()[::-1])[0], [np.nan, 2])


def test_a_sweep_over_epochs_allows_for_scaled_milestones_only(add, rows):
    for changes in ("17", "34", "50 train.later.milestones=[1,2,3]"):
        add(preset=f"cifar100_der train.later.epochs={changes}")
    (sweep,) = find_sweeps(rows())
    assert (sweep.setting, sweep.values) == ("train.later.epochs", ["17", "34"])


def test_no_published_figure_stands_beside_a_part_of_a_benchmark(add, rows):
    write_fingerprint(add({"seed": 1}, **WHOLE), 1, train=50_000, test=10_000, classes=100)
    add({"seed": 2}, partial_benchmark=True, **WHOLE)
    write_fingerprint(add({"seed": 3}, **WHOLE), 1, train=500, test=100, classes=100)  # an earlier release's
    whole, *partial = rows()
    assert seeds_of([whole]) == [[1]] and published_for(whole.first).figures == {"last": 65.22, "avg": 75.36}
    assert partial and not any(published_for(run) for row in partial for run in row.runs)
