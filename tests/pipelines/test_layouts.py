"""Folders as people have them are understood, or the message names the cause."""

import logging

import pytest

from folders import CLASSES, command, files_of, learn, noise, save, write_classes
from support import ON_CPU, SMALLEST, TINY, results_of, train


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


def test_folders_with_the_same_subfolders_are_pointed_out(tmp_path, caplog):
    for part in ("fold1", "fold2"):
        write_classes(tmp_path / "data" / part, count=2)
    assert learn(tmp_path / "data", tmp_path / "run") == 0
    assert "the same subfolders" in caplog.text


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


@pytest.mark.parametrize("test", ["test/0.png", "test/unknown/0.png", "train/notes/0.txt"])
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
    for name in ("ant/IMG_1", "bee/IMG_2", "bee/.IMG_3.jpg.icloud", "cat/clip.mov", "cat/Thumbs.db"):
        (data / name).touch()
    assert_learnt(data, tmp_path, caplog, "8 + 2")
    assert "Skipped 4 files" in caplog.text
    assert "2 with no extension" in caplog.text and "1 .icloud" in caplog.text


def test_a_benchmarks_name_is_refused_for_other_data_and_the_way_out_works(tmp_path, capsys):
    for split in ("train", "test"):
        write_classes(tmp_path / "data" / split, picture=lambda seed: noise(seed, 32))
    quick = (*TINY[1:], *ON_CPU, "model.backbone=convnet", f"run.dir={tmp_path / 'run'}")
    arguments = ("train", "+exp=cifar100_der", f"data.root={tmp_path / 'data'}", *quick)
    assert command(*arguments) == 1
    assert "data.dataset=folder" in capsys.readouterr().err
    assert command(*arguments, "data.dataset=folder") == 0
    assert results_of(tmp_path / "run")["recipe"]["data.dataset"] == "folder"
