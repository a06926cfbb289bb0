"""Solved heads as whole runs: what they learn, what they keep, and how they resume."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from cpns.engine import api, load
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.storage.run_folder import RunFolder
from folders import command, files_of, save
from frozen import HEADS, HERE, PHOTOS, assert_same_model, behaviour, kept_rows, photo, train_on, write_photos
from support import SOLVED, assert_same_run, checkpoint_of, finish, results_of, start_torchrun, train


def features_of(model, paths):
    with torch.no_grad():
        return model.features(torch.stack([model.preprocess(Image.open(path)) for path in paths])).double()


@pytest.mark.parametrize("head", HEADS)
def test_a_head_is_what_scikit_learn_makes_of_the_backbones_features(tmp_path, head):
    for name, count in (("ant", 5), ("bee", 40), ("cat", 20)):
        write_photos(tmp_path / "data/train", name, range(count), spread=80)
        write_photos(tmp_path / "data/test", name, range(100, 120), spread=80)
    results = train_on(tmp_path / "data", tmp_path / "run", "scenario.increment=2", *HEADS[head])
    model = load(tmp_path / "run")
    paths = [sorted((tmp_path / "data" / split).glob("*/*")) for split in ("train", "test")]
    labels, truth = (np.array([model.classes.index(path.parent.name) for path in own]) for own in paths)
    learnt, tested = (normalize(features_of(model, own)) for own in paths)
    if head in ("primal", "dual"):
        learnt, tested = (np.maximum(0, rows @ model.head.projection.numpy()) for rows in (learnt, tested))
    if head == "ncm":
        expected = tested @ normalize([learnt[labels == label].mean(0) for label in range(3)]).T
    else:
        ridge = Ridge(0.001, fit_intercept=False).fit(
            learnt, np.eye(3)[labels], 1 / np.bincount(labels)[labels]
        )
        expected = ridge.predict(tested) * [6 / 5, 41 / 40, 21 / 20]
    found = model.read(features_of(model, paths[1]).float()).numpy()
    np.testing.assert_allclose(found / found.std(), expected / expected.std(), atol=2e-3)
    assert results["last"] == pytest.approx(100 * np.mean(expected.argmax(1) == truth))
    assert 50 < results["last"] < 100
    assert api.evaluate(tmp_path / "run")["accuracy"] == results["last"]
    assert api.evaluate(tmp_path / "run", tmp_path / "data/test", *HERE)["accuracy"] == results["last"]


def test_each_image_meets_the_backbone_once_though_the_run_is_stopped_and_added_to(tmp_path, monkeypatch):
    met, call, write = [], FrozenStack.__call__, RunFolder.write_checkpoint

    def counting(stack, images, *others):
        met.extend({image.numpy().tobytes() for image in images})  # a last batch is padded with copies
        return call(stack, images, *others)

    def stop_inside_the_second_task(folder, checkpoint):
        write(folder, checkpoint)
        if checkpoint["history"] and checkpoint["progress"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(FrozenStack, "__call__", counting)
    data = write_photos(tmp_path / "data", "ant bee cat")
    settings = ("scenario.increment=2", "run.save_every=0", *HEADS["primal"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "write_checkpoint", stop_inside_the_second_task)
        train_on(data, tmp_path / "run", *settings)
    del met[len(kept_rows(tmp_path / "run")) :]  # a batch goes on while the one before is written
    assert 60 < len(met) < 90
    api.resume(tmp_path / "run")
    api.add(tmp_path / "run", write_photos(data, "ant dog", range(20, 40)), tmp_path / "more", *HERE)
    assert len(met) == len(set(met)) == len(kept_rows(tmp_path / "more")) == 90 + 10 + 20
    train_on(write_photos(tmp_path / "again", "ant bee cat"), tmp_path / "unbroken", *settings)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("method", SOLVED)
@pytest.mark.sampled(3)
def test_a_benchmark_resumes_from_every_task_and_keeps_all_its_images(tmp_path, method):
    settings = (f"method={method}", "plugin=none", *["method.columns=400"] * (method == "ranpac"))
    assert api.check("+exp=demo", "eval.batch_size=150", *settings) == []
    train(tmp_path / "whole", *settings, "run.keep_tasks=true")
    train(tmp_path / "shared", *settings, f"run.start_from={tmp_path / 'whole'}", "run.start_after=2")
    assert_same_run(tmp_path / "shared", tmp_path / "whole")
    checkpoint = checkpoint_of(tmp_path / "whole")
    assert (~checkpoint["features"]["held_out"]).sum() == sum(checkpoint["image_counts"])


def test_another_head_cannot_take_over_a_solved_task(tmp_path):
    train(tmp_path / "ncm", "method=ncm", "plugin=none", "scenario.max_tasks=1")
    for method in ("ridge", "der"):
        with pytest.raises(api.UserError, match="method was 'ncm'"):
            train(tmp_path / method, f"method={method}", "plugin=none", f"run.start_from={tmp_path / 'ncm'}")


def test_classes_of_1_3_and_many_photos_work_together_and_no_picture_is_stored(tmp_path):
    for name, count in (("ant", 1), ("bee", 3), ("cat", 3000)):
        write_photos(tmp_path / "data", name, range(count), size=(8, 8), spread=10)
    train_on(tmp_path / "data", tmp_path / "run", "method.columns=200", "eval.batch_size=256")
    unseen = write_photos(tmp_path / "unseen", "ant bee cat", range(5000, 5020), size=(8, 8), spread=10)
    assert min(api.evaluate(tmp_path / "run", unseen, *HERE)["per_class"].values()) >= 90
    assert [held for *_, held in kept_rows(tmp_path / "run")] == [False] * 3004
    assert results_of(tmp_path / "run")["evidence"]["too_few"] == ["ant", "bee"]
    assert not (tmp_path / "run/images.zip").exists()


def test_lambda_is_chosen_without_the_held_out_images(tmp_path):
    chosen = []
    for spread in (5, 200):
        data = tmp_path / f"data{spread}"
        write_photos(data / "train", "ant bee", spread=100)
        write_photos(data / "test", "ant bee", range(50, 80), spread=spread)
        chosen.append(train_on(data, tmp_path / f"run{spread}", "method=ridge")["chosen"]["lam"])
    easy = train_on(write_photos(tmp_path / "easy", "ant bee", spread=1), tmp_path / "run", "method=ridge")
    assert chosen[0] == chosen[1] != easy["chosen"]["lam"]


def test_a_copy_counts_once_and_a_picture_in_two_classes_is_named(tmp_path, caplog):
    data = write_photos(tmp_path / "data", "ant bee", range(10))
    shutil.copy(data / "ant/0.png", data / "ant/copy.png")
    save(photo("ant", 1), data / "bee/stray.png")
    train_on(data, tmp_path / "run", "method=ridge")
    assert [name for name, *_ in kept_rows(tmp_path / "run")] == ["ant"] * 10 + ["bee"] * 11
    assert "stray.png (also ant)" in caplog.text


@pytest.mark.slow
def test_two_ranks_learn_and_add_as_one_does(tmp_path):
    first, second = (
        write_photos(tmp_path / "first", "ant bee"),
        write_photos(tmp_path / "second", "cat", range(9)),
    )
    settings = (*PHOTOS, *HEADS["primal"], f"data.root={first}", f"run.dir={tmp_path / 'two'}")
    finish(start_torchrun("-m", "cpns.engine.train", *settings, "run.save_every=0", processes=2))
    adding = (tmp_path / "two", "--data", second, "--out", tmp_path / "three", *HERE)
    assert "Scored" in finish(start_torchrun("-m", "cpns.engine.cli", "add", *adding, processes=2))
    train_on(write_photos(first, "cat", range(9)), tmp_path / "one", *HEADS["primal"])
    assert_same_model(tmp_path / "three", tmp_path / "one")


@pytest.mark.gpu
@pytest.mark.parametrize("head", HEADS)
def test_a_gpu_solves_adds_and_syncs_as_a_cpu_does(tmp_path, head):
    first, second = (write_photos(tmp_path / names, names, spread=10) for names in ("ant bee", "cat"))
    for device in ("cpu", "cuda"):
        train_on(first, tmp_path / device, *HEADS[head], f"runtime.device={device}")
        api.add(tmp_path / device, second, tmp_path / f"{device}-more", f"runtime.device={device}")
    save(photo("ant", 0, spread=10).resize((30, 30)), write_photos(first, "cat", spread=10) / "bee/copy.png")
    for device in ("cpu", "cuda"):
        api.sync(tmp_path / device, first, tmp_path / f"{device}-synced", f"runtime.device={device}")
    for step in ("more", "synced"):
        torch.testing.assert_close(
            *(behaviour(tmp_path / f"{d}-{step}") for d in ("cpu", "cuda")), atol=0.1, rtol=0
        )


def test_such_a_run_is_planned_and_reported(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    data = write_photos(tmp_path / "data", "ant bee cat", range(8))
    assert command("train", *PHOTOS, f"data.root={data}", "--plan") == 0
    assert "0 steps" in capsys.readouterr().out
    for head in ("dual", "ncm"):
        train_on(data, tmp_path / "runs" / head, *HEADS[head], "scenario.increment=2")
    before = files_of(tmp_path / "runs")
    assert command("report", tmp_path / "runs", "--out", tmp_path / "report") == 0
    table = (tmp_path / "report/tables/results.csv").read_text()
    assert "RanPAC" in table and "NCM" in table and files_of(tmp_path / "runs") == before
    backbone = sum(parameter.numel() for parameter in load(tmp_path / "runs/dual").parameters())
    assert results_of(tmp_path / "runs/dual")["parameters"] == backbone + 32 * 300 + 3 * 300 + 3 * 32 + 2


def test_a_frozen_vit_gives_the_features_that_timm_pools(tmp_path):
    timm = pytest.importorskip("timm")
    settings = ("model.backbone=timm/test_vit", "model.pretrained=false", "data.image_size=32", "method=ncm")
    data = write_photos(tmp_path / "data", "ant bee", range(4))
    api.train("+exp=photos", f"data.root={data}", f"run.dir={tmp_path / 'run'}", *settings, *HERE)
    model, theirs = load(tmp_path / "run"), timm.create_model("test_vit", num_classes=0).eval()
    theirs.load_state_dict(model.extractors[0].layers[0].model.state_dict())
    torch.testing.assert_close(model.features(images := torch.randn(2, 3, 32, 32)), theirs(images))
