import numpy as np
import pytest

from cpns.configs.errors import UserError
from cpns.pipelines.index import Dataset, ImageSet
from cpns.pipelines.scenario import build_scenario, class_order, split_into_tasks


def names(count):
    return [f"c{index}" for index in range(count)]


def images(labels):
    return ImageSet(np.array(labels), paths=[f"c{label}/{row}" for row, label in enumerate(labels)])


@pytest.mark.parametrize(
    ("classes", "start"),
    [(100, [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]), (200, [168, 136, 51]), (1000, [54, 7, 894, 512, 126])],
)
def test_the_default_order_is_the_published_one(classes, start):
    assert class_order(names(classes), "shuffled", 1993, None)[: len(start)] == start


@pytest.mark.parametrize(
    "text", ["class_order: [2, 0, 1]", "\ufeffclass_order:\r\n- 2\r\n- 0\r\n- 1\r\n\r\n"]
)
def test_an_order_is_read_from_a_yaml_file(tmp_path, text):
    (tmp_path / "order.yaml").write_bytes(text.encode())
    assert class_order(names(3), str(tmp_path / "order.yaml"), 0, None) == [2, 0, 1]


@pytest.mark.parametrize("text", ["class_order: [2, 2, 1]", "class_order: [0, 1]", "[0, 1, 2]", "a: [", ""])
def test_a_file_that_is_no_order_is_refused(tmp_path, text):
    (tmp_path / "order.yaml").write_text(text)
    with pytest.raises(UserError, match="order"):
        class_order(names(3), str(tmp_path / "order.yaml"), 0, None)


@pytest.mark.parametrize(
    ("wanted", "message"), [(["c1", "c1"], "2 times"), (["c1", "cc2"], "'cc2'.*mean c2")]
)
def test_named_classes_must_exist_and_be_distinct(wanted, message):
    with pytest.raises(UserError, match=message):
        class_order(names(3), "shuffled", 0, wanted)


@pytest.mark.parametrize(
    ("base", "increment", "sizes"),
    [(None, 4, [4, 4, 3]), (5, 3, [5, 3, 3]), (None, [5, 1, 3, 2], [5, 1, 3, 2]), (2, [1, 4], [2, 1, 4])],
)
def test_task_sizes(base, increment, sizes):
    assert [task.num_new for task in split_into_tasks(11, base, increment)] == sizes


@pytest.mark.parametrize(("base", "increment"), [(12, 1), (None, [6, 6]), (None, 1)])
def test_an_impossible_split_is_refused(base, increment):
    with pytest.raises(UserError, match=r"scenario\.base"):
        split_into_tasks(11, base, increment)


def test_labels_become_positions_in_the_order():
    dataset = Dataset(names(4), images([0, 1, 2, 3, 3]), images([3, 2, 1, 0]))
    order = class_order(dataset.class_names, "shuffled", 0, ["c3", "c0", "c2"])
    scenario = build_scenario(dataset, order, split_into_tasks(3, 2, 1))
    assert scenario.class_names == ["c3", "c0", "c2"]
    for split in (scenario.train, scenario.test):
        assert [scenario.class_names[label] for label in split.labels] == [path[:2] for path in split.paths]
    assert [scenario.train.paths[row] for row in scenario.new_ids(scenario.tasks[1])] == ["c2/2"]
    assert [scenario.test.paths[row] for row in scenario.test_ids(scenario.tasks[0])] == ["c3/0", "c0/3"]


def test_validation_images_come_out_of_the_training_set():
    dataset = Dataset(names(2), images([0] * 20 + [1] * 10), images([1, 0]))
    scenario = build_scenario(dataset, [0, 1], split_into_tasks(2, None, 2), validation=0.2)
    assert np.bincount(scenario.test.labels).tolist() == [4, 2]
    assert sorted([*scenario.train.paths, *scenario.test.paths]) == sorted(dataset.train.paths)


def test_a_task_without_test_images_is_refused():
    with pytest.raises(UserError, match=r"Task 2 \(c2\)"):
        build_scenario(
            Dataset(names(3), images([0, 1, 2]), images([0])), [0, 1, 2], split_into_tasks(3, 2, 1)
        )
