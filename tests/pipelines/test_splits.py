"""Which images are scored, and that no copy of them is learnt."""

import shutil
from pathlib import Path

from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.scenario import build_scenario, split_into_tasks
from listed import ROWS, TRAINING, csv_text, examples, place, put, read


def test_the_dataset_says_which_split_is_scored(tmp_path):
    place(tmp_path, ROWS, "{s}/{c}/{n}.jpg")
    assert load_folder(tmp_path).test_name == "test"
    place(tmp_path, [(50, "ant", "test")], "valid/{c}/{n}.jpg")
    assert load_folder(tmp_path).test_name == "val" and read(tmp_path) == [*TRAINING, (50, "ant", "test")]


def test_copies_stay_on_one_side_of_our_split(tmp_path):
    rows = examples(train=10, test=0)
    for pattern in ("{c}/{n}.jpg", "{c}/{n} copy.jpg", "{c}/old/{n}.jpg"):
        paths = place(tmp_path / "a", rows, pattern)
    shutil.copy(tmp_path / "a" / paths[0][0], tmp_path / "a/bee/stray.jpg")
    listed = [
        (path.relative_to(tmp_path), path.parts[len(tmp_path.parts) + 1]) for path in tmp_path.rglob("*.jpg")
    ]
    for root in (tmp_path / "a", put(tmp_path, "l.csv", csv_text([("path", "label"), *listed]))):
        dataset = load_folder(root)
        learnt, scored = ([Path(path).read_text() for path in s.paths] for s in (dataset.train, dataset.test))
        assert not set(learnt) & set(scored) and (len(learnt), len(scored)) == (73, 18)


def test_copies_stay_on_one_side_of_a_validation_split(tmp_path):
    for pattern in ("{s}/{c}/{n}.jpg", "{s}/{c}/{n} copy.jpg"):
        place(tmp_path, examples(train=10), pattern)
    scenario = build_scenario(load_folder(tmp_path), [0, 1, 2], split_into_tasks(3, None, 3), validation=0.2)
    learnt, scored = ({Path(path).read_text() for path in s.paths} for s in scenario.splits.values())
    assert not learnt & scored and (len(learnt), len(scored)) == (24, 6)


def test_a_test_image_that_is_a_training_image_is_not_scored(tmp_path):
    place(tmp_path, ROWS, "{s}/{c}/{n}.jpg")
    put(tmp_path, "test/ant/again.jpg", 0)
    put(tmp_path, "test/bee/mislabelled.jpg", 1)
    assert read(tmp_path) == ROWS
    assert len(read(tmp_path, layout="legacy")) == len(ROWS) + 2
