"""A user's own images: train, predict, export and add."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra import initialize_config_dir
from PIL import Image
from sklearn.datasets import load_digits

from cpns.engine import cli, load
from support import ON_CPU, ROOT, assert_same_run, checkpoint_of, exemplars_of, results_of, train

NAMES = ["10", "2", "zebra", "aardvark", "<b>=1+1 & 50%_x", "café ${oc.env:HOME}"]
SMALL = (
    *(
        "+exp=folder",
        "model.backbone=convnet",
        "model.widths=[16,32]",
        "model.strides=[1,2]",
        "data.workers=0",
    ),
    *("data.image_size=8", "augment.crop=pad", "augment.flip=false", "train.batch_size=16", *ON_CPU),
    *("train.first.lr=0.02", "train.later.lr=0.02", "train.min_steps=50", "memory.per_class=8"),
)


def write_digits(folder, labels):
    """Forty digits a class, each class under its entry of NAMES."""
    digits = load_digits()
    for label in labels:
        (folder / NAMES[label]).mkdir(parents=True)
        for index, image in enumerate(digits.images[digits.target == label][:40]):
            Image.fromarray((image * 15).astype(np.uint8)).save(folder / NAMES[label] / f"{index}.png")
    return folder


def cpns(*arguments):
    return cli.main([str(argument) for argument in arguments])


def digest(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def predictions(capsys, *arguments):
    capsys.readouterr()
    assert cpns("predict", *arguments, "--json", "--device", "cpu") == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture(scope="module")
def orphan(tmp_path_factory):
    """A finished run of three classes that has been moved, and whose images are gone."""
    folder = tmp_path_factory.mktemp("orphan")
    data = write_digits(folder / "photos", [0, 1, 2])
    assert (
        cpns("train", *SMALL, f"data.root={data}", "scenario.increment=2", f"run.dir={folder / 'run'}") == 0
    )
    shutil.rmtree(data)
    return (folder / "run").rename(folder / "moved")


def test_a_folder_is_learnt_in_tasks_with_a_smaller_last_one(orphan):
    results = results_of(orphan)
    assert (results["classes"], results["task_sizes"]) == (["10", "2", "zebra"], [2, 1])
    assert results["last"] > 80


def test_adding_twice_keeps_the_labels_the_source_and_the_old_classes(orphan, tmp_path, capsys):
    before = digest(orphan)
    for source, labels, name in ((orphan, [3], "second"), (tmp_path / "second", [4, 5], "third")):
        data = write_digits(tmp_path / "data", labels)
        assert cpns("add", source, "--data", data, "--out", tmp_path / name, *ON_CPU) == 0
        shutil.rmtree(data)
    assert digest(orphan) == before
    results = results_of(tmp_path / "third")
    assert (results["classes"], results["task_sizes"], results["inherited_tasks"]) == (NAMES, [2, 1, 1, 2], 3)
    *old, new = results["matrix"][-1]
    printed = capsys.readouterr().out
    assert f"Old classes (4): {np.average(old, weights=[2, 1, 1]):.1f} % of 20 held-out images" in printed
    assert f"New classes (2): {new:.1f} % of 16 held-out images" in printed
    found = predictions(capsys, tmp_path / "third", write_digits(tmp_path / "all", range(6)))
    assert np.mean([row["label"] == Path(row["path"]).parent.name for row in found]) > 0.7


def test_a_run_keeps_its_exemplars_and_other_images_to_test_on(orphan):
    with zipfile.ZipFile(orphan / "images.zip") as archive:
        kept = {
            kind: {
                Image.open(archive.open(name)).tobytes()
                for name in archive.namelist()
                if name.startswith(kind)
            }
            for kind in ("exemplars", "held_out")
        }
    assert (len(kept["exemplars"]), len(kept["held_out"])) == (24, 15)
    assert not kept["exemplars"] & kept["held_out"]


@pytest.mark.parametrize(("method", "plugin"), [("bic", "none"), ("finetune", "none"), ("foster", "cpns")])
@pytest.mark.sampled(3)
def test_add_goes_on_from_any_method_and_resumes(tmp_path, method, plugin):
    train(tmp_path / "run", f"method={method}", f"plugin={plugin}", "scenario.max_tasks=1")
    command = ("add", tmp_path / "run", "--data", write_digits(tmp_path / "data", [2, 3]), *ON_CPU)
    for name in ("whole", "parts"):
        assert (
            cpns(
                *command,
                "scenario.increment=1",
                "data.loader=torchvision",
                "data.workers=0",
                "--out",
                tmp_path / name,
            )
            == 0
        )
    (tmp_path / "parts/checkpoints/task-0003.pt").unlink()
    assert cpns(*command, "scenario.increment=1", "--out", tmp_path / "parts") == 0
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    exemplars = {"bic": [6] * 4, "finetune": [], "foster": [7] * 4}[method]
    assert list(map(len, exemplars_of(tmp_path / "whole"))) == exemplars


@pytest.mark.parametrize("method", ["lwf", "ewc"])
def test_one_class_is_not_added_by_a_method_that_could_not_learn_it(tmp_path, capsys, method):
    train(tmp_path / "run", f"method={method}", "plugin=none", "scenario.max_tasks=1")
    data, out = write_digits(tmp_path / "data", [2]), tmp_path / "more"
    assert cpns("add", tmp_path / "run", "--data", data, "--out", out, *ON_CPU) == 1
    assert "Task 2 has one class" in capsys.readouterr().err and not out.exists()


def test_a_known_class_may_stay_in_the_folder_if_it_has_no_new_image(orphan, tmp_path):
    data = write_digits(tmp_path / "data", [2, 3])
    Image.new("RGB", (90, 50)).save(data / "aardvark/0.png")  # and one of another size is cut to fit
    assert cpns("add", orphan, "--data", data, "--out", tmp_path / "new", "train.max_steps=1", *ON_CPU) == 0
    assert checkpoint_of(tmp_path / "new")["image_counts"] == [8, 8, 8, 32]


def test_mistakes_are_named_in_a_few_lines(orphan, tmp_path, capsys):
    known, new = write_digits(tmp_path / "known", [0]), write_digits(tmp_path / "new", [3])
    unfinished = shutil.copytree(orphan, tmp_path / "unfinished")
    (unfinished / "images.zip").unlink()
    damaged = shutil.copytree(orphan, tmp_path / "damaged")
    (damaged / "checkpoints/task-0002.pt").write_text("")
    shutil.copy(orphan / "checkpoints/task-0002.pt", damaged / "checkpoints/task-0001_step-000000001.pt")
    (known / "images.zip").write_text("a user's own")
    out = ("--out", tmp_path / "out")
    for arguments, message in [
        (("add", orphan, "--data", known, *out), "no new class"),
        (("add", orphan, "--data", tmp_path / "nowhere", *out), "nowhere"),
        (("add", orphan, "--data", new, "--out", orphan / "inside"), "must lie outside"),
        (("add", orphan, "--data", new, "--out", unfinished), "did not start from the same model"),
        (("add", orphan, "--data", new, *out, "model.backbone=resnet18"), "cannot change"),
        (("add", orphan, "--data", new, *out, "train.later.epoch=3"), "Did you mean train.later.epochs"),
        (("add", orphan, "--data", new, *out, "train.later.lr=-1"), "above 0"),
        (("add", orphan, "--data", new, *out, "train.later.milestones={a:1}"), "Cannot read"),
        (("add", orphan, "--data", new, "--out", new / "run"), "must lie outside"),
        (("train", "+exp=folder", f"data.root={new}", f"run.dir={new / 'runs/a'}"), "must lie outside"),
        (("add", orphan, "--data", new, "--out", known), "images.zip that is no run's"),
        (("predict", damaged, new), "again to repair it"),
        (("add", unfinished, "--data", new, *out), "run.keep_images=true"),
        (("predict", new, new), "not a run's folder"),
        (("predict", orphan, tmp_path / "nothing.jpg"), "nothing.jpg"),
        (("predict", orphan, new, "--top", "0"), "1 or more"),
        (("export", orphan, "--out", tmp_path / "nowhere/model.onnx"), "folder that exists"),
    ]:
        assert cpns(*arguments) == 1
        error = capsys.readouterr().err
        assert message in error and len(error.splitlines()) <= 4, error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("pair", [("der", "cpns"), ("icarl", "cafeboost")])
@pytest.mark.sampled(3)
def test_predict_onnx_and_the_runs_own_evaluation_agree(tmp_path, capsys, pair):
    onnxruntime = pytest.importorskip("onnxruntime")
    data = tmp_path / "data"
    write_digits(data / "train", range(4))
    for path in shutil.copytree(data / "train", data / "test").rglob("*.png"):
        Image.open(path).resize((21, 13)).save(path)
    settings = (f"method={pair[0]}", f"plugin={pair[1]}", "augment.crop=resized", "train.max_steps=12")
    assert (
        cpns(
            "train",
            *SMALL,
            *settings,
            f"data.root={data}",
            "scenario.increment=2",
            f"run.dir={tmp_path / 'run'}",
        )
        == 0
    )
    found = predictions(capsys, tmp_path / "run", data / "test", "--batch-size", "7", "--top", "9")
    accuracy = 100 * np.mean([row["label"] == Path(row["path"]).parent.name for row in found])
    assert 30 < accuracy == pytest.approx(results_of(tmp_path / "run")["last"])
    assert all(row["top"][0] == {"label": row["label"], "probability": row["probability"]} for row in found)
    assert sum(each["probability"] for each in found[0]["top"]) == pytest.approx(1)

    assert cpns("export", tmp_path / "run", "--out", tmp_path / "model.onnx") == 0
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    from torchvision import transforms

    steps = about["preprocessing"]
    prepare = transforms.Compose(
        [
            transforms.Resize([steps["stretch_to"]] * 2),
            *(transforms.ToTensor(), transforms.Normalize(steps["mean"], steps["std"])),
        ]
    )
    images = torch.stack([prepare(Image.open(row["path"]).convert("RGB")) for row in found])
    probabilities = torch.from_numpy(session.run(None, {"images": images.numpy()})[0]).softmax(1)
    assert [about["classes"][label] for label in probabilities.argmax(1)] == [row["label"] for row in found]
    assert probabilities.amax(1).tolist() == pytest.approx([row["probability"] for row in found], abs=1e-4)


def test_predict_names_a_broken_image_and_answers_for_the_rest(orphan, tmp_path, capsys):
    Image.new("RGB", (30, 20)).save(tmp_path / "a\tb\x1b.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a\tb\x1b.png").read_bytes()[:45])
    (tmp_path / "empty.jpg").touch()
    Image.new("RGB", (30, 20)).save(tmp_path / "raw.dng", "TIFF")  # Pillow would show its thumbnail
    assert cpns("predict", orphan, tmp_path, "--top", "2") == 1
    output = capsys.readouterr()
    (line,) = output.out.splitlines()
    assert line.split("\t")[0].endswith("a\\tb\\x1b.png") and len(line.split("\t")) == 5
    assert all(part in output.err for part in ("cut.png", "empty.jpg", "decode DNG", "3 of 4 images"))


def test_add_can_drop_the_images_of_its_new_run(orphan, tmp_path):
    data, out = write_digits(tmp_path / "data", [3]), tmp_path / "new"
    command = ("add", orphan, "--data", data, "--out", out, "train.max_steps=1", *ON_CPU)
    for keep in (True, False):
        assert cpns(*command, f"run.keep_images={keep}") == 0
        assert (out / "images.zip").exists() == keep
    assert (orphan / "images.zip").exists()


def test_load_gives_an_ordinary_module_that_honours_exif_and_leaves_the_callers_generator(orphan, tmp_path):
    state = torch.get_rng_state()
    with initialize_config_dir(str(tmp_path), version_base="1.3"):  # as in a program that uses Hydra itself
        model = load(orphan)
    assert torch.equal(torch.get_rng_state(), state)
    assert isinstance(model, torch.nn.Module) and not model.training
    upright, exif = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).save(tmp_path / "sideways.png", exif=exif)
    view = model.preprocess(Image.open(tmp_path / "sideways.png"))
    assert torch.equal(view, model.preprocess(upright))
    assert model(view[None]).shape == (1, len(model.classes))


def test_a_timm_backbone_trains_and_is_fetched_only_for_a_new_run(tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    asked, create = [], timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, fetch, **k: (asked.append(fetch), create(name, **k))[1]
    )
    settings = ("model.backbone=timm/test_resnet", "method=der", "data.image_size=32", "augment.crop=resized")
    train(tmp_path, *settings, "scenario.max_tasks=1")
    train(tmp_path, *settings, "scenario.max_tasks=2")
    assert load(tmp_path)(torch.zeros(1, 3, 32, 32)).shape == (1, 4)
    assert asked.count(True) == 1
