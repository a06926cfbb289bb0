"""A run is safe to receive, and safe to send."""

import shutil
import socket
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from cpns.configs.errors import UserError
from cpns.configs.stored import restore_config
from cpns.engine import api, load
from cpns.engine.storage.run_folder import finished_checkpoint
from folders import SMALL, command, files_of, learn, write_classes
from support import ON_CPU, ROOT, SMALLEST, TINY, assert_same_run, probe, results_of, train

STORED = ROOT / "tests/fixtures/v4/tagfex-cpns"
GIFT = "from cpns.engine.methods.tagfex import TagFex as Gift\nopen('ran', 'w').close()\n"


@pytest.fixture
def received(tmp_path, monkeypatch):
    """A run whose method lies in a module that came with it, and leaves a file when it is imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("gift.py").write_text(GIFT)
    (file,) = Path(shutil.copytree(STORED, "runs/theirs"), "checkpoints").iterdir()
    checkpoint = torch.load(file, weights_only=True)
    checkpoint["config"]["method"]["_target_"] = "gift.Gift"
    torch.save(checkpoint, file)
    write_classes(Path("data"), ["new"], count=5)
    return "runs/theirs"


def test_no_command_imports_the_code_that_a_run_names(received, capsys):
    for arguments in (
        ("predict", received, "data"),
        ("export", received, "--out", "model.onnx"),
        ("eval", received),
        ("resume", received),
        ("add", received, "--data", "data", "--out", "out"),
        ("edit", received, "--rename", "4=four", "--out", "out"),
        ("train", *TINY, *SMALLEST, *ON_CPU, f"run.start_from={received}", "run.start_after=2"),
    ):
        assert command(*arguments) == 1
        assert "'gift.Gift'. If you trust that code, add --trust-code" in capsys.readouterr().err, arguments
    with pytest.raises(UserError, match="trust_code=True"):
        load(received)
    api.train(*TINY, *SMALLEST, *ON_CPU)  # which looks through the other runs
    assert not Path("ran").exists()


def test_trust_or_the_name_of_the_class_opens_it_for_one_command(received):
    images = torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
    assert load(received, trust_code=True)(images)[0].tolist() == pytest.approx(probe(STORED), abs=1e-5)
    assert command("predict", received, "data", "--trust-code") == 0
    assert api.resume(received, "method._target_=gift.Gift")["last"] == results_of(STORED)["last"]
    with pytest.raises(UserError, match="cannot change"):
        api.resume(received, "method._target_=other.Class")
    assert command("predict", received, "data") == 1


@pytest.mark.parametrize(
    ("section", "settings"),
    [
        ("method", {"_target_": "cpns.engine.train.main"}),
        ("method", {"_target_": "cpns.engine.methods.der:torch.hub.load"}),
        ("method", {"_target_": "cpns.engine.plugins.cpns.Cpns"}),
        ("plugin", {"_target_": "gift.Gift"}),
        ("model", {"backbone": "custom", "_target_": "gift.Gift"}),
        ("data", {"dataset": "custom", "_target_": "gift.Gift"}),
        ("method", {"name": "custom", "options": {"parts": [{"_target_": "gift.Gift"}]}}),
    ],
)
def test_only_our_own_methods_and_plug_ins_need_no_trust(section, settings):
    stored = finished_checkpoint(STORED)["config"]
    kept = {"_target_": stored[section]["_target_"]} if "name" in settings else stored[section]
    with pytest.raises(UserError, match="--trust-code"):
        restore_config(stored | {section: kept | settings})


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "a\\${seed}", "a\\\\${seed}\\", "${${seed}", "$${x} \\n"])
def test_stored_text_is_not_interpolated(text):
    stored = finished_checkpoint(STORED)["config"]
    options = {"a": text, "b": [{"c": text}]}
    stored["method"] = {"name": "custom", "_target_": stored["method"]["_target_"], "options": options}
    stored["model"]["backbone"], stored["run"]["name"] = f"timm/{text}", text
    config = restore_config(stored)
    assert (config.method.options, config.model.backbone, config.run.name) == (options, f"timm/{text}", text)


def contents(run):
    """All that a run holds besides its settings' files, with the archives unpacked."""
    for path, content in files_of(run).items():
        if path.suffix in (".pt", ".npz", ".zip"):
            with zipfile.ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        if path.suffix != ".yaml":
            yield path, path.name.encode() + content


def test_only_the_settings_files_name_this_machine_and_the_run_still_goes_on(tmp_path, monkeypatch):
    (home := tmp_path / "private place").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setattr(socket, "gethostname", lambda: "private-host")
    write_classes(home / "data"), write_classes(home / "more", ["elk"])
    (home / "order.yaml").write_text("class_order: [3, 2, 1, 0]")
    settings = (*SMALL, "data.root=data", "scenario.order=order.yaml", "run.keep_tasks=true")
    api.train(*settings, f"run.dir={home}/first", "scenario.max_tasks=1")
    api.train(*settings, "run.dir=second", "run.start_from=first", "scenario.max_tasks=1")
    monkeypatch.chdir(tmp_path)
    assert api.resume(home / "second", "scenario.max_tasks=2")["started_from"] == "first"
    added = api.add(home / "second", home / "more", home / "third", *ON_CPU)
    api.edit(home / "third", home / "fourth", rename={"elk": "moose"})
    assert api.evaluate(home / "third")["accuracy"] == added["last"]
    assert api.evaluate(home / "second", task=1)["accuracy"] == results_of(home / "first")["last"]
    for run in ("first", "second", "third", "fourth"):
        assert [path for path, content in contents(home / run) if b"private" in content] == []


def test_a_path_among_a_classs_options_is_kept_in_the_settings_file_alone(tmp_path):
    from cpns.engine.storage.run_folder import RunFolder

    checkpoint, folder = finished_checkpoint(STORED), RunFolder(tmp_path)
    checkpoint["config"]["model"] |= {
        "backbone": "timm/local-dir:/private/w",
        "options": {"a": ["/private/b"]},
    }
    checkpoint["config"]["data"]["image_folder"] = "/private/scans"
    with folder.claim():
        folder.write_checkpoint(checkpoint)
    assert not any(b"private" in content for _, content in contents(tmp_path))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(checkpoint["config"]))
    assert finished_checkpoint(tmp_path)["config"] == checkpoint["config"]


def test_a_run_keeps_no_picture_unasked_and_add_reads_them_from_its_data(tmp_path):
    data = write_classes(tmp_path / "data")
    settings = (*TINY, *SMALLEST, *ON_CPU, "method=bic", "plugin=none", "memory.total=24")
    for name, keep in (("plain", ()), ("kept", ("run.keep_images=true",))):
        api.train(*settings, *keep, "data.dataset=folder", f"data.root={data}", f"run.dir={tmp_path}/{name}0")
        for step, new in enumerate(("elk", "fox")):
            more = write_classes(tmp_path / new, [new])
            api.add(tmp_path / f"{name}{step}", more, tmp_path / f"{name}{step + 1}", *ON_CPU)
    assert sorted(path.parent.name for path in tmp_path.glob("*/images.zip")) == ["kept0", "kept1", "kept2"]
    assert_same_run(tmp_path / "plain2", tmp_path / "kept2")

    data.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"run.keep_images=true needs no old data"):
        api.add(tmp_path / "plain0", tmp_path / "elk", tmp_path / "again", *ON_CPU)
    api.resume(tmp_path / "plain0", f"data.root={tmp_path}/moved")
    api.add(tmp_path / "plain0", tmp_path / "elk", tmp_path / "again", *ON_CPU)
    assert_same_run(tmp_path / "again", tmp_path / "kept1")


def test_the_preset_that_keeps_pictures_says_how_many_in_its_last_line(tmp_path, caplog):
    data = write_classes(tmp_path / "data", ["ant", "bee"], count=40)
    assert command("train", *SMALL, f"data.root={data}", f"run.dir={tmp_path}/run") == 0
    assert caplog.messages[-1].startswith("The run holds 16 pictures")  # 3 exemplars and 5 to test, a class
    assert len(zipfile.ZipFile(tmp_path / "run/images.zip").namelist()) == 17


def test_a_released_runs_pictures_are_deleted_only_on_request(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    train(run, *SMALLEST)
    assert (run / "images.zip").read_bytes() == (STORED / "images.zip").read_bytes()
    train(run, *SMALLEST, "run.keep_images=false")
    assert not (run / "images.zip").exists()


def test_a_command_that_leaves_out_the_number_of_test_pictures_keeps_them_all(tmp_path):
    data, run = write_classes(tmp_path / "data", count=40), tmp_path / "run"
    assert learn(data, run, "scenario.max_tasks=1", "run.held_out_per_class=20") == 0  # as released
    before = (run / "images.zip").read_bytes()
    assert learn(data, run, "scenario.max_tasks=1") == 0
    assert (run / "images.zip").read_bytes() == before
    assert learn(data, run) == 0
    assert results_of(run)["kept_images"] == 4 * (3 + 8)


def test_a_run_that_holds_pictures_still_does_after_another_task(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert train(run, *SMALLEST, "scenario.max_tasks=3")["kept_images"] == 6 * (1 + 2)


def test_a_refusal_gives_the_value_that_a_released_run_needs(tmp_path):
    with pytest.raises(UserError, match=r"eval_crop was 0\.875 and is 0\.5"):
        train(shutil.copytree(STORED, tmp_path / "run"), *SMALLEST, "augment.eval_crop=0.5")
