from itertools import count

import pytest

from cpns.configs.datasets import DATASETS
from cpns.configs.errors import UserError
from cpns.configs.presets import PUBLISHED
from cpns.engine.analysis.report.notes import cautions, credits
from cpns.engine.analysis.report.published import published_table
from cpns.engine.analysis.report.rows import make_rows
from cpns.engine.analysis.report.runs import read_runs
from cpns.engine.analysis.report.summaries import results_table
from cpns.engine.analysis.report.sweeps import find_sweeps

TEN_TASKS = {"accuracy": range(90, 40, -5)}
GPU = {"device": "NVIDIA H100", "ranks": 2, "threads": 1}


@pytest.fixture
def add(tmp_path, write_run):
    numbers = count(1)

    def add(settings=None, preset="cifar100_der", **fields):
        return write_run(tmp_path / f"run{next(numbers):02d}", preset, settings=settings, **fields)

    return add


def rows_in(folder):
    return make_rows(read_runs([folder]))


def labels_in(folder):
    return [row.label for row in rows_in(folder)]


def cautions_in(folder):
    return cautions(rows_in(folder), read_runs([folder]))


def test_seeds_form_a_row_with_the_sample_deviation(add, tmp_path):
    for seed, accuracy in enumerate([(80, 58), (80, 60), (86, 62)]):
        add({"seed": seed}, accuracy=accuracy, seconds=60.0 * (seed + 1))
    (record,) = results_table(rows_in(tmp_path), []).records
    assert (record["Recipe"], record["Seeds"]) == ("DER", 3)
    assert record["Last"] == pytest.approx((60, 2))
    assert record["Avg"] == pytest.approx((71, 7**0.5))  # 69, 70 and 74
    assert record["Base forgetting"] == pytest.approx((22, 2))  # 22, 20 and 24
    assert record["Minutes"] == pytest.approx((2, 1))
    assert cautions_in(tmp_path) == []


def test_unfinished_and_shorter_runs_are_never_averaged_with_whole_ones(add, tmp_path):
    add({"seed": 1}, finished=False)
    add({"seed": 2}, accuracy=(80, 60, 40))
    add({"seed": 3})
    (add({"seed": 4}) / "results.json").unlink()
    assert labels_in(tmp_path) == ["DER", "DER (stopped after 2 tasks)", "DER (unfinished: 2 tasks)"]
    tasks, _, unfinished, waiting = cautions_in(tmp_path)
    assert "tasks=3, classes=30 (row 1); tasks=2, classes=20 (row 2)" in tasks
    assert unfinished.startswith("Unfinished: row 3.")
    assert waiting == "No task has ended yet in run04."


def test_a_repeated_seed_is_not_a_further_sample(add, tmp_path):
    add({"seed": 1}, runtime=GPU)
    first = add({"seed": 1})
    add({"seed": 2})
    add({"seed": 2})
    rows = make_rows(read_runs([tmp_path, first]))
    assert [[run.name for run in row.runs] for row in rows] == [["run01"], ["run02", "run03"], ["run04"]]
    assert [row.label for row in rows] == ["DER [run01]", "DER [run02]", "DER [run04]"]


def test_labels_name_what_differs_but_not_what_a_method_brings(add, tmp_path):
    small = {"model.backbone": "convnet"}
    add(small)
    add(small, "cifar100_tagfex")
    add(small, "cifar100_der_cpns")
    add(small | {"plugin.beta": 0.0}, "cifar100_der_cpns")
    add(small | {"plugin.beta": 0.0, "memory.total": 500}, "cifar100_der_cpns")
    add(small | {"method.name": "custom", "method._target_": "lab.methods.Mine"})
    assert labels_in(tmp_path) == [
        *("DER", "TagFex", "DER + CPNS", "DER + CPNS, β = 0"),
        *("DER + CPNS, memory.total = 500, β = 0", "Mine"),
    ]


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        ({"model.backbone": "resnet32"}, {}, "backbone: model.backbone=resnet18, model.stem=small (row 1); "),
        ({"augment.flip": False}, {}, "augmentation: augment.flip=true (row 1); augment.flip=false (row 2)"),
        ({"memory.total": 500}, {}, "memory: memory.total=2000 (row 1); memory.total=500 (row 2)"),
        ({"method.name": "lwf"}, {"nme": None}, "memory: memory.total=2000 (row 1); no exemplars (row 2)"),
        ({"scenario.order_seed": 1}, {}, "dataset or split: scenario.order_seed=1993 (row 1); "),
        ({"data.validation": 0.1}, {}, "the test set (row 1); validation, 10 % of the training set (row 2)"),
        ({"seed": 2}, {"runtime": GPU}, "compared: CPU, threads=1 (row 1); NVIDIA H100, 2 ranks (row 1)"),
        ({"seed": 2}, {"classes": list("abcdefghijklmnopqrst")}, "their classes: row 1 against row 2"),
        ({"method.name": "icarl"}, {"rule": "nme"}, "prediction rule: head (row 1); nme (row 2)"),
        ({"method.name": "tagfex_p"}, {"reconstructed": ["tagfex_p"]}, "TagFex-P is our reconstruction"),
    ],
)
def test_the_report_says_what_makes_a_comparison_unfair(add, tmp_path, settings, fields, expected):
    add()
    add(settings, **fields)
    (caution,) = (caution for caution in cautions_in(tmp_path) if "their seeds" not in caution)
    assert expected in caution


def test_settings_that_have_no_effect_raise_no_caution(add, tmp_path):
    add()
    add({"model.widths": [4], "augment.cutout": 3})
    assert cautions_in(tmp_path) == []


def test_a_published_figure_stands_only_beside_the_papers_whole_recipe(add, tmp_path):
    add({"seed": 7}, "cifar100_der_cpns", **TEN_TASKS)
    add({"plugin.distance": "mse"}, "cifar100_der_cpns", **TEN_TASKS)
    add(preset="cifar100_der split=50-10", accuracy=range(6), sizes=[50, 10, 10, 10, 10, 10])
    add(preset="imagenet1k_lucir_geodl split=500-20", accuracy=range(26), sizes=[500] + [20] * 25)
    add({"train.epoch_scale": 0.5}, **TEN_TASKS)
    add({"data.validation": 0.1}, **TEN_TASKS)
    add()  # scenario.max_tasks=2, which is no part of the recipe
    rows = rows_in(tmp_path)
    columns = ("Published Last", "Published Avg", "Published Base forgetting")
    assert [tuple(record[name] for name in columns) for record in results_table(rows, []).records] == [
        *((66.21, 76.93, None), (65.12, 76.05, None), (65.27, 72.60, None), (None, 62.20, 15.11)),
        *[(None, None, None)] * 3,
    ]
    cpns, cafeboost = credits(rows)
    assert "rows 1-3 are from Zhang, Chu and Li" in cpns
    assert "row 4 are from the appendix of CafeBoost" in cafeboost


def test_every_published_figure_belongs_to_a_preset():
    for source in published_table()["sources"]:
        for preset, *settings in map(str.split, source["figures"]):
            splits = DATASETS[PUBLISHED[preset][0]].splits
            assert not settings or settings[0].removeprefix("split=") in splits


def test_a_sweep_is_the_finished_rows_that_differ_in_one_setting(add, tmp_path):
    for total in (1000, 2000, 500):
        add({"memory.total": total})
    add({"memory.total": 100, "train.batch_size": 64})
    add({"memory.total": 200}, finished=False)
    add({"augment.flip": False})
    (sweep,) = find_sweeps(rows_in(tmp_path))
    assert (sweep.setting, sweep.values) == ("memory.total", ["500", "1000", "2000"])
    assert [row.number for row in sweep.rows] == [3, 1, 2]


@pytest.mark.parametrize(
    ("base", "increment", "expected"), [(None, 4, [4, 8, 9]), (5, 2, [5, 7, 9]), (5, [1, 3, 2], [5, 6, 9])]
)
def test_an_older_run_gets_its_tasks_from_its_recipe(add, base, increment, expected):
    split = {"scenario.base": base, "scenario.increment": increment}
    folder = add(split, accuracy=(3, 2, 1), classes=list("abcdefghi"), task_sizes=None, base_forgetting=None)
    (row,) = rows_in(folder)
    assert row.first.classes_seen == expected
    assert row.spread("base_forgetting") is None


def test_runs_are_found_at_any_depth_and_a_link_loop_ends(write_run, tmp_path):
    write_run(tmp_path / "a" / "seed1")
    write_run(tmp_path / "b" / "seed1")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert [run.name for run in read_runs([tmp_path])] == ["a/seed1", "b/seed1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no run"),
        ('{"version": 1, "fin', "results.json is damaged"),
        ("[1]", "is not from `cpns train`"),
        ('{"version": 2}', "Upgrade cpns"),
    ],
)
def test_a_folder_that_cannot_be_read_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "results.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_runs([tmp_path])


def test_a_name_labels_a_row_and_a_shared_start_makes_no_other(add, tmp_path):
    add({}, name="Ours & =1+1")
    add({})
    add({"model.backbone": "resnet32"})
    add({"seed": 2}, inherited_tasks=1, started_from="elsewhere")
    rows = rows_in(tmp_path)
    assert [(row.label, len(row.runs)) for row in rows] == [
        ("Ours & =1+1", 1),
        ("DER", 2),
        ("DER, backbone = resnet32", 1),
    ]


def test_a_row_has_one_colour_in_every_figure(add, tmp_path):
    charts = pytest.importorskip("cpns.engine.analysis.report.charts")
    for lam in range(9):
        add({"plugin.lam": float(lam)}, "cifar100_der_cpns")
    rows, colours = rows_in(tmp_path), {}
    for figure in (*charts.accuracy_curves(rows), charts.accuracy_against_time(rows)):
        for line in figure.axes[0].lines:
            colours.setdefault(line.get_label(), set()).add(line.get_color())
    own = [colours[row.title] for row in rows]
    assert all(len(each) == 1 for each in own) and len(set.union(*own)) == 9
