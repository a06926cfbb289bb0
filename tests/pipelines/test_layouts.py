"""Folders as people have them are understood, or the message names the cause."""

import csv
import logging
import shlex
import subprocess

import pytest

from cpns.configs.compose import load_config
from cpns.engine.runs.data import make_scenario
from cpns.engine.storage.run_folder import RunFolder
from folders import CLASSES, SMALL, command, files_of, learn, noise, save, write_classes
from support import ON_CPU, SMALLEST, TINY, checkpoint_of, results_of, train, write_class_folders


@pytest.fixture(autouse=True)
def whole_log(caplog):
    caplog.set_level(logging.INFO, "cpns")


def assert_learnt(data, tmp_path, caplog, counts):
    before = files_of(data)
    assert learn(data, tmp_path / "run") == 0
    assert results_of(tmp_path / "run")["classes"] == list(CLASSES) and files_of(data) == before
    assert ", ".join(f"{name} ({counts})" for name in CLASSES) in caplog.text


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("Train Data", "Validation Data"),
        ("trainset", "testset"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/v2/train", "archive/v2/eval"),
        ("pets-train", "pets-dev"),
    ],
)
@pytest.mark.sampled(3)
def test_splits_under_other_names_and_in_wrappers(tmp_path, caplog, train, test):
    write_classes(tmp_path / "data" / train, count=4)
    write_classes(tmp_path / "data" / test, count=3)
    assert_learnt(tmp_path / "data", tmp_path, caplog, "4 + 3")


def test_a_wrapper_is_entered_and_so_is_the_image_folder_of_a_dataset(tmp_path, caplog):
    write_classes(tmp_path / "data/unzipped/Images")
    (tmp_path / "data/unzipped/Annotation/ant").mkdir(parents=True)
    assert_learnt(tmp_path / "data", tmp_path, caplog, "8 + 2")


def test_classes_that_only_sound_like_splits_stay_classes(tmp_path):
    write_classes(tmp_path / "data/train station", ["inside", "outside"], 3)
    write_classes(tmp_path / "data/test tube", ["full", "empty"], 3)
    assert learn(tmp_path / "data", tmp_path / "run") == 0
    assert results_of(tmp_path / "run")["classes"] == ["test tube", "train station"]


def test_each_setting_that_a_refusal_prints_trains_its_reading(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tmp_path / "my data"
    for site in ("Boston", "Paris"):
        write_classes(data / site, CLASSES[:2], count=3)
    rows = (
        f"{path.relative_to(data)},{path.parent.name},{'xyz'[int(path.stem)]}" for path in data.rglob("*.png")
    )

    def classes_of_choices(name):
        assert command("train", *SMALL, f"data.root={data}", "scenario.increment=3") == 1
        lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("    cpns ")]
        runs = [tmp_path / f"{name}{number}" for number in range(len(lines))]
        for run, line in zip(runs, lines, strict=True):
            assert command(*shlex.split(line)[1:], f"run.dir={run}") == 0
        return [results_of(run)["classes"] for run in runs]

    assert classes_of_choices("folders") == [["ant", "bee"], ["Boston", "Paris"]]
    write_lines(data / "labels.csv", ['file,kind,"owner\'s name, ${x}"', *rows])
    assert classes_of_choices("columns") == [["ant", "bee"], ["x", "y", "z"]]


@pytest.mark.parametrize(("splits", "scored"), [(["train"], "held-out"), (["train", "test", "val"], "val")])
def test_the_results_say_what_was_scored(tmp_path, splits, scored):
    for split in splits:
        write_classes(tmp_path / "data" / split, CLASSES[:2], count=3)
    assert learn(tmp_path / "data", tmp_path / "run") == 0
    results = results_of(tmp_path / "run")
    assert (results["evaluated_on"], results["partial_benchmark"]) == (scored, False)


def test_a_benchmark_with_fewer_images_is_recorded_as_partial(tmp_path):
    cifar = write_class_folders(tmp_path / "data", [3, 3], test_count=1)
    assert learn(tmp_path / "data", tmp_path / "run", cifar[0], "scenario.max_tasks=1") == 0
    assert results_of(tmp_path / "run")["partial_benchmark"] is True


@pytest.mark.parametrize("root", ["~photos", "~nouser/x"])
def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch, capsys, root):
    monkeypatch.chdir(tmp_path)
    assert learn(root, "run") == 1
    assert f"There is no folder or list {tmp_path / root}" in capsys.readouterr().err
    write_classes(tmp_path / root, CLASSES[:2], count=3)
    assert learn(root, "run") == 0


def test_a_released_run_keeps_its_reading_and_its_split(tmp_path):
    """Today this folder needs a choice, and its copies are split otherwise."""
    data, run = tmp_path / "data", tmp_path / "run"
    for name in CLASSES:
        write_classes(data / name, ["in", "out"], 5, picture=lambda text: noise(text[:3] + text[-1]))
    assert learn(data, run, "data.layout=legacy", "scenario.max_tasks=1") == 0
    stored = checkpoint_of(run)
    assert stored["image_counts"] == [8, 8]
    del stored["config"]["data"]["layout"]
    RunFolder(run).write_checkpoint(stored)
    (run / "config.yaml").unlink()
    assert learn(data, run) == command("eval", run) == 0 and results_of(run)["classes"] == list(CLASSES)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\r\n" for line in lines).encode("utf-8-sig"))


def tiny_imagenet(root):
    for name in CLASSES:
        write_classes(root / "train" / name, ["images"], 4)
    rows = list(enumerate(CLASSES * 3))
    for split in ("val", "test"):
        write_classes(root / split, ["images"], len(rows))
    write_lines(root / "val/val_annotations.txt", (f"{row}.png\t{name}\t0\t0\t9\t9" for row, name in rows))


def food(root):
    write_classes(root / "images", count=7, suffix="jpg")
    for split, rows in (("train", range(4)), ("test", range(4, 7))):
        write_lines(root / f"meta/{split}.txt", (f"{name}/{row}" for name in CLASSES for row in rows))


def cub(root):
    write_classes(root / "images", count=7)
    rows = list(enumerate(((label, index) for label in range(4) for index in range(7)), 1))
    write_lines(root / "attributes/certainties.txt", ["1 not visible"])
    write_lines(root / "classes.txt", (f"{label} {name}" for label, name in enumerate(CLASSES, 1)))
    write_lines(root / "images.txt", (f"{row} {CLASSES[label]}/{index}.png" for row, (label, index) in rows))
    write_lines(root / "image_class_labels.txt", (f"{row} {label + 1}" for row, (label, _) in rows))
    write_lines(root / "train_test_split.txt", (f"{row} {int(index < 4)}" for row, (_, index) in rows))


@pytest.mark.parametrize("unpack", [tiny_imagenet, food, cub])
def test_public_datasets_train_with_their_own_split(tmp_path, caplog, unpack):
    unpack(tmp_path / "data/unpacked")
    assert_learnt(tmp_path / "data", tmp_path, caplog, "4 + 3")


def test_a_public_dataset_with_listed_files_missing_is_refused(tmp_path, capsys):
    food(tmp_path / "data")
    (tmp_path / "data/images/bee/1.jpg").unlink()
    assert learn(tmp_path / "data", tmp_path / "run") == 1
    assert "bee/1.jpg" in capsys.readouterr().err


def test_add_and_eval_refuse_a_public_dataset_with_listed_files_missing(tmp_path, capsys):
    assert learn(write_classes(tmp_path / "own", ["bee", "elk"]), tmp_path / "known") == 0
    assert learn(write_classes(tmp_path / "other", ["elk", "fox"]), tmp_path / "run") == 0
    food(data := tmp_path / "data")
    (data / "images/bee/1.jpg").unlink()
    assert command("eval", tmp_path / "known", data) == 1
    assert command("add", tmp_path / "run", "--data", data, "--out", tmp_path / "more", *ON_CPU) == 1
    assert capsys.readouterr().err.count("lists 1 images that it lacks") == 2


def test_each_reading_is_printed_as_a_command_that_a_shell_passes_on_unchanged(tmp_path, capsys):
    columns = ["it's $(date) `id`", "${seed}", '"6', "null"]
    images = sorted((data := write_classes(tmp_path / "my photos", ["ant", "bee"])).glob("*/*"))
    with (data / "l.csv").open("w", newline="") as file:
        rows = [
            [path.relative_to(data), *(f"{column}-{row // (column + 1) % 2}" for column in range(4))]
            for row, path in enumerate(images)
        ]
        csv.writer(file).writerows([["file", *columns], *rows])
    assert learn(data, tmp_path / "run") == 1
    printed = [line for line in capsys.readouterr().err.splitlines() if line.lstrip().startswith("cpns ")]
    found = []
    for line in printed:
        shell = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True)
        _, name, *settings = shell.stdout.splitlines()
        found.append((name, make_scenario(load_config(settings)).class_names))
    assert found == [*(("train", [f"{n}-0", f"{n}-1"]) for n in range(4)), ("train", ["ant", "bee"])]


def test_a_warning_of_the_listing_is_stored(tmp_path):
    (write_classes(tmp_path / "data") / "ant/film.mov").touch()
    assert learn(tmp_path / "data", tmp_path / "run", "scenario.max_tasks=1") == 0
    assert "Skipped 1 files in data" in " ".join(results_of(tmp_path / "run")["warnings"])


@pytest.mark.parametrize("test", ["test/eel/0.png", "train/notes/0.txt"])
def test_no_message_advises_deleting_a_datasets_files(tmp_path, capsys, test):
    write_classes(tmp_path / "data/train")
    save(noise(0), tmp_path / "data" / test, format="PNG")
    assert learn(tmp_path / "data", tmp_path / "run") == 1
    message = capsys.readouterr().err.replace(str(tmp_path), "").lower()
    assert "name " in message and "remove" not in message and "delete" not in message


def test_add_asks_whether_a_lone_folder_of_folders_is_a_class(tmp_path, capsys):
    train(tmp_path / "first", *SMALLEST)
    data = write_classes(tmp_path / "data/unzipped", CLASSES[:2])
    add = ("add", tmp_path / "first", "--out", tmp_path / "run", *ON_CPU, "--data")
    assert command(*add, data.parent) == 1
    assert f"name {data} itself" in capsys.readouterr().err
    assert command(*add, data) == 0 and results_of(tmp_path / "run")["classes"][-2:] == ["ant", "bee"]


def test_a_link_upwards_is_no_class_and_skipped_files_are_counted(tmp_path, caplog):
    data = write_classes(tmp_path / "data")
    (data / "self").symlink_to(".")
    (data / "up").symlink_to("..")
    for name in ("ant/IMG_1", "bee/IMG_2", "cat/clip.mov", "cat/Thumbs.db"):
        (data / name).touch()
    (data / "dog/3.png").rename(data / "dog/a photo without its suffix")
    assert_learnt(data, tmp_path, caplog, "8 + 2")
    assert "Skipped 3 files" in caplog.text and "2 with no extension" in caplog.text


def test_a_benchmarks_name_is_refused_for_other_data_and_the_way_out_works(tmp_path, capsys):
    for split in ("train", "test"):
        write_classes(tmp_path / "data" / split, picture=lambda seed: noise(seed, 32))
    quick = (*TINY[1:], *ON_CPU, "model.backbone=convnet", f"run.dir={tmp_path / 'run'}")
    arguments = ("train", "+exp=cifar100_der", f"data.root={tmp_path / 'data'}", *quick)
    assert command(*arguments) == 1
    assert "data.dataset=folder" in capsys.readouterr().err
    assert command(*arguments, "data.dataset=folder") == 0
    assert results_of(tmp_path / "run")["recipe"]["data.dataset"] == "folder"
