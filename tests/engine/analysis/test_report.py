import csv
import re
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from cpns.configs.errors import UserError
from cpns.engine.analysis import output
from cpns.engine.analysis.report import charts
from cpns.engine.analysis.report.diagnostics import read_diagnostics
from cpns.engine.analysis.report.rows import make_rows
from cpns.engine.analysis.report.runs import read_runs
from cpns.engine.commands import report

NAMES = ["<b>=1+1 & 50%_x", "=1+1", "$x$", "a|b", r"$\oops$"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_keeps_names_as_text_and_needs_no_torch(write_run, tmp_path):
    fields = {"accuracy": (90, 80, 70, 60, 50), "sizes": [1] * 5, "classes": NAMES}
    write_run(tmp_path / "runs" / "<i>", "cifar100_der_cpns", **fields)  # it has no TensorBoard events
    (write_run(tmp_path / "runs" / "waiting") / "results.json").unlink()
    program = "import sys; sys.modules['torch'] = None; from cpns.engine.cli import main; sys.exit(main())"
    arguments = ["report", tmp_path / "runs", "--out", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    page = Page(tmp_path / "out" / "index.html")
    assert {*NAMES, "<i>", "no results yet"} <= set(page.texts)
    assert not page.tags & {"b", "i", "script"}
    assert all(link.startswith(("data:", "#")) for link in page.links)
    figures = sorted(path.name for path in (tmp_path / "out" / "figures").iterdir())
    assert figures == [
        f"{name}.{kind}" for name in ("accuracy-1", "tasks-row1", "time") for kind in ("pdf", "png")
    ]
    assert sum(link.startswith("data:image/png") for link in page.links) == 3
    with (tmp_path / "out" / "tables" / "classes.csv").open(encoding="utf-8") as file:
        assert [line["Classes"] for line in csv.DictReader(file)] == [NAMES[0], "'=1+1", *NAMES[2:]]


def test_figures_hold_the_means_and_keep_names_as_text(write_run, tmp_path):
    fields = {"sizes": [1, 1], "classes": NAMES[2:4]}
    write_run(tmp_path / "a", accuracy=(80, 60), confusion=[[70, 30], [0, 100]], **fields)
    write_run(
        tmp_path / "b", accuracy=(90, 50), confusion=[[90, 10], [10, 90]], settings={"seed": 2}, **fields
    )
    write_run(tmp_path / "c", accuracy=(86, 52), settings={"memory.total": 9}, **fields)
    rows = make_rows(read_runs([tmp_path]))
    with output.figure_style():
        (curves,), matrices = charts.accuracy_curves(rows), charts.task_matrices(rows[0])
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            svg = output.write_figure(matrices, tmp_path / "tasks.svg").decode()
    lines = [[line.get_xydata().tolist() for line in axes.lines] for axes in curves.axes]
    assert lines == [
        [[[1, 85], [2, 55]], [[1, 86], [2, 52]]],
        [[[1, 0], [2, 0]], [[1, 6], [2, -8]]],
    ]  # seed 1 alone
    accuracy, confusion = (axes.collections[0].get_array().filled(np.nan) for axes in matrices.axes)
    np.testing.assert_array_equal(accuracy, [[85, np.nan], [55, 55]])
    np.testing.assert_array_equal(confusion, [[80, 20], [5, 95]])
    assert re.search(r">\$x\$ +1</text>", svg)


def test_arithmetic_is_drawn_for_each_benchmark_beside_its_published_results(write_run, tmp_path):
    runs = tmp_path / "runs"
    for seed, last in ((1, 60), (2, 70)):
        write_run(
            runs / f"a{seed}", "cifar100_strong", accuracy=[last] * 10, pflop=2, settings={"seed": seed}
        )
    write_run(runs / "b", "cifar100_ranpac", accuracy=[88] * 10, pflop=2.2)
    write_run(runs / "c-shorter", pflop=1)
    write_run(runs / "d-of-an-earlier-release", accuracy=[50] * 10)
    with output.figure_style():
        scratch, pretrained, shorter = charts.accuracy_against_arithmetic(make_rows(read_runs([runs])))

    def points(axes):
        return [tuple(xy) for line in axes.lines if line.get_marker() != "None" for xy in line.get_xydata()]

    avg, last = map(points, scratch.axes)
    assert (avg[0], len(avg), scratch.axes[0].get_xscale()) == ((2, 65), 7, "log")
    assert (98.74, 75.36) in avg and (98.74, 65.22) in last
    assert [y for _, y in points(pretrained.axes[1])] == [88, 83.4, 87.0, 89.0]
    assert points(shorter.axes[0]) == [(1, 70)]
    report.main([str(runs), "--out", str(tmp_path / "out")])
    with (tmp_path / "out/tables/results.csv").open(encoding="utf-8") as file:
        assert [line["PFLOP"] for line in csv.DictReader(file)] == ["2.0", "2.2", "1.0", ""]
    assert (tmp_path / "out/figures/arithmetic-3.png").exists()


def test_diagnostics_join_the_stages_and_drop_what_an_interrupted_attempt_logged(tmp_path):
    attempts = {
        1: [("train/cpns_intra_risk", 1, 5), ("accuracy/head", 50, 5), ("intra/cpns_intra_risk", 9, 8)],
        6: [
            ("intra/cpns_intra_risk", 2, 7),
            ("joint/cpns_intra_risk", 3, 9),
            ("accuracy/during_training", 1, 9),
        ],
    }
    for first_step, readings in attempts.items():
        with SummaryWriter(tmp_path / "tensorboard", purge_step=first_step) as writer:
            for reading in readings:
                writer.add_scalar(*reading)
    found = read_diagnostics(tmp_path)
    assert {name: term.tolist() for name, term in found.terms.items()} == {
        "intra_risk": [[5, 1], [7, 2], [9, 3]]
    }
    assert found.task_ends == [5]


def test_a_run_that_has_only_begun_gives_a_page(write_run, tmp_path):
    (write_run(tmp_path / "run") / "results.json").unlink()
    report.main([str(tmp_path / "run"), "--out", str(tmp_path / "out")])
    assert "No task has ended yet in run." in Page(tmp_path / "out" / "index.html").texts


def test_mistakes_are_named(write_run, tmp_path):
    run = write_run(tmp_path / "run")
    with pytest.raises(UserError, match="absent is not a folder"):
        report.main([str(tmp_path / "absent"), "--out", str(tmp_path)])
    with pytest.raises(UserError, match=r"Cannot write .* another --out"):
        report.main([str(run), "--out", str(run / "config.yaml")])
