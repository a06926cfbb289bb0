"""No setting is silently ignored, and no mistake ends in a traceback."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile

import pytest
import yaml

from cpns.engine.training.trainer import Trainer
from folders import CLASSES, command, learn, noise, save, write_classes
from support import ON_CPU, ROOT, SMALLEST, TINY, results_of, train

STORED = ROOT / "tests/fixtures/v1/tagfex-cpns"


@pytest.mark.parametrize(
    "setting",
    [
        *("run.dir=", "data.root=", "method.interpolation=-5", "data.image_size=20000"),
        *(
            "eval.batch_size=1000000000000",
            "train.batch_size=1000000000000",
            "scenario.order_seed=4294967296",
        ),
        *("model.strides=[1000000,1000000]", "model.widths=[[8],[16]]", "augment.mean=[[1],[2],[3]]"),
        *("scenario.classes=[[a]]", "train.first.milestones=[[1]]", "model.widths=[100000000,8]"),
        *("train.epoch_scale=1e300", "train.first.lr=1e300", "data.workers=100000", "augment.padding=100000"),
    ],
)
def test_a_bad_value_is_refused_by_name(tmp_path, monkeypatch, capsys, setting):
    monkeypatch.chdir(tmp_path)
    assert command("train", *TINY, setting, "--cfg", "job") == 1
    assert setting.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("+exp=demo train.first.milestones=[3]", "train.first.milestones"),
        ("+exp=demo hydra.run.dir=x", "run.dir"),
        ("+exp=cifar100_der model.widths=[8] model.strides=[1]", "model.widths"),
        ("+exp=cifar100_der model.pretrained=true", "model.pretrained"),
        ("+exp=cifar100_der augment.cutout=8", "augment.strong"),
        ("+exp=cifar100_der augment.min_area=0.5", "augment.min_area"),
        ("+exp=cifar100_der bank.renew_every=5", "bank.views"),
        ("+exp=cifar100_lwf memory.per_class=5", "memory.per_class"),
        ("+exp=demo scenario.order=native scenario.order_seed=1", "scenario.order_seed"),
        ("+exp=demo plugin.staged=false plugin.intra_epochs=2", "plugin.intra_epochs"),
    ],
)
@pytest.mark.sampled(2)
def test_a_setting_that_will_not_act_is_named(caplog, settings, named):
    assert command("train", settings.split()[0], "--cfg", "job") == 0 and not caplog.text
    assert command("train", *settings.split(), "--cfg", "job") == 0
    assert named in caplog.text


def test_a_recipe_records_what_was_used(tmp_path, capsys):
    assert command("train", "+exp=cifar100_der", "--cfg", "job") == 0
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["pretrained"], model["widths"], model["stem"]) == (False, None, "small")
    recipe = train(tmp_path, *SMALLEST)["recipe"]
    assert (recipe["model.pretrained"], recipe["model.widths"], recipe["model.stem"]) == (False, [4, 8], None)
    assert command("resume", tmp_path) == 0


def test_the_splits_that_are_suggested_are_the_datasets(capsys):
    assert command("train", "+exp=cifar100_der", "split=20-20") == 1
    message = capsys.readouterr().err
    assert "50-10" in message and "500-20" not in message and "scenario.increment=20" in message


@pytest.mark.slow
def test_a_tilde_is_the_home_folder_in_every_command(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(write_classes(tmp_path / "photos"))
    shutil.copytree(STORED, tmp_path / "run")
    assert command("predict", "~/run", "~/photos/ant") == 0
    assert command("export", "~/run", "--out=~/model.onnx") == 0
    assert command("report", "~/run", "--out=~/report") == 0
    assert command("cka", "~/run", "--data=~/photos", "--out=~/cka", "--images=8") == 0
    assert command("gradcam", "~/run", "~/run", "~/photos/ant/0.png", "--out=~/cam.png") == 0
    assert {"model.onnx", "report", "cka", "cam.png"} < set(os.listdir(tmp_path))


def test_a_name_that_is_too_long(tmp_path, capsys):
    data, long = write_classes(tmp_path / "data"), tmp_path / ("x" * 300)
    statuses = [learn(data, long), learn(long, tmp_path / "run"), command("predict", long, data)]
    statuses += [command("export", STORED, "--out", long), command("report", long, "--out", tmp_path)]
    assert statuses == [1] * 5 and capsys.readouterr().err.count("too long") == 5


def test_a_batch_that_no_kernel_could_index_is_refused_at_once(tmp_path, capsys):
    settings = ("data.image_size=1024", "eval.batch_size=1000")
    assert learn(write_classes(tmp_path / "data"), tmp_path / "run", *settings) == 1
    assert "eval.batch_size" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_running_out_of_memory_names_the_settings(tmp_path, monkeypatch, capsys):
    import torch

    monkeypatch.setattr(Trainer, "learn", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert learn(write_classes(tmp_path / "data"), tmp_path / "run") == 1
    assert "train.batch_size" in capsys.readouterr().err


def test_the_hint_about_another_runtime_comes_only_where_one_could_help(tmp_path, capsys):
    data = write_classes(tmp_path / "data")
    assert (
        learn(data, tmp_path / "run", "train.later.lr=1e9", "train.later.optimizer=sgd", "train.max_steps=9")
        == 1
    )
    message = capsys.readouterr().err
    assert "not finite" in message and "another runtime" not in message


def in_a_process(*arguments, before="", **options):
    program = f"import sys\n{before}\nfrom cpns.engine.cli import main\nsys.exit(main())"
    arguments = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(arguments, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.slow
def test_a_full_disk_under_predict(tmp_path):
    with open("/dev/full", "w") as full:
        done = in_a_process("predict", STORED, save(noise(0), tmp_path / "a.png"), stdout=full)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space" in done.stderr


@pytest.mark.slow
def test_a_full_disk_under_tensorboard(tmp_path):
    before = """
from tensorboard.summary.writer.record_writer import RecordWriter
def write(_, record):
    if b"learning_rate" in record:
        raise OSError(28, "No space left on device")
RecordWriter.write = write"""
    done = in_a_process("train", *TINY, *ON_CPU, f"run.dir={tmp_path}", before=before, timeout=300)
    assert done.returncode == 1 and "No space" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("trouble", ["full", "stopped"])
def test_add_leaves_nothing_in_the_temporary_folder(tmp_path, monkeypatch, capsys, trouble):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    real = zipfile.ZipFile.extract

    def extract(*given):
        real(*given)
        if trouble == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(zipfile.ZipFile, "extract", extract)
    status = command("add", STORED, "--data", write_classes(tmp_path / "data"), "--out", tmp_path / "run")
    assert (status, os.listdir(scratch)) == (1 if trouble == "full" else 143, [])
    assert trouble != "full" or "TMPDIR" in capsys.readouterr().err


def test_a_run_that_another_was_added_to_is_not_called_stopped(tmp_path):
    first, second = tmp_path / "runs/first", tmp_path / "runs/second"
    assert learn(write_classes(tmp_path / "old", CLASSES[:2]), first) == 0
    assert command("add", first, "--data", write_classes(tmp_path / "new", CLASSES[2:]), "--out", second) == 0
    assert command("report", first.parent, "--out", tmp_path / "report") == 0
    assert results_of(second)["finished"] and "stopped" not in (tmp_path / "report/index.html").read_text()


def test_views_too_large_for_the_augmentation_kernel(tmp_path, capsys):
    settings = ("data.image_size=2049", "augment.crop=pad", "data.loader=resident")
    assert learn(write_classes(tmp_path / "data"), tmp_path / "run", *settings) == 1
    assert "up to 2,048 pixels" in capsys.readouterr().err
