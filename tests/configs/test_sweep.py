"""Which jobs a sweep has, and which sweeps are refused before any job starts."""

import sys

import pytest

from cpns.configs.errors import UserError
from cpns.configs.sweep import run_hydra


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cpns"])  # a sweep sets these two
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")

    def sweep(*overrides, config_dir=None):
        sweep.jobs = []
        run_hydra(["--multirun"], overrides, config_dir, sweep.jobs.append)
        return sweep.jobs

    return sweep


def test_paths_and_other_bare_text_can_be_swept(sweep):
    assert [job.data.root for job in sweep("+exp=folder", "data.root=a,my b")] == ["a", "my b"]
    jobs = sweep("+exp=demo", "scenario.order=native,shuffled")
    assert [job.scenario.order for job in jobs] == ["native", "shuffled"]


def test_a_folder_with_a_comma_is_one_folder(sweep, tmp_path):
    (tmp_path / "a,b").mkdir()
    assert [job.data.root for job in sweep("+exp=folder", "data.root=a,b")] == ["a,b"]


def test_a_glob_sweeps_presets(sweep):
    jobs = sweep("+exp=glob(cifar100_foster*)")
    assert [job.plugin.name for job in jobs] == ["none", "cpns"]


def test_the_advice_for_jobs_that_would_share_a_folder_works(sweep):
    command = ("+exp=demo", "scenario.max_tasks=1,2")
    with pytest.raises(UserError, match="would share a folder") as refusal:
        sweep(*command)
    advice = str(refusal.value).split("'")[1]
    assert [job.run.dir for job in sweep(*command, advice)] == ["runs/max_tasks1", "runs/max_tasks2"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["runtime=glob(*)", "run.dir=g"], "would share a folder.*each runtime"),
        (["runtime=glob(*)"], "would share a folder"),
        (["run.dir=g,./g"], "would share a folder"),
        (["seed=1,1"], "the same job twice"),
        (["method=glob(zz*)"], "method=glob.* has no value"),
        (["seed=range(1,1000000)"], "more than 1,000 jobs"),
        (["seed=range(40)", "train.batch_size=range(2,40)"], "more than 1,000 jobs"),
    ],
)
def test_a_sweep_is_refused_before_its_first_job(sweep, overrides, message):
    with pytest.raises(UserError, match=message):
        sweep("+exp=demo", *overrides)
    assert not sweep.jobs


def test_a_sweep_in_the_sweepers_settings_never_gives_a_job_anothers_folder(sweep, tmp_path):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/mine.yaml").write_text(
        "defaults: [demo]\nhydra: {sweeper: {params: {eval.every: '1,2'}}}"
    )
    with pytest.raises(UserError, match="would share a folder"):
        sweep("+exp=mine", "run.dir=g", config_dir=tmp_path)
    assert len(sweep.jobs) == 1
