"""What a run holds is replaced by nothing but its own progress, and holds no more than it needs."""

import builtins
import errno
import io
import os
import shutil

import pytest

from folders import command, files_of, noise, save
from support import ON_CPU, SMALLEST, TINY, checkpoint_of, results_of, train


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"), *SMALLEST, "run.keep_images=true")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    "name",
    ["checkpoints/task-0002.pt", "checkpoints/task-0009.pt", "images.zip", "results.json", "config.yaml"],
)
@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.sampled(3)
def test_no_output_replaces_a_file_of_any_run(finished, run, tmp_path, capsys, name, linked):
    (tmp_path / "link").symlink_to(run)
    before = files_of(run)
    assert command("export", finished, "--out", tmp_path / ("link" if linked else "run") / name) == 1
    assert "belongs to the run" in capsys.readouterr().err and files_of(run) == before


def test_no_figure_replaces_a_runs_file_or_its_own_input(run, tmp_path):
    image = save(noise(0), tmp_path / "photo.png")
    (tmp_path / "figure.png").symlink_to(run / "images.zip")
    before = files_of(tmp_path)
    for out in (image, tmp_path / "figure.png"):
        assert command("gradcam", run, run, image, "--out", out) == 1
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("failing", ["reading", "listing"])
def test_a_passing_error_of_the_disk_rolls_nothing_back(run, monkeypatch, capsys, failing):
    shutil.copy(run / "checkpoints/task-0002.pt", run / "checkpoints/task-0001.pt")
    before, suffix = files_of(run), "task-0002.pt" if failing == "reading" else "checkpoints"

    def flaky(real):
        def call(path, *arguments, **options):
            if str(path).endswith(suffix):
                raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
            return real(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for owner, name in ((io, "open"), (builtins, "open"), (os, "scandir"), (os, "listdir")):
            patch.setattr(owner, name, flaky(getattr(owner, name)))
        assert command("train", *TINY, *ON_CPU, *SMALLEST, f"run.dir={run}") == 1
    assert "Input/output error" in capsys.readouterr().err and files_of(run) == before


def test_a_finished_run_keeps_one_checkpoint(finished):
    assert os.listdir(finished / "checkpoints") == ["task-0002.pt"]


def test_a_checkpoint_holds_only_the_newest_confusion_matrix(tmp_path):
    train(tmp_path)
    assert ["confusion" in task["scores"]["head"] for task in checkpoint_of(tmp_path)["history"]] == [0, 0, 1]
    assert [sum(row) for row in results_of(tmp_path)["confusion"]] == pytest.approx([100] * 3)
