import hashlib
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cpns.configs.errors import UserError
from cpns.pipelines import scan
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.datasets.folders import find_images
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.scenario import Scenario, build_scenario, class_order, split_into_tasks

COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"
JUNK = [".DS_Store", "Thumbs.db", "._x.jpg", "notes.txt", "__MACOSX/x.jpg", ".ipynb_checkpoints/x.jpg"]


def encoded(kind, **options):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


JPEG = encoded("JPEG")


def write(root, *names, content=None):
    """Unless `content` is given, each file is a JPEG with its own path as a comment, so none is a copy."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        own = encoded("JPEG", comment=os.fsencode(root / name))
        (root / name).write_bytes(own if content is None else content)
    return root


def numbered(name, count):
    return [f"{name}/{number}.jpg" for number in range(count)]


def contents(dataset, split, root):
    images = getattr(dataset, split)
    pairs = zip(images.labels, images.paths, strict=True)
    return [(dataset.class_names[label], Path(path).relative_to(root).as_posix()) for label, path in pairs]


def test_a_fifth_of_each_class_is_held_out(tmp_path):
    sizes = {"a": 1, "b": 2, "c": 7, "d": 8, "e": 20}
    files = [file for name, size in sizes.items() for file in numbered(name, size)]
    dataset = load_dataset("folder", write(tmp_path, *files))
    assert np.bincount(dataset.test.labels).tolist() == [0, 1, 1, 2, 4]
    both = contents(dataset, "train", tmp_path) + contents(dataset, "test", tmp_path)
    assert sorted(both) == sorted((file[0], file) for file in files)


def test_the_held_out_images_follow_from_the_class_and_file_names_alone(tmp_path):
    files = numbered(COMPOSED, 20)
    expected = set(sorted(files, key=lambda file: hashlib.sha256(file.encode()).hexdigest())[:4])
    layouts = {
        "among others": [*files, *numbered("aardvark", 3), *numbered("zebra", 9)],
        "alone": files,
        "in a split": [f"train/{file}" for file in files],
        "from macOS": numbered(DECOMPOSED, 20),
    }
    for place, names in layouts.items():
        dataset = load_folder(write(tmp_path / place, *names), min_classes=1)
        held = {f"{name}/{Path(file).name}" for name, file in contents(dataset, "test", tmp_path)}
        assert {file for file in held if file.startswith(COMPOSED)} == expected


def test_one_image_of_one_class_is_trained_on(tmp_path):
    dataset = load_folder(write(tmp_path, "a/1.jpg"), min_classes=1)
    assert (len(dataset.train), len(dataset.test)) == (1, 0)


@pytest.mark.parametrize(
    ("train", "beside", "scored"),
    [
        ("train", ["val"], "val"),
        ("train", ["test"], "test"),
        ("train", ["test", "val"], "val"),
        ("Training", ["Testing", "extra"], "Testing"),
    ],
)
def test_a_given_test_split_is_used(train, beside, scored, tmp_path):
    write(tmp_path, f"{train}/a/1.jpg", f"{train}/b/x/y/1.jpg", *(f"{split}/b/2.jpg" for split in beside))
    dataset = load_folder(tmp_path)
    assert contents(dataset, "train", tmp_path / train) == [("a", "a/1.jpg"), ("b", "b/x/y/1.jpg")]
    assert contents(dataset, "test", tmp_path) == [("b", f"{scored}/b/2.jpg")]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["train/1.jpg"], ["train"]),
        (["bus/1.jpg", "test tube/1.jpg", "train/1.jpg"], ["bus", "test tube", "train"]),
        (["bus/1.jpg", "train/1.jpg", "train/steam/1.jpg"], ["bus", "train"]),
    ],
)
def test_train_can_be_a_class(files, names, tmp_path):
    assert load_folder(write(tmp_path, *files), min_classes=1).class_names == names


def test_named_classes_keep_their_labels_when_a_class_joins_and_accents_match(tmp_path):
    write(tmp_path / "train", "10/1.jpg", "2/1.jpg", "zebra/1.jpg", f"{DECOMPOSED}/1.jpg", "aardvark/1.jpg")
    write(tmp_path / "val", "2/1.jpg", f"{COMPOSED}/1.jpg", "aardvark/1.jpg")
    dataset = load_folder(tmp_path)
    assert dataset.class_names == ["10", "2", "aardvark", COMPOSED, "zebra"]
    order = class_order(dataset.class_names, "native", 0, ["zebra", DECOMPOSED, "2", "10", "aardvark"])
    scenario = build_scenario(dataset, order, split_into_tasks(5, 4, 1))
    labels = dict(zip(scenario.test.paths, scenario.test.labels, strict=True))
    assert labels == {
        str(tmp_path / "val" / n / "1.jpg"): i for n, i in [(COMPOSED, 1), ("2", 2), ("aardvark", 4)]
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "There is no folder .*root"),
        (["."], "root is a file"),
        (["notes.txt"], "root has no class folders"),
        (["a/1.jpg", "a/2.jpg"], r"only one class \(a\)"),
        (["a/1.jpg", "b/notes.txt"], "b holds no images"),
        (["1.jpg", "2.jpg"], "outside any class folder: 1.jpg, 2.jpg"),
        (["1.jpg", "a/1.jpg", "b/1.jpg"], "outside any class folder: 1.jpg"),
        (["train/1.jpg", "test/2.jpg"], "look like splits"),
        (["train/a/1.jpg", "train/b/1.jpg", "test/a/1.jpg", "test/1.jpg"], "test holds images outside"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/c/1.jpg"], "training images lack: c"),
        (["train/a/1.jpg", "train/b/1.jpg", "extra/a/1.jpg"], "could be a class or the training split"),
    ],
)
def test_a_mistake_in_the_layout_is_named(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_folder(write(tmp_path / "root", *files))


def test_two_spellings_of_one_class_are_refused(tmp_path):
    write(tmp_path, f"{COMPOSED}/1.jpg", f"{DECOMPOSED}/1.jpg")
    if len(list(tmp_path.iterdir())) == 1:
        pytest.skip("this file system takes them for one name")
    with pytest.raises(UserError, match="two folders named"):
        load_folder(tmp_path)


def test_a_link_upwards_brings_in_no_other_class_and_a_broken_one_is_named(tmp_path):
    write(tmp_path, "a/1.jpg", "b/1.jpg")
    (tmp_path / "a/all").symlink_to(tmp_path)
    (tmp_path / "a/itself").symlink_to("itself")
    dataset = load_folder(tmp_path)
    assert (len(dataset.train), len(dataset.test)) == (2, 0)
    (tmp_path / "c").symlink_to("unmounted")
    with pytest.raises(UserError, match="c is a broken link"):
        load_folder(tmp_path)


def faults(root):
    dataset = load_folder(root)
    found = scan.scan_images(Scenario(dataset.class_names, [], dataset.train, dataset.test), own_images=True)
    return {Path(path).relative_to(root).as_posix(): cause for path, cause in found.faults.items()}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"])
def test_a_cut_file_is_named_at_start_and_a_trailer_is_no_fault(kind, tmp_path):
    whole, name = encoded(kind), f"b/1.{kind}"
    write(tmp_path, "a/1.jpg")
    assert not faults(write(tmp_path, name, content=whole + b"the video of a motion photo"))
    for content in (whole[: len(whole) * 3 // 4], whole[:3], b""):
        assert list(faults(write(tmp_path, name, content=content))) == [name]


def test_these_faults_are_named_at_start_however_many_files_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "FEW_FILES", 1)
    monkeypatch.setattr(scan, "_SAMPLED_FILES", 1)
    write(tmp_path, *numbered("a", 30), "b/IMG_2.JXL", "b/2.nef")
    write(tmp_path, *numbered("a/cut", 9), content=JPEG[:-50])
    write(tmp_path, "a/empty.jpg", content=b"")
    (tmp_path / "a/link.jpg").symlink_to("gone")
    causes = {
        "b/IMG_2.JXL": "Convert",
        "b/2.nef": "Convert",
        "a/empty.jpg": "empty",
        "a/link.jpg": "broken link",
    }
    causes |= dict.fromkeys(numbered("a/cut", 9), "truncated")
    found = faults(tmp_path)
    assert found.keys() == causes.keys() and all(causes[name] in found[name] for name in causes)


def test_find_images_keeps_files_as_given_and_searches_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "z", "set/b.PNG", "set/a/deep/1.jpg", "set/c d.jfif"))
    write(tmp_path / "set", *JUNK, content=b"")
    assert find_images([Path("z"), Path("set")]) == ["z", "set/a/deep/1.jpg", "set/b.PNG", "set/c d.jfif"]
    shutil.rmtree("set/a/deep")
    for path, message in [("gone", "no file or folder gone"), ("set/a", "no images")]:
        with pytest.raises(UserError, match=message):
            find_images([Path("z"), Path(path)])
