"""`cpns resume`."""

import shutil

import pytest
import yaml
from PIL import Image

from cpns.engine import cli
from support import ON_CPU, ROOT, SMALLEST, TINY, assert_same_run, probe, results_of, train

V1 = ROOT / "tests/fixtures/v1"


def write_greys(root, *names):
    for shade, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for level in range(5):
            Image.new("L", (8, 8), 100 * shade + 9 * level).save(root / name / f"{level}.png")


def lose_the_last_task(run):
    max((run / "checkpoints").iterdir()).unlink()
    (run / "results.json").unlink()


def test_a_moved_run_goes_on_with_its_own_settings_and_runtime(tmp_path):
    train(tmp_path / "whole", "seed=4", "runtime.fold_batchnorm=false")
    train(tmp_path / "part", "seed=4", "runtime.fold_batchnorm=false", "scenario.max_tasks=2")
    (tmp_path / "part").rename(tmp_path / "moved ${x}")
    assert cli.main(["resume", str(tmp_path / "moved ${x}"), "scenario.max_tasks=3"]) == 0
    assert_same_run(tmp_path / "moved ${x}", tmp_path / "whole")


def test_a_run_of_the_first_release_goes_on(tmp_path):
    run = shutil.copytree(V1 / "interrupted", tmp_path / "run")
    assert cli.main(["resume", str(run)]) == 0
    assert probe(run) == pytest.approx(probe(V1 / "tagfex-cpns"), abs=1e-3)


def test_it_finds_the_data_from_another_working_folder_and_takes_a_new_place_for_it(tmp_path, monkeypatch):
    write_greys(tmp_path / "data", "a", "b")
    monkeypatch.chdir(tmp_path)
    assert (
        cli.main(["train", *TINY, *SMALLEST, *ON_CPU, "data.dataset=folder", "data.root=data", "run.dir=run"])
        == 0
    )
    expected = probe("run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    (tmp_path / "run/checkpoints").mkdir()  # as if it had been killed before its first one
    monkeypatch.chdir(tmp_path / "run")
    assert cli.main(["resume", "."]) == 0
    assert probe(".") == expected
    (tmp_path / "data").rename(tmp_path / "photos, [new]: ${x}")
    assert cli.main(["resume", "."]) == 1
    assert cli.main(["resume", ".", f"data.root={tmp_path}/photos, [new]: ${{x}}"]) == 0


def test_a_run_that_add_began_goes_on(tmp_path, capsys):
    write_greys(tmp_path / "data", "grey")
    source, out = shutil.copytree(V1 / "tagfex-cpns", tmp_path / "source"), tmp_path / "out"
    assert cli.main(["add", str(source), "--data", str(tmp_path / "data"), "--out", str(out), *ON_CPU]) == 0
    expected = probe(out)
    lose_the_last_task(out)
    assert cli.main(["resume", str(out)]) == 0
    assert probe(out) == expected and results_of(out)["inherited_tasks"] == 2

    settings = yaml.safe_load((out / "config.yaml").read_bytes())
    del settings["run"]["source"]  # as the first release wrote it
    (out / "config.yaml").write_text(yaml.safe_dump(settings))
    assert cli.main(["resume", str(out)]) == 1
    assert "run.source=RUN" in capsys.readouterr().err
    assert cli.main(["resume", str(out), f"run.source={source}"]) == 0
    assert probe(out) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "seed=2"], "seed cannot change"),
        (["run", "run.dir=other"], "run.dir cannot change"),
        (["run", "data.rot=x"], "Did you mean data.root"),
        (["run", "runtime.precision=fp8"], "one of auto"),
        (["absent"], "not a run's folder"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(V1 / "interrupted", "run")
    before = sorted(tmp_path.rglob("*"))
    assert cli.main(["resume", *arguments]) == 1
    assert message in capsys.readouterr().err and sorted(tmp_path.rglob("*")) == before
