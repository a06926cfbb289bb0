"""What a release has stored opens in every later one.

The fixtures are the runs of `tests/fixtures/write.py`. Never write a released version's again.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import datasets

from cpns.configs.errors import UserError
from cpns.configs.stored import restore_config
from cpns.engine import api, cli, load
from cpns.engine.training.gradient import _steps_done
from cpns.pipelines.sampler import StageSampler
from folders import write_classes
from support import ON_CPU, ROOT, SMALLEST, checkpoint_of, probe, results_of, same_weights, train

V1 = ROOT / "tests/fixtures/v1"
EXPECTED = json.loads((V1 / "logits.json").read_text())


@pytest.fixture(params=["v1", "v2", "v3", "v4", "v5"])
def stored_runs(request):
    return ROOT / "tests/fixtures" / request.param


def logits_of(stored_runs, name):
    return json.loads((stored_runs / "logits.json").read_text())[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_model_gives_the_logits_that_it_gave(stored_runs, name):
    assert probe(stored_runs / name) == pytest.approx(logits_of(stored_runs, name), abs=1e-4)


def test_a_run_stored_inside_a_stage_goes_on(stored_runs, tmp_path):
    run = shutil.copytree(stored_runs / "interrupted", tmp_path / "run")
    stored = checkpoint_of(run)
    assert (stored["progress"]["stage"], stored["progress"]["step"]) == (2, 1)
    assert train(run, *SMALLEST)["accuracy"][0] == results_of(stored_runs / "tagfex-cpns")["accuracy"][0]
    assert probe(run) == pytest.approx(logits_of(stored_runs, "tagfex-cpns"), abs=1e-3)


def test_a_stored_run_of_cafeboost_keeps_the_reading_that_it_was_trained_by(stored_runs, tmp_path):
    run = shutil.copytree(stored_runs / "lucir-cafeboost", tmp_path / "run")
    assert not restore_config(checkpoint_of(run)["config"]).plugin.condition_on_task
    settings = (*SMALLEST, "method=lucir", "plugin=cafeboost")
    with pytest.raises(UserError, match="condition_on_task"):
        train(run, *settings)
    assert train(run, *settings, "plugin.condition_on_task=false")["finished"]


def test_classes_are_added_to_a_stored_run(stored_runs, tmp_path):
    (tmp_path / "data/grey").mkdir(parents=True)
    for level in range(5):
        Image.new("L", (8, 8), 50 * level).save(tmp_path / f"data/grey/{level}.png")
    source, out = stored_runs / "tagfex-cpns", tmp_path / "out"
    assert cli.main(["add", str(source), "--data", str(tmp_path / "data"), "--out", str(out), *ON_CPU]) == 0
    assert results_of(out)["classes"] == [*results_of(source)["classes"], "grey"]
    assert same_weights(load(out).extractors[1].state_dict(), load(source).extractors[1].state_dict())


@pytest.mark.parametrize("version", ["v4", "v5"])
def test_a_stored_run_of_features_is_scored_added_to_and_edited(tmp_path, version):
    source = ROOT / "tests/fixtures" / version / "ranpac-none"
    assert checkpoint_of(source)["memory"] is None
    assert probe(source) == pytest.approx(logits_of(source.parent, source.name), abs=1e-4)
    assert api.evaluate(source)["accuracy"] == checkpoint_of(source)["history"][-1]["scores"]["head"]["top1"]
    api.add(source, write_classes(tmp_path / "data", ["noise"]), tmp_path / "more", *ON_CPU)
    api.edit(tmp_path / "more", tmp_path / "back", remove="noise")
    assert probe(tmp_path / "back") == pytest.approx(probe(source), abs=1e-4)


def test_stored_results_are_reported(tmp_path):
    pytest.importorskip("matplotlib")
    assert cli.main(["report", str(V1 / "tagfex-cpns"), "--out", str(tmp_path)]) == 0
    assert str(results_of(V1 / "tagfex-cpns")["avg"]) in (tmp_path / "tables/results.csv").read_text()


def test_the_time_that_a_first_version_checkpoint_did_not_divide_is_kept_whole(tmp_path):
    run = shutil.copytree(V1 / "interrupted", tmp_path / "run")
    stored = torch.load(next((run / "checkpoints").iterdir()), weights_only=True)
    results = train(run, *SMALLEST)
    earlier = stored["history"][0]["seconds"] + stored["progress"]["seconds"]
    assert results["time"]["not_recorded"] == pytest.approx(earlier)
    assert results["time"]["steps"] > 0 and checkpoint_of(run)["version"] == 5


def test_a_first_version_checkpoint_of_many_ranks_goes_on_at_its_epoch(tmp_path):
    """It has no length of an epoch. On 8 ranks that was a step shorter than on one."""
    stored = checkpoint_of(V1 / "interrupted")["progress"]
    assert (stored["steps_per_epoch"], stored["ranks"]) == (None, 1)
    plan = StageSampler(
        np.arange(5000), seed=1, task=1, stage=2, epochs=200, views=1, batch_size=128, ranks=1
    )
    assert _steps_done(stored | {"ranks": 8, "step": 100 * 39 + 5}, 2, plan) == 100 * 40 + 5


def test_a_stored_fingerprint_is_read_and_acted_on(tmp_path, monkeypatch, caplog):
    run = shutil.copytree(ROOT / "tests/fixtures/v3/tagfex-cpns", tmp_path / "run")
    train(run, *SMALLEST)
    assert "no fingerprint" not in caplog.text
    digits = datasets.load_digits()
    digits.images[4, 0, 0] = 9
    monkeypatch.setattr(datasets, "load_digits", lambda: digits)
    with pytest.raises(UserError, match="4: 1 changed"):
        train(run, *SMALLEST)
