"""A run goes on only with the images that it began with, and an unreadable file never costs it."""

import io
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cpns.configs.compose import load_config
from cpns.engine.runs.data import make_scenario
from cpns.engine.training.trainer import Trainer
from folders import CLASSES, SMALL, command, files_of, learn, noise, save, spoil, write_classes
from support import ON_CPU, ROOT, SMALLEST, assert_same_run, results_of, train


@pytest.fixture
def data(tmp_path):
    """BMP files, whose size says nothing of their pixels."""
    write_classes(tmp_path / "data/train", suffix="bmp")
    return write_classes(tmp_path / "data/test", count=3, suffix="bmp").parent


def swap(first, second):
    first.rename(spare := first.with_name("spare"))
    second.rename(first)
    spare.rename(second)


def kept(run, kind):
    with zipfile.ZipFile(run / "images.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith(kind)]
        return {name: Image.open(io.BytesIO(archive.read(name))).tobytes() for name in names}


CHANGES = {
    "swapped classes": (lambda data: swap(data / "train/ant", data / "train/bee"), ["ant", "bee"]),
    "renamed": (lambda data: (data / "train/bee/3.bmp").rename(data / "train/bee/x.bmp"), ["bee", "x.bmp"]),
    "deleted test image": (lambda data: (data / "test/ant/1.bmp").unlink(), ["ant"]),
    "other test pixels": (lambda data: save(noise("other"), data / "test/bee/2.bmp"), ["bee", "2.bmp"]),
    "added": (lambda data: save(noise("new"), data / "train/ant/new.bmp"), ["ant", "new.bmp"]),
    "moved to test": (lambda data: (data / "train/ant/9.bmp").rename(data / "test/ant/9.bmp"), ["ant"]),
}


@pytest.mark.parametrize("tasks", [1, 2], ids=["finished", "going on"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sampled(5)
def test_other_images_are_refused_by_class_and_nothing_is_written(data, tmp_path, capsys, change, tasks):
    (run, (apply, named)) = tmp_path / "run", CHANGES[change]
    assert learn(data, run, "scenario.max_tasks=1") == 0
    before = files_of(run)
    apply(data)
    assert learn(data, run, f"scenario.max_tasks={tasks}") == 1
    message = capsys.readouterr().err.rpartition("error:")[2].replace(str(tmp_path), "")
    assert all(name in message for name in named)
    assert not [name for name in ("ant:", "bee:") if name in message and name[:-1] not in named]
    assert files_of(run) == before


def test_a_copied_dataset_resumes_and_classes_that_are_not_begun_may_change(data, tmp_path):
    assert learn(data, tmp_path / "run", "scenario.max_tasks=1") == 0
    copy = shutil.copytree(data, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    shutil.rmtree(data)
    save(noise("new"), copy / "train/dog/new.bmp")
    assert learn(copy, tmp_path / "run") == learn(copy, tmp_path / "whole") == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_set_that_is_only_sampled_still_notices_swapped_classes(data, tmp_path, monkeypatch, capsys):
    from cpns.pipelines import scan

    monkeypatch.setattr(scan, "FEW_FILES", 1)
    monkeypatch.setattr(scan, "_SAMPLED_FILES", 1)
    assert learn(data, tmp_path / "run", "scenario.max_tasks=1") == learn(data, tmp_path / "run") == 0
    swap(data / "train/cat", data / "train/dog")
    assert learn(data, tmp_path / "run") == 1
    assert "dog: 2 changed" in capsys.readouterr().err


def test_all_unreadable_files_are_named_before_anything_is_written(tmp_path, capsys):
    data = write_classes(tmp_path / "data")
    bad = [spoil(data / "ant/4.png"), spoil(data / "dog/7.png"), data / "bee/e.jpg", data / "cat/p.heic"]
    bad[2].touch()
    bad[3].write_bytes(b"ftypheic")
    assert learn(data, tmp_path / "run") == 1
    message = capsys.readouterr().err
    assert all(message.count(str(path)) == 1 for path in bad) and not (tmp_path / "run").exists()


@pytest.mark.parametrize("removes", [True, False], ids=["rm", "new"])
@pytest.mark.parametrize("moment", ["stopped", "training"])
@pytest.mark.parametrize("validation", [0, 0.3])
@pytest.mark.sampled(7)
def test_following_the_advice_keeps_the_run_its_split_and_its_exemplars(
    tmp_path, monkeypatch, capsys, removes, moment, validation
):
    """With 13 images three are held out, and with 12 two. So a plain removal would move others."""
    data, run = write_classes(tmp_path / "data", count=13), tmp_path / "run"
    settings = (f"data.validation={validation}", "data.image_size=20", "train.max_steps=1")
    assert learn(data, run, *settings, "scenario.max_tasks=1") == 0
    exemplars, held_out = kept(run, "exemplars"), kept(run, "held_out")
    scenario = make_scenario(load_config([*SMALL, f"data.root={data}", *settings]))
    pixels = {
        Path(path): Image.open(path).tobytes() for path in (*scenario.train.paths, *scenario.test.paths)
    }
    first = next(path for path in pixels if pixels[path] not in (*exemplars.values(), *held_out.values()))
    tested = next(path for path in pixels if pixels[path] == held_out["held_out/1/0"])
    bad = [first, tested, *[path for path in pixels if path.parent.name == "cat"][:5]]
    with monkeypatch.context() as patch:
        if moment == "training":
            real = Trainer.learn
            patch.setattr(Trainer, "learn", lambda *given: (list(map(spoil, bad)), real(*given)))
        else:
            list(map(spoil, bad))
        assert learn(data, run, *settings) == 1
    message = capsys.readouterr().err
    assert all(str(path) in message for path in bad)

    def replacement(path):
        """One picture goes into two classes. Under `validation`, that could move an image out of the run."""
        return noise((path.parent.name, path.name) if validation else path.name)

    for path in bad:
        path.unlink() if removes else save(replacement(path), path)
    assert learn(data, run, *settings) == learn(data, run, *settings) == 0
    assert exemplars.items() <= kept(run, "exemplars").items()
    old = {name: value for name, value in kept(run, "held_out").items() if name[9] in "01"}
    assert set(old.values()) - {replacement(tested).tobytes()} == set(held_out.values()) - {pixels[tested]}
    save(noise("later"), first)  # an excuse ends once the file is there again
    assert learn(data, run, *settings) == (not removes)


@pytest.mark.parametrize("original", ["train/ant/1.png", "test/ant/0.png", "test/bee/0.png"])
def test_a_damaged_file_may_be_replaced_by_a_copy_of_another(tmp_path, original):
    data, run = write_classes(tmp_path / "data/train").parent, tmp_path / "run"
    write_classes(data / "test", count=3)
    assert learn(data, run, "scenario.max_tasks=1") == 0
    damaged = spoil(data / "train/ant/0.png")
    assert learn(data, run) == 1
    shutil.copy(data / original, damaged)
    assert learn(data, run) == learn(data, run) == 0
    assert len(kept(run, "held_out")) == 12 - original.startswith("test")


def test_an_exemplar_that_was_removed_leaves_the_others_as_they_were(tmp_path):
    data, run = write_classes(tmp_path / "data"), tmp_path / "run"
    assert learn(data, run, "scenario.max_tasks=1") == 0
    before = kept(run, "exemplars/0")
    best = next(p for p in data.glob("ant/*") if Image.open(p).tobytes() == before["exemplars/0/0"])
    spoil(best)
    assert learn(data, run) == 1
    best.unlink()
    assert learn(data, run) == 0
    assert list(kept(run, "exemplars/0").values()) == list(before.values())[1:]


def test_a_run_without_a_fingerprint_survives_a_removal_and_keeps_its_archive(tmp_path):
    data, run = write_classes(tmp_path / "data"), tmp_path / "run"
    assert learn(data, run, "scenario.max_tasks=1") == 0
    (run / "fingerprint.npz").unlink()
    (file,) = (run / "checkpoints").iterdir()
    torch.save(torch.load(file, weights_only=True) | {"learnt_digests": None}, file)  # as the first release
    before = (run / "images.zip").read_bytes()
    other = write_classes(tmp_path / "other")
    assert learn(other, run, "scenario.max_tasks=1", "run.held_out_per_class=1") == 0
    assert (run / "images.zip").read_bytes() == before
    spoil(data / "ant/0.png")
    assert learn(data, run) == 1
    (data / "ant/0.png").unlink()
    assert learn(data, run) == 0


def test_a_released_run_gains_a_fingerprint_when_it_goes_on(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/v1/interrupted", tmp_path / "run")
    train(run, *SMALLEST)
    assert np.load(run / "fingerprint.npz")["version"] == 1


def test_add_knows_its_new_images_and_names_all_that_it_cannot_read(tmp_path, capsys):
    train(tmp_path / "first", *SMALLEST)
    data = write_classes(tmp_path / "data", CLASSES[:2])
    add = ("add", tmp_path / "first", "--data", data, "--out", tmp_path / "run", *ON_CPU)
    assert command(*add) == 0
    bad = [spoil(data / "ant/1.png"), spoil(data / "bee/2.png")]
    assert command(*add) == 1
    message = capsys.readouterr().err
    assert all(str(path) in message for path in bad)
    list(map(os.remove, bad))
    assert command(*add) == 0 and results_of(tmp_path / "run")["finished"]
    swap(data / "ant", data / "bee")
    assert command(*add) == 1


def test_test_images_that_repeat_training_images_are_counted(data, tmp_path, caplog):
    for index in range(5):
        shutil.copy(data / f"train/cat/{index}.bmp", data / f"test/cat/copy {index}.bmp")
    assert learn(data, tmp_path / "run") == 0
    assert "5 of the 17 test images are copies" in caplog.text
