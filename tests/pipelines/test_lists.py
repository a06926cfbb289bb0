"""Datasets that are given as lists."""

import csv
import io
import shutil
from pathlib import Path

import pytest

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.image_folder import load_folder
from folders import CLASSES, command, learn, write_classes
from support import ON_CPU, TINY, results_of

NAMES = {"ant": "=1+1", "bee": 'a, "b"; c', "cat": "<b>é</b>"}
ROWS = [
    (f"my pics/{folder}/{n}.png", name, "train" if n < 3 else "test")
    for folder, name in NAMES.items()
    for n in range(5)
]


@pytest.fixture
def home(tmp_path):
    return write_classes(tmp_path / "pets/my pics", count=5).parent


def table(rows, header=("path", "label", "split"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


def listed(root, home):
    dataset = load_folder(root)
    return sorted(
        (Path(path).relative_to(home).as_posix(), dataset.class_names[label], split)
        for split, images in (("train", dataset.train), ("test", dataset.test))
        for path, label in zip(images.paths, images.labels, strict=True)
    )


AS_SAVED = {
    "plain": table(ROWS),
    "semicolons and a mark": "\ufeff" + table(ROWS, delimiter=";"),
    "tabs": table(ROWS, delimiter="\t", lineterminator="\n"),
    "quotes and capitals": table(
        [(*row[:2], row[2].upper()) for row in ROWS], ("Path", " LABEL", "Split "), quoting=csv.QUOTE_ALL
    ),
    "empty rows": ",,\r\n" + table([*ROWS[:4], ("", "", ""), (), *ROWS[4:], ("", "", "")]),
    "more columns in another order": table(
        [(7, *row[::-1], "") for row in ROWS[::-1]], ("", "split", "label", "path", "")
    ),
    "a title": "sep=;\r\nMy pets, 2026\r\n" + table(ROWS, delimiter=";"),
    "backslashes": table([(path.replace("/", "\\"), *rest) for path, *rest in ROWS]),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_table_works_as_a_spreadsheet_saves_it(home, form):
    (home / "list.CSV").write_bytes(AS_SAVED[form].encode())
    assert listed(home / "list.CSV", home) == ROWS


def test_labels_that_differ_only_in_case_are_refused(home):
    (home / "list.csv").write_text(
        table([*ROWS, *((f"my pics/dog/{n}.png", name, "train") for n, name in enumerate(("Dog", "dog")))])
    )
    with pytest.raises(UserError, match="letter case or spaces: 'Dog', 'dog'"):
        load_folder(home / "list.csv")


def test_without_splits_a_fifth_is_held_out_whatever_the_order(home):
    for name, rows in (("a.csv", ROWS), ("b.csv", ROWS[::-1])):
        (home / name).write_text(table([row[:2] for row in rows], ("path", "label")))
    assert listed(home / "a.csv", home) == listed(home / "b.csv", home)
    assert sorted(name for _, name, split in listed(home / "a.csv", home) if split == "test") == sorted(
        NAMES.values()
    )


@pytest.mark.parametrize("root", ["train.txt", "."])
def test_the_fields_text_files_with_numbers_in_their_order(home, root):
    numbers = dict(zip(NAMES.values(), ("10", "2", "0"), strict=True))
    for split, gap in (("train", " "), ("test", "\t")):
        lines = (f"{path}{gap}{numbers[name]}\r\n" for path, name, own in ROWS if own == split)
        (home / f"{split}.txt").write_text("".join(lines) + "\n")
    assert listed(home / root, home) == [(path, numbers[name], split) for path, name, split in ROWS]
    assert load_folder(home / root).class_names == ["0", "2", "10"]


def test_a_path_in_a_text_file_may_have_a_dot_before_a_space(tmp_path):
    write_classes(tmp_path, ["St.Louis arch"], count=2)
    (tmp_path / "train.txt").write_text(
        "St.Louis arch/0.png St.Louis arch\nSt.Louis arch/1.png St.Louis arch"
    )
    assert load_folder(tmp_path / "train.txt", min_classes=1).class_names == ["St.Louis arch"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("my pics/gone.png", "=1+1", "train"), "there is no file .*gone.png"),
        (ROWS[1], "is listed twice; see list.csv, line 3"),
        (("my pics/../my pics/ant/0.png", "=1+1", "test"), "is in two splits; see list.csv, line 2"),
        (("my pics/dog/0.png", "", "train"), "has no label"),
        (("my pics/dog/0.png", "dog", "tarin"), "'tarin' must be"),
        (("my pics/dog/0.png", "dog", "test"), "dog has no training image"),
        (("my pics/dog/0.png", "dog", "big", "train"), "too many cells"),
    ],
)
def test_a_faulty_row_is_named_by_its_line(home, row, message):
    (home / "list.csv").write_text(table([*ROWS, (), row]))
    with pytest.raises(UserError, match=f"list.csv, line 18.* {message}"):
        load_folder(home / "list.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"name,class\na,b", "a column of files and one of labels"), (b"path,label\n\xe9", "UTF-8")],
)
def test_a_file_that_is_no_such_list(tmp_path, content, message):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_folder(tmp_path / "list.csv")


def test_a_published_recipe_runs_on_a_list_under_its_name_and_class_names_stay_text(home, tmp_path):
    (home / "list.csv").write_text(table(ROWS))
    quick = (
        *TINY[1:],
        *ON_CPU,
        "model.backbone=convnet",
        "scenario.increment=2",
        f"run.dir={tmp_path / 'run'}",
    )
    assert (
        command(
            "train", "+exp=cifar100_der", f"data.root={home / 'list.csv'}", *quick, "scenario.order=native"
        )
        == 0
    )
    results = results_of(tmp_path / "run")
    assert (results["dataset"], results["recipe"]["data.dataset"], results["recipe"]["data.image_size"]) == (
        "pets",
        "folder",
        32,
    )
    moved = shutil.move(home, tmp_path / "moved")
    assert command("resume", tmp_path / "run", f"data.root={moved}/list.csv") == 0
    assert command("report", tmp_path / "run", "--out", tmp_path / "report") == 0
    assert "<b>" not in (tmp_path / "report/index.html").read_text().partition("Classes of each task")[2]
    cells = [cell for row in csv.reader((tmp_path / "report/tables/classes.csv").open()) for cell in row]
    assert any("=1+1" in cell for cell in cells) and not any(cell.startswith("=") for cell in cells)


def test_add_and_eval_take_a_list(home, tmp_path, capsys):
    (home / "list.csv").write_text(table(ROWS))
    assert learn(write_classes(tmp_path / "old", CLASSES[:2]), tmp_path / "first") == 0
    assert (
        command("add", tmp_path / "first", "--data", home / "list.csv", "--out", tmp_path / "run", *ON_CPU)
        == 0
    )
    assert command("eval", tmp_path / "run", home / "list.csv") == 0
    assert "% of 6 images" in capsys.readouterr().out
