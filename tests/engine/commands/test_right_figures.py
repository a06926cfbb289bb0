"""`eval`, `add` and `--plan` say only what holds for the run and the images at hand."""

import shutil
from dataclasses import asdict

import pytest
import yaml
from PIL import Image

from cpns.configs.compose import load_config
from cpns.configs.errors import UserError
from cpns.engine import api
from cpns.engine.runs.add import _added_config
from cpns.engine.storage import run_folder
from cpns.engine.storage.run_folder import RunFolder, new_run_folder
from folders import CLASSES, SMALL, command, files_of, noise, save, write_classes
from support import ON_CPU, ROOT, assert_same_run, results_of

FROZEN = ("method=ncm", "plugin=none")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Data with a test split, and a `trained` and a `frozen` run on it."""
    home = tmp_path_factory.mktemp("figures")
    write_classes(home / "data/train", count=6, suffix="bmp")
    write_classes(home / "data/test", count=2, suffix="bmp")
    for name, settings in (("trained", ()), ("frozen", FROZEN)):
        api.train(
            *SMALL, *settings, f"data.root={home}/data", f"run.dir={home / name}", "run.keep_tasks=true"
        )
    return home


def mixed(home, folder):
    """Three new images of each class, and two learnt ones: one renamed, one also in another class."""
    write_classes(folder, count=3, suffix="bmp")
    unseen = shutil.copytree(folder, folder.with_name("unseen"))
    shutil.copy(home / "data/train/ant/1.bmp", folder / "ant/copy.bmp")
    shutil.copy(home / "data/train/bee/2.bmp", folder / "cat/other.bmp")
    return folder, unseen


@pytest.mark.parametrize("run", ["trained", "frozen"])
def test_eval_leaves_out_the_images_that_the_run_learnt(home, tmp_path, capsys, run):
    folder, unseen = mixed(home, tmp_path / "mixed")
    found = api.evaluate(home / run, folder)
    assert found == api.evaluate(home / run, unseen) | {"learnt": 2} and found["images"] == 12
    assert command("eval", home / run, folder) == 0 and "Left out 2 images that" in capsys.readouterr().out
    assert api.evaluate(home / run, home / "data/test")["accuracy"] == results_of(home / run)["last"]
    with pytest.raises(UserError, match="learnt all 24 of these"):
        api.evaluate(home / run, home / "data/train")


def test_eval_knows_the_images_of_earlier_runs_that_are_gone(home, tmp_path):
    source = shutil.copytree(home / "trained", tmp_path / "source")
    api.add(source, write_classes(tmp_path / "more", ["elk"]), tmp_path / "added", *ON_CPU)
    api.edit(tmp_path / "added", tmp_path / "renamed", rename={"dog": "hound"})
    shutil.rmtree(source), shutil.rmtree(tmp_path / "added")
    folder, _ = mixed(home, tmp_path / "mixed")
    shutil.copytree(tmp_path / "more/elk", folder / "elk")
    assert api.evaluate(tmp_path / "renamed", folder)["learnt"] == 2 + 8


def test_eval_knows_images_that_a_large_run_took_no_digest_of(home, tmp_path, monkeypatch):
    monkeypatch.setattr("cpns.pipelines.scan.FEW_FILES", 0)
    monkeypatch.setattr("cpns.pipelines.scan._SAMPLED_FILES", 0)
    api.train(*SMALL, f"data.root={home}/data", f"run.dir={tmp_path}/run")
    folder = write_classes(tmp_path / "given", count=3, suffix="bmp")  # of the same size, and the same names
    for path in (home / "data/train/ant").iterdir():
        shutil.copy(path, folder / "ant" / f"copy of {path.name}")
    found = api.evaluate(tmp_path / "run", folder)
    assert (found["images"], found["learnt"]) == (12, 6)


def test_eval_knows_files_that_a_released_run_learnt_as_arrays(tmp_path):
    from cpns.pipelines.datasets.digits import load_digits as read

    digits, label = read(tmp_path), 4
    for name, images in (("learnt", digits.train), ("unseen", digits.test)):
        for index, pixels in enumerate(images.pixels[images.labels == label][:3]):
            save(Image.fromarray(pixels), tmp_path / f"given/{label}/{name}{index}.png")
    found = api.evaluate(ROOT / "tests/fixtures/v4/tagfex-cpns", tmp_path / "given")
    assert (found["images"], found["learnt"]) == (3, 3)


@pytest.mark.parametrize("has_fingerprint", [True, False])
@pytest.mark.parametrize("run", ["trained", "frozen"])
def test_eval_refuses_another_root_with_the_same_names(home, tmp_path, run, has_fingerprint):
    run, other = (
        shutil.copytree(home / run, tmp_path / "run"),
        shutil.copytree(home / "data", tmp_path / "other"),
    )
    assert api.evaluate(run, None, f"data.root={other}")["accuracy"] == results_of(run)["last"]
    if not has_fingerprint:
        (run / "fingerprint.npz").unlink()
    save(noise("other"), other / "train/bee/1.bmp")
    with pytest.raises(UserError, match="cpns eval RUN FOLDER"):
        api.evaluate(run, None, f"data.root={other}")


def test_eval_refuses_settings_that_contradict_the_checkpoint(home, tmp_path):
    run = shutil.copytree(home / "trained", tmp_path / "run")
    settings = yaml.safe_load((run / "config.yaml").read_text())
    settings["data"]["image_size"] = 24
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    with pytest.raises(UserError, match=r"contradicts .* data.image_size was 16 and is 24"):
        api.evaluate(run)
    (run / "config.yaml").unlink()
    assert api.evaluate(run, None, f"data.root={home}/data")["accuracy"] == results_of(run)["last"]


def test_a_task_that_an_earlier_training_left_is_not_taken_for_this_ones(home, tmp_path):
    run = shutil.copytree(home / "trained", tmp_path / "run")
    assert RunFolder(run).stored_tasks() == [1, 2]
    for path in (run / "checkpoints").iterdir():
        path.unlink()
    results = api.train(*SMALL, "seed=2", f"data.root={home}/data", f"run.dir={run}")
    assert api.evaluate(run, task=2)["accuracy"] == results["last"] and RunFolder(run).stored_tasks() == []
    with pytest.raises(UserError, match="left from another training"):
        api.evaluate(run, task=1)


@pytest.mark.parametrize("task", [0, -1, 3])
def test_a_task_that_there_is_not_is_named(home, capsys, task):
    for arguments in (["eval"], ["predict", home / "data"], ["export", "--out", home / "model.onnx"]):
        assert command(arguments[0], home / "trained", *arguments[1:], "--task", task) == 1
        assert f"has finished the tasks 1 to 2, and no task {task}." in capsys.readouterr().err


def test_add_refuses_what_a_trained_network_would_not_learn(home, tmp_path):
    data, out = shutil.copytree(home / "data", tmp_path / "data"), tmp_path / "out"
    for split in ("train", "test"):
        write_classes(data / split, ["elk"], count=3)
    add = lambda: api.add(home / "trained", data, out, *ON_CPU)  # noqa: E731
    assert add()["classes"] == [*CLASSES, "elk"]  # the others are the images that it knows
    before = files_of(out)
    save(noise("more"), data / "train/ant/more.bmp")
    (data / "train/bee/0.bmp").rename(data / "train/cat/moved.bmp")
    with pytest.raises(UserError, match=r"classes that the run knows: ant \(1\), cat \(1\)\."):
        add()
    assert files_of(out) == before
    with pytest.raises(UserError, match="letter case or spaces: 'ant', 'Ant'"):
        api.add(home / "trained", write_classes(tmp_path / "cased", ["Ant"]), tmp_path / "other", *ON_CPU)


def test_one_more_photo_is_called_new_and_none_missing(tmp_path):
    data = write_classes(tmp_path / "data", CLASSES[:2], count=7)
    settings = (*SMALL, f"data.root={data}", f"run.dir={tmp_path}/run")
    api.train(*settings)
    save(noise("more"), data / "ant/more.png")  # a fifth of 8 rounds to 2, and of 7 to 1
    with pytest.raises(UserError, match=r"ant: 1 new, such as .*more.png"):
        api.train(*settings)


def test_a_plan_is_refused_where_the_run_would_be(home, tmp_path, capsys):
    plan = ("train", "--plan", *SMALL, f"data.root={home}/data")
    for settings, message in (
        ([f"run.start_from={tmp_path}/absent"], "absent is not a run's folder"),
        ([f"run.start_from={home}/trained", "seed=2"], "seed was 1 and is 2"),
        ([f"run.start_from={home}/trained", "run.start_after=3"], "no task 3"),
        ([f"run.dir={home}/trained", "seed=2"], "seed was 1 and is 2"),
    ):
        assert command(*plan, *settings) == 1
        output = capsys.readouterr()
        assert message in output.err and not output.out


def test_a_shared_start_goes_on_after_its_first_checkpoint_could_not_be_written(home, tmp_path, monkeypatch):
    def fail(*_):
        raise UserError("Cannot write")

    settings = (*SMALL, f"data.root={home}/data", f"run.start_from={home}/trained", f"run.dir={tmp_path}/run")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Cannot write"):
        patch.setattr(run_folder, "_save", fail)
        api.train(*settings)
    api.train(*settings)
    assert_same_run(tmp_path / "run", home / "trained")


def test_a_name_that_was_given_late_stays(home, tmp_path):
    run = shutil.copytree(home / "trained", tmp_path / "run")
    api.resume(run, "run.name=Ours", "data.name=Animals")
    for results in (api.train(*SMALL, f"data.root={home}/data", f"run.dir={run}"), api.resume(run)):
        assert (results["name"], results["dataset"]) == ("Ours", "Animals")


def test_a_new_folder_appears_whole_and_removes_only_abandoned_drafts(tmp_path):
    with new_run_folder(tmp_path / "first") as first:
        first.write_results({})
        abandoned = shutil.copytree(
            first.path.parent, first.path.parent.with_name(f".x{first.path.parent.name}")
        )
        with pytest.raises(ZeroDivisionError), new_run_folder(tmp_path / "second"):
            _ = 1 / 0
        assert not abandoned.exists() and not (tmp_path / "first").exists()
    assert list(tmp_path.iterdir()) == [tmp_path / "first"] and results_of(tmp_path / "first") == {}


def test_add_scales_the_milestones_and_mirrors_no_photo_for_a_benchmarks_sake():
    stored = asdict(load_config(["+exp=cifar100_der_cpns"]))
    config = _added_config({"config": stored}, ["train.later.epochs=34"])
    assert (config.train.later.milestones, config.augment.flip) == ([16, 24, 30], False)
    assert _added_config({"config": stored}, ["augment.flip=true"]).augment.flip
