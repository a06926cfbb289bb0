"""`cpns sync`, `edit --forget` and `--merge`, and `add`: the model is the one that its folder gives."""

import logging
import os
import random
import shutil

import pytest
import torch
from PIL import Image

from cpns.engine import api, load
from cpns.engine.closed_form.listing import file_digest
from cpns.engine.evaluation.features import FeatureReader
from folders import command, files_of, save, spoil
from frozen import COLOURS, HEADS, HERE, assert_same_model, kept_rows, photo, train_on, write_photos
from support import ROOT, checkpoint_of, results_of


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train_on(write_photos(folder / "data", "ant bee cat dog", range(15)), folder / "run", *HEADS["primal"])
    return folder


@pytest.fixture
def run(trained):
    return trained / "run"


@pytest.fixture
def data(trained, tmp_path):
    return shutil.copytree(trained / "data", tmp_path / "data")


def assert_as_trained_anew(run, data, head="primal"):
    anew = train_on(data, run.with_name(f"{run.name}-anew"), *HEADS[head])
    assert_same_model(run, run.with_name(f"{run.name}-anew"))
    found = results_of(run)
    assert (found["last"], found["evidence"]["interval"]) == (anew["last"], anew["evidence"]["interval"])


def change_at_random(data, draw, new_class):
    """Add, copy, move, overwrite or delete a photo, or add or delete a class."""
    files, name = sorted(data.glob("*/*.png")), draw.choice(sorted(COLOURS))
    file, fresh = draw.choice(files), draw.randrange(1000, 10**9)
    folders = sorted({path.parent for path in files})
    target = draw.choice(folders) / f"{fresh}.png"
    match draw.choice(["add", "copy", "move", "move", "overwrite", "delete", "delete", "class"]):
        case "add":
            save(photo(name, fresh), target)
        case "copy" if len(os.listdir(target.parent)) > 3:  # a class that is mostly copies is refused
            shutil.copy(file, target)
        case "move":
            file.rename(target)
        case "overwrite":
            save(photo(name, fresh), file)
        case "delete":
            file.unlink()
        case "class" if len(folders) > 4:
            shutil.rmtree(file.parent)
        case "class":
            for index in range(fresh, fresh + draw.choice([1, 6])):
                save(photo(name, index), data / new_class / f"{index}.png")


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_after_any_changes_the_model_is_the_one_trained_anew(tmp_path, head, seed):
    draw, data = (
        random.Random(f"{head} {seed}"),
        write_photos(tmp_path / "data", "ant bee cat dog", range(12)),
    )
    train_on(data, tmp_path / "0", *HEADS[head])
    for step, kind in enumerate(draw.sample(["sync", "sync", "merge", "forget", "add"], 5)):
        run, out = tmp_path / str(step), tmp_path / str(step + 1)
        if kind == "merge":
            olds = draw.sample(load(run).classes, 2)
            api.edit(run, out, merge={"merged": olds})
            for file in [file for old in olds for file in (data / old).iterdir()]:
                os.renames(file, data / "merged" / f"{file.parent.name}{file.name}")
        elif kind == "forget":
            gone = draw.sample(sorted(data.glob("*/*.png")), 3)
            api.edit(run, out, forget=gone)
            digests = set(map(file_digest, gone))
            for file in [file for file in data.glob("*/*.png") if file_digest(file) in digests]:
                file.unlink()
        elif kind == "add":
            largest = max(sorted(data.iterdir()), key=lambda folder: len(os.listdir(folder)))
            for index in range(3):
                save(photo("fly", index), data / f"added/{index}.png")
            min(largest.iterdir()).rename(data / "added/moved.png")
            api.add(run, data, out, *HERE)
        else:
            for _ in range(8):
                change_at_random(data, draw, f"new{step}")
            api.sync(run, data, out, *HERE)
        for folder in data.iterdir():
            if not any(folder.iterdir()):
                folder.rmdir()
        assert_as_trained_anew(out, data, head)


def test_sync_tells_what_has_changed_and_reads_only_new_pictures(run, data, tmp_path, capsys, monkeypatch):
    read, in_rounds = [], FeatureReader.in_rounds
    monkeypatch.setattr(
        FeatureReader, "in_rounds", lambda *given: read.extend(given[-1]) or in_rounds(*given)
    )
    for file in (data / "bee").iterdir():
        file.unlink()
    (data / "ant/0.png").rename(data / "cat/ant.png")
    (data / "ant/1.png").rename(data / "ant/renamed.png")
    (data / "dog").rename(data / "hound")
    save(photo("ant", 50), data / "ant/0.png")
    save(photo("cat", 50), data / "cat/1.png")
    write_photos(data, "elk", range(3))
    before = files_of(run)
    assert command("sync", run, "--data", data, "--out", tmp_path / "out", *HERE) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:7] == [
        "New photos: 3 in elk, 1 in ant",
        "Changed photos: 1 in cat",
        "Moved photos: 1 from ant to cat",
        "Deleted photos: 15 in bee",
        "New classes: elk",
        "Vanished classes: bee",
        "Renamed classes: dog to hound",
    ]
    assert [line for line in lines if line.startswith("Output")] == [
        "Output 1, bee, is gone.",
        "Output 2, cat, is now output 1.",
        "Output 3, dog, is now output 2.",
    ]
    assert "No class is better or worse beyond chance." in lines and lines[-2].endswith("scored): elk.")
    assert load(tmp_path / "out").classes == ["ant", "cat", "hound", "elk"]
    assert len(read) == 5 and files_of(run) == before
    assert os.fsencode(tmp_path) not in next((tmp_path / "out/checkpoints").iterdir()).read_bytes()


def test_two_photos_that_swap_classes_leave_the_counts_and_change_the_model(run, data, tmp_path):
    (data / "ant/0.png").rename(data / "bee/ant.png")
    (data / "bee/0.png").rename(data / "ant/bee.png")
    api.sync(run, data, tmp_path / "out", *HERE)
    assert_as_trained_anew(tmp_path / "out", data)


def test_a_folder_that_lacks_most_photos_is_refused_until_that_is_allowed(run, data, tmp_path):
    for file in sorted(data.glob("*/*"))[::3] + sorted(data.glob("*/*"))[1::3]:
        file.unlink()
    with pytest.raises(api.UserError, match=r"lacks 40 of the run's 60 photos.*--allow-missing"):
        api.sync(run, data, tmp_path / "out", *HERE)
    assert list(tmp_path.iterdir()) == [data]
    assert len(api.sync(run, data, tmp_path / "out", *HERE, allow_missing=True)["changes"]["deleted"]) == 40


def test_other_photos_under_the_same_names_count_as_missing(run, data, tmp_path):
    for file in data.glob("*/*"):
        Image.open(file).rotate(90).save(file)
    with pytest.raises(api.UserError, match=r"lacks 60 of the run's 60 photos.*--allow-missing"):
        api.sync(run, data, tmp_path / "out", *HERE)


def test_a_spoilt_photo_or_a_trained_network_is_refused(run, data, tmp_path):
    with pytest.raises(api.UserError, match="needs a run on a frozen backbone"):
        api.sync(ROOT / "tests/fixtures/v4/icarl-none", data, tmp_path / "out")
    spoil(data / "ant/3.png")
    with pytest.raises(api.UserError, match=r"3\.png"):
        api.sync(run, data, tmp_path / "out", *HERE)
    assert list(tmp_path.iterdir()) == [data]


def test_sync_and_add_do_not_undo_what_edit_did(run, data, tmp_path):
    write_photos(data, "elk", range(15))
    api.sync(run, data, tmp_path / "0", *HERE)
    arguments = ("--merge", "ant,cat=small, or=so", "--remove", "bee", "--rename", "dog=hound")
    assert command("edit", tmp_path / "0", *arguments, "--out", tmp_path / "1") == 0
    assert command("edit", tmp_path / "1", "--merge", "small, or=so,elk=other", "--out", tmp_path / "2") == 0
    assert not any(api.sync(tmp_path / "2", data, tmp_path / "3", *HERE)["changes"].values())
    assert_same_model(tmp_path / "2", tmp_path / "3")
    assert api.add(tmp_path / "3", data, tmp_path / "4", *HERE)["classes"] == ["other", "hound", "bee"]
    assert api.sync(tmp_path / "4", data, tmp_path / "5", *HERE)["classes"] == ["other", "hound", "bee"]


def test_names_that_are_swapped_by_edit_and_then_on_disk_stay_swapped(run, data, tmp_path):
    api.edit(run, tmp_path / "1", rename={"ant": "bee", "bee": "ant"})
    assert not any(api.sync(tmp_path / "1", data, tmp_path / "2", *HERE)["changes"].values())
    for old, new in (("ant", "was"), ("bee", "ant"), ("was", "bee")):
        (data / old).rename(data / new)
    assert not any(api.sync(tmp_path / "2", data, tmp_path / "3", *HERE)["changes"].values())


def test_nothing_is_left_of_a_forgotten_photo(data, tmp_path):
    secret = save(photo("ant", 77), data / "ant/secret.png")
    shutil.copy(secret, data / "bee/secret-too.png")
    train_on(data, tmp_path / "run", *HEADS["primal"])
    stored = checkpoint_of(tmp_path / "run")["features"]
    row = stored["paths"].index("ant/secret.png")
    traces = [b"secret", *(stored[name][row].numpy().tobytes() for name in ("values", "digests", "hashes"))]

    def found_in(run):
        contents = [file.read_bytes() for file in run.rglob("*") if file.is_file()]
        return [any(trace in content for content in contents) for trace in traces]

    assert command("edit", tmp_path / "run", "--forget", secret, "--out", tmp_path / "out") == 0
    assert all(found_in(tmp_path / "run")) and not any(found_in(tmp_path / "out"))
    assert len(api.sync(tmp_path / "out", data, tmp_path / "again", *HERE)["changes"]["new"]) == 2
    for file in data.glob("*/secret*"):
        file.unlink()
    api.edit(tmp_path / "run", tmp_path / "by-name", forget=secret)
    assert_as_trained_anew(tmp_path / "by-name", data)
    models = (checkpoint_of(tmp_path / name)["model"] for name in ("out", "by-name", "by-name-anew"))
    forgotten, by_name, anew = models
    torch.testing.assert_close(forgotten, by_name, atol=0, rtol=0)
    torch.testing.assert_close(forgotten["gram"], anew["gram"], atol=1e-6, rtol=0)


def test_forgetting_a_whole_class_tells_the_outputs_that_move(run, data, tmp_path):
    outputs = api.edit(run, tmp_path / "out", forget=data / "cat")["outputs"]
    assert outputs == [
        {"label": "cat", "before": 2, "after": None},
        {"label": "dog", "before": 3, "after": 2},
    ]


def test_in_add_the_newest_label_wins(data, tmp_path, caplog):
    caplog.set_level(logging.INFO, "cpns")
    for index in range(100, 104):
        save(photo("bee", index), data / f"ant/{index}.png")
        save(photo("elk", index), data / f"cat/{index}.png")
    shutil.copy(data / "dog/0.png", data / "ant/twice.png")
    train_on(data, tmp_path / "run", *HEADS["primal"])
    given = write_photos(write_photos(tmp_path / "given", "bee elk fly", range(100, 104)), "dog", [0])
    results = api.add(tmp_path / "run", given, tmp_path / "out", "scenario.increment=1", *HERE)
    assert "4 from ant to bee" in caplog.text and "4 from cat to elk" in caplog.text
    assert api.add(tmp_path / "run", given, tmp_path / "out", "scenario.increment=1", *HERE) == results
    for file in [*data.glob("*/10?.png"), data / "ant/twice.png"]:
        file.unlink()
    assert_as_trained_anew(tmp_path / "out", shutil.copytree(given, data, dirs_exist_ok=True))


def test_a_few_more_photos_flag_no_class_and_every_message_is_true(tmp_path, caplog):
    caplog.set_level(logging.INFO, "cpns")
    train_on(write_photos(tmp_path / "data", "ant bee cat", spread=150), tmp_path / "run", *HEADS["dual"])
    more = write_photos(write_photos(tmp_path / "more", "ant", range(50, 62), spread=150), "bee", [50])
    for index in range(2):  # two wrong labels, which change a few answers
        save(photo("cat", 60 + index, spread=0), more / f"ant/cat{index}.png")
    rows = api.add(tmp_path / "run", more, tmp_path / "out", *HERE)["by_class"]
    assert any(row["after"] != row["before"] for row in rows)
    assert not any(row["change"] for row in rows)
    assert "no test image" not in caplog.text and "held out" not in caplog.text


def test_an_add_that_is_repeated_with_more_photos_calls_none_missing(run, tmp_path):
    api.add(run, write_photos(tmp_path / "more", "ant", range(50, 55)), tmp_path / "out", *HERE)
    # These names change which fifth of the class would be held out.
    with pytest.raises(api.UserError, match=r"(?s)ant: 3 new.*cpns sync") as refusal:
        api.add(run, write_photos(tmp_path / "more", "ant", range(55, 58)), tmp_path / "out", *HERE)
    assert "missing" not in str(refusal.value)


def test_heic_photos_are_added_synced_and_forgotten(run, data, tmp_path):
    heic = shutil.copy(ROOT / "tests/fixtures/pictures/sideways.heic", data / "ant/IMG_1.HEIC")
    api.add(run, data, tmp_path / "added", *HERE)
    assert api.sync(run, data, tmp_path / "synced", *HERE)["changes"]["new"][0]["path"] == "ant/IMG_1.HEIC"
    assert_same_model(tmp_path / "added", tmp_path / "synced")
    api.edit(tmp_path / "added", tmp_path / "less", forget=heic)
    assert_same_model(tmp_path / "less", run)


def test_a_test_split_stays_unlearnt_and_scores_the_synced_run(run, data, tmp_path):
    os.renames(data, tmp_path / "split/train")
    write_photos(tmp_path / "split/test", "ant bee cat", range(50, 60))
    (tmp_path / "split/train/ant/0.png").rename(tmp_path / "split/test/ant/0.png")
    results = api.sync(run, tmp_path / "split", tmp_path / "out", *HERE)
    assert (results["evaluated_on"], results["changes"]["now_held_out"]) == ("test", 1)
    assert_as_trained_anew(tmp_path / "out", tmp_path / "split")
    assert api.review(tmp_path / "out")["learnt"] == 59


def test_a_run_of_the_last_release_says_what_it_lacks_and_sync_mends_it(run, data, tmp_path, capsys):
    old = shutil.copytree(run, tmp_path / "old")
    path = next((old / "checkpoints").iterdir())
    stored = torch.load(path, weights_only=True)
    columns = {name: stored["features"][name] for name in ("values", "labels", "digests")}
    stored |= {"version": 4, "features": columns | {"held_out": torch.arange(60) % 5 == 0, "inherited": 0}}
    del stored["history"][0]["evidence"]
    torch.save(stored, path)
    with pytest.raises(api.UserError, match=r"does not store the names.*cpns sync"):
        api.review(old)
    with pytest.raises(api.UserError, match="give the file itself"):
        api.edit(old, tmp_path / "less", forget=data / "ant/deleted.png")
    api.edit(old, tmp_path / "less", forget=data / "ant/3.png")
    assert len(kept_rows(tmp_path / "less")) == 59
    assert (
        command(
            "add", old, "--data", write_photos(tmp_path / "new", "elk"), "--out", tmp_path / "more", *HERE
        )
        == 0
    )
    assert "no perceptual hash of 48 photos" in capsys.readouterr().out
    assert api.sync(old, data, tmp_path / "synced", *HERE)["changes"]["now_learnt"] == 12
    assert_same_model(tmp_path / "synced", run)
    assert not results_of(tmp_path / "synced")["evidence"]["without_hash"]


@pytest.fixture(scope="module")
def added(trained):
    """A run of two folders, whose photos have the same names as a camera's would."""
    for index in range(3):
        save(photo("ant", 100 + index), trained / f"more/ant/{index}.png")
    api.add(trained / "run", trained / "more", trained / "added", *HERE)
    return trained / "added"


def test_forget_spares_the_photos_of_the_same_name_from_an_earlier_folder(trained, run, added, tmp_path):
    api.edit(added, tmp_path / "one", forget=trained / "more/ant/0.png")
    assert len(kept_rows(tmp_path / "one")) == 62
    api.edit(added, tmp_path / "all", forget=trained / "more")
    assert_same_model(tmp_path / "all", run)


def test_a_photo_from_an_earlier_folder_is_forgotten_by_a_name_that_only_it_has(trained, added, tmp_path):
    with pytest.raises(api.UserError, match=r"no photo from.*such as \.\.\./"):
        api.edit(added, tmp_path / "out", forget="gone/ant/0.png")
    api.edit(added, tmp_path / "out", forget=".../ant/0.png")
    gone = set(kept_rows(added)) - set(kept_rows(tmp_path / "out"))
    assert gone == {("ant", file_digest(trained / "data/ant/0.png"), False)}
    api.add(added, write_photos(tmp_path / "third", "bee", [100]), tmp_path / "added", *HERE)
    with pytest.raises(api.UserError, match="Several photos"):
        api.edit(tmp_path / "added", tmp_path / "refused", forget=".../ant/0.png")


def test_sync_after_add_knows_the_names_in_the_first_folder(added, data, tmp_path):
    save(photo("cat", 50), data / "cat/1.png")
    changes = api.sync(added, data, tmp_path / "out", *HERE)["changes"]
    assert [len(changes[kind]) for kind in ("new", "changed", "deleted")] == [0, 1, 3]


def test_a_merge_outlasts_an_empty_folder_but_not_a_merge_on_disk(run, data, tmp_path):
    api.edit(run, tmp_path / "0", merge={"insect": ["ant", "bee"]})
    for file in (data / "bee").iterdir():
        file.unlink()
    api.sync(tmp_path / "0", data, tmp_path / "1", *HERE)
    write_photos(data, "bee", range(50, 53))
    assert api.sync(tmp_path / "1", data, tmp_path / "2", *HERE)["classes"] == ["insect", "cat", "dog"]
    (data / "ant").rename(data / "insect")
    (data / "bee").rename(tmp_path / "bee")
    api.sync(tmp_path / "2", data, tmp_path / "3", *HERE)
    (tmp_path / "bee").rename(data / "bee")
    assert api.sync(tmp_path / "3", data, tmp_path / "4", *HERE)["changes"]["new_classes"] == ["bee"]


def test_a_class_cannot_be_given_a_blank_name(run, tmp_path):
    with pytest.raises(api.UserError, match="needs a name"):
        api.edit(run, tmp_path / "out", rename={"ant": " "})


def test_photos_that_adapters_trained_on_are_never_scored(data, tmp_path):
    pytest.importorskip("timm")
    vit = ("model.backbone=timm/test_vit", "model.pretrained=false", "data.image_size=32")
    settings = ("+exp=photos", "method=aper", *vit, "train.first.epochs=1", "train.min_steps=0", *HERE)
    results = api.train(*settings, f"data.root={data}", f"run.dir={tmp_path / 'run'}")
    assert (results["evaluated_on"], results["evidence"]["images"]) == ("held-out", 12)
    results = api.add(tmp_path / "run", write_photos(tmp_path / "more", "elk", [0]), tmp_path / "out", *HERE)
    assert (results["evaluated_on"], results["evidence"]["images"]) == ("held-out", 12)
    with pytest.raises(api.UserError, match="needs a run on a frozen backbone"):
        api.review(tmp_path / "run")
    api.edit(tmp_path / "run", tmp_path / "fewer", remove="ant")
    assert load(tmp_path / "fewer").classes == ["bee", "cat", "dog"]
