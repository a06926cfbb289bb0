"""The table for a paper, and the figures that go beside it."""

import re
import shutil
import subprocess
from itertools import count

import pytest

from cpns.engine.analysis.report.paper import paper_table
from cpns.engine.analysis.report.rows import make_rows
from cpns.engine.analysis.report.runs import read_runs
from cpns.engine.analysis.table import Table
from cpns.engine.commands import report

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, write_run):
    folder, numbers = tmp_path_factory.mktemp("runs"), count()

    def add(preset, scores, sizes, **fields):
        for seed, score in enumerate(scores):
            accuracy, run = [score] * len(sizes), folder / f"{next(numbers):02d}"
            write_run(run, preset, settings={"seed": seed}, accuracy=accuracy, sizes=sizes, **fields)

    add("cifar100_der", (70, 72, 74), [10] * 10)
    add("cifar100_der_cpns", (79, 80, 81), [10] * 10)
    add("cifar100_joint", (90, 90, 90), [10] * 10)
    add("cifar100_der split=50-10", (60, 61, 62), [50] + [10] * 5)
    add("cub200_der", (40, 41, 42), [100] + [20] * 5, partial_benchmark=True)
    add("cub200_tagfex", (30, 31, 32), [100] + [20] * 5, partial_benchmark=True)
    add("cub200_foster", (99,), [100, 20], finished=False)
    return folder


def cells(table):
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.as_markdown().splitlines()]
    return {line[0]: line[1:] for line in lines if line}


def test_methods_are_rows_and_splits_are_columns_with_the_best_in_bold(runs):
    table = paper_table(make_rows(read_runs([runs])))
    found = cells(table)
    assert found["Method"][::2] == [
        *("CIFAR-100 10-10 Avg", "CIFAR-100 50-10 Avg", "CUB-200 (partial) 100-20 Avg")
    ]
    assert found["DER"][::2] == ["72.00 ± 2.00", "61.00 ± 1.00", "**41.00 ± 1.00**"]
    assert found["DER + CPNS"] == ["**80.00 ± 1.00**"] * 2 + ["-"] * 4
    assert found["Joint"][0] == "90.00 ± 0.00"
    assert found["DER (quoted)"] == ["75.36", "65.22", "72.60", "65.27", "-", "-"]
    assert found["TagFex + CPNS (quoted)"][2] == "**76.89**"
    assert not any("FOSTER" in name for name in found)  # ours is unfinished, and its paper's has ResNet-32
    *_, erratum, cpns = table.notes
    assert erratum.endswith(": DER on CIFAR-100 10-10.") and cpns.endswith("; DER on CIFAR-100 50-10.")


def test_a_changed_recipe_does_not_pass_for_the_quoted_method(write_run, tmp_path):
    write_run(tmp_path / "short", settings={"train.epoch_scale": 0.1}, accuracy=[50] * 10)
    write_run(tmp_path / "cut", "cifar100_tagfex")
    found = cells(paper_table(make_rows(read_runs([tmp_path]))))
    assert found["Method"][::2] == ["CIFAR-100 10-10, 2 tasks Avg", "CIFAR-100 10-10 Avg"]
    assert found[r"DER, train.epoch\_scale = 0.1"] == ["-", "-", "50.00", "50.00"]
    assert found["DER (quoted)"][:2] == ["-", "-"]


def test_a_line_has_one_recipe_in_all_its_columns(write_run, tmp_path):
    short = {"train.epoch_scale": 0.1}
    write_run(tmp_path / "a", accuracy=[75] * 10)
    write_run(tmp_path / "b", settings=short, accuracy=[50] * 10)
    write_run(tmp_path / "c", "cifar100_der split=5-5", settings=short, accuracy=[40] * 20, sizes=[5] * 20)
    found = cells(paper_table(make_rows(read_runs([tmp_path]))))
    assert found["DER"][::2] == ["75.00", "-"]
    assert found[r"DER, train.epoch\_scale = 0.1"][::2] == ["50.00", "40.00"]


@pytest.mark.parametrize(("other_rate", "lines"), [(0.5, 1), (0.2, 2)])
def test_recipes_with_too_many_changes_to_name_share_a_line_only_if_equal(
    write_run, tmp_path, other_rate, lines
):
    changes = {"train.batch_size": 8, "train.min_tail": 4, "augment.padding": 1, "train.first.lr": 0.3}
    write_run(tmp_path / "a", settings=changes | {"train.later.lr": 0.5}, accuracy=[50] * 10)
    other = changes | {"train.later.lr": other_rate}
    write_run(tmp_path / "b", "cifar100_der split=5-5", settings=other, accuracy=[40] * 20, sizes=[5] * 20)
    found = cells(paper_table(make_rows(read_runs([tmp_path]))))
    assert sum("5 settings changed" in name for name in found) == lines


def test_the_notes_say_where_a_columns_lines_are_not_comparable(write_run, tmp_path):
    write_run(tmp_path / "der", accuracy=[75] * 10)
    write_run(tmp_path / "ranpac", "cifar100_ranpac", accuracy=[90] * 10, nme=None)
    notes = paper_table(make_rows(read_runs([tmp_path]))).notes
    vit = "timm/vit_base_patch16_224.augreg_in21k"
    assert f"Backbone on CIFAR-100 10-10: resnet18 (DER); pretrained {vit} (RanPAC)." in notes
    assert "Memory on CIFAR-100 10-10: memory.total=2000 (DER); no exemplars (RanPAC)." in notes


def typeset(folder, body):
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (folder / "paper.tex").write_text(f"{start}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", timeout=120)
    assert done.returncode == 0, re.findall("^!.*", done.stdout, re.MULTILINE)


@pytest.mark.slow
@needs_latex
def test_a_reports_tables_and_vector_figures_go_into_a_paper(runs, tmp_path):
    report.main([str(runs), "--out", str(tmp_path)])
    tables, figures = sorted(tmp_path.glob("tables/*.tex")), sorted(tmp_path.glob("figures/*.pdf"))
    assert tmp_path / "tables/paper.tex" in tables and len(figures) > 5
    assert not any(b"/Subtype /Image" in figure.read_bytes() for figure in figures)
    parts = [rf"\input{{{table}}}" for table in tables]
    parts += [rf"\includegraphics[width=\linewidth]{{{figure}}}" for figure in figures]
    typeset(tmp_path, "\n\n".join(parts))


@needs_latex
def test_latex_compiles_whatever_letters_a_name_has(tmp_path):
    names = [*map(chr, range(0x20, 0x180)), "חתול", "猫", "😀", "e\u0301", "–—‘’“”°"]
    typeset(tmp_path, Table("t", "T", [{"Class": " ".join(names)}]).as_latex())
