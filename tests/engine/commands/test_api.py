"""`cpns.engine.api`, `cpns eval`, `--task` and `--plan`."""

import json
import logging
import os
import shutil
import signal
import warnings

import hydra
import numpy as np
import pytest
import torch
from PIL import Image

from cpns.engine import api, load
from cpns.engine.training.trainer import Trainer
from folders import CLASSES, SMALL, command, noise, save, spoil, write_classes
from support import ON_CPU, SMALLEST, TINY, checkpoint_of, results_of

SHORT = (*TINY, *ON_CPU, *SMALLEST)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("api")
    api.train(
        *SMALL, f"data.root={write_classes(home / 'data')}", f"run.dir={home / 'run'}", "run.keep_tasks=true"
    )
    return home / "run"


@pytest.mark.parametrize(
    "settings", [("method=foster", "runtime.precision=bf16"), ("method=icarl",), ("method=bic",)]
)
@pytest.mark.sampled(3)
def test_eval_gives_the_runs_own_figures_for_every_task_and_rule(tmp_path, settings):
    results = api.train(
        *TINY, *ON_CPU, "plugin=none", *settings, f"run.dir={tmp_path}", "run.keep_tasks=true"
    )
    for task in (1, 2, 3):
        assert api.evaluate(tmp_path, task=task)["accuracy"] == results["accuracy"][task - 1]
        for rule in {"head", "nme", "student"} & results.keys():
            found = api.evaluate(tmp_path, task=task, rule=rule)
            assert [found["accuracy"], found["top5"]] == [
                results[rule][key][task - 1] for key in ("accuracy", "top5")
            ]


def test_eval_after_add_and_after_the_data_has_moved_or_changed(run, tmp_path):
    added = api.add(run, write_classes(tmp_path / "new", ["eel"]), tmp_path / "added", *ON_CPU)
    assert api.evaluate(tmp_path / "added")["accuracy"] == added["last"]
    copy = shutil.copytree(run.parent / "data", tmp_path / "copy")
    assert api.evaluate(run, None, f"data.root={copy}")["accuracy"] == results_of(run)["last"]
    save(noise("other"), copy / "ant/0.png")
    with pytest.raises(api.UserError, match="ant: 1 changed"):
        api.evaluate(run, None, f"data.root={copy}")


def test_eval_of_a_folder_counts_what_predict_answers_and_names_unknown_classes(run, tmp_path, capsys):
    data = write_classes(tmp_path / "other", ["bee", "ant", "dog", "ye\tti"], count=7)
    assert command("eval", run, data, "--task", 1, "--json", "--rule", "HEAD") == 0
    found = json.loads(capsys.readouterr().out)
    answers = [[each["label"] for each in api.predict(run, data / name, task=1)] for name in CLASSES[:2]]
    counts = [[labels.count(name) for name in CLASSES[:2]] for labels in answers]
    assert (found["confusion"], found["unknown"]) == (counts, {"dog": 7, "ye\tti": 7})
    assert found["per_class"] == pytest.approx({"ant": counts[0][0] / 0.07, "bee": counts[1][1] / 0.07})
    assert found["accuracy"] == pytest.approx(np.trace(counts) / 0.14)
    assert command("eval", run, data) == 0 and "ye\\tti (7)" in capsys.readouterr().out
    bad = [spoil(data / "ant/1.png"), spoil(data / "dog/6.png")]
    assert command("eval", run, data) == 1
    message = capsys.readouterr().err
    assert all(str(path) in message for path in bad)


@pytest.mark.slow
def test_a_tasks_model_is_that_of_a_run_which_stopped_there(run, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    short, images = tmp_path / "short", torch.randn(2, 3, 16, 16)
    api.train(*SMALL, f"data.root={run.parent / 'data'}", f"run.dir={short}", "scenario.max_tasks=1")
    assert torch.equal(load(run, task=1)(images), load(short)(images))
    assert command("export", run, "--task", 1, "--out", tmp_path / "1.onnx") == 0
    (logits,) = onnxruntime.InferenceSession(tmp_path / "1.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, load(short)(images).detach(), atol=1e-4)
    api.resume(short, "scenario.max_tasks=2")
    for arguments in (["eval"], ["predict", run.parent / "data"], ["export", "--out", tmp_path / "x.onnx"]):
        assert command(arguments[0], short, *arguments[1:], "--task", 1) == 1
        assert "run.keep_tasks=true" in capsys.readouterr().err


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    loggers = [
        (each.level, list(each.handlers)) for each in map(logging.getLogger, ("", "cpns", "torch.onnx"))
    ]
    ours = (
        torch.backends.cudnn.benchmark,
        torch.is_grad_enabled(),
        Image.MAX_IMAGE_PIXELS,
        list(warnings.filters),
    )
    return handlers, loggers, ours, torch.get_rng_state().tolist(), os.getcwd()


def test_the_functions_return_results_raise_errors_and_leave_the_process_as_it_was(
    run, tmp_path, monkeypatch
):
    with hydra.initialize(version_base="1.3"), torch.no_grad():
        before = process_state()
        for seed in (1, 2):
            results = api.train(*SHORT, f"seed={seed}", f"run.dir={tmp_path / str(seed)}")
            assert results == results_of(tmp_path / str(seed))
        assert api.resume(tmp_path / "2", "run.name=Ours") == results | {"name": "Ours"}
        assert api.export(run, tmp_path / "model.onnx")["classes"] == 4
        (tmp_path / "empty.png").touch()
        answers = api.predict(run, [run.parent / "data/ant/0.png", tmp_path / "empty.png"], top=2)
        assert len(answers[0]["top"]) == 2 and answers[1].keys() == {"path", "error"}
        with pytest.raises(api.UserError, match="Unknown setting"):
            api.train("+exp=demo", "sede=2")
        monkeypatch.setattr(Trainer, "learn", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            api.train(*SHORT, f"run.dir={tmp_path / 'stopped'}")
        assert process_state() == before and hydra.compose(overrides=["+own=1"]).own == 1


@pytest.mark.parametrize("settings", [(), ("method=der", "bank.views=2"), ("method=bic", "plugin=none")])
@pytest.mark.sampled(3)
def test_the_plan_writes_nothing_and_counts_the_steps_that_the_run_takes(tmp_path, capsys, settings):
    arguments = ("train", *TINY, *ON_CPU, "train.max_steps=null", "train.epoch_scale=0.05", *settings)
    arguments += ("train.batch_size=100", f"run.dir={tmp_path / 'run'}")
    assert command(*arguments, "--plan") == 0 and not (tmp_path / "run").exists()
    planned = capsys.readouterr().out.splitlines()[-1]
    assert command(*arguments) == 0
    assert planned.startswith(
        f"{sum(task['steps'] for task in checkpoint_of(tmp_path / 'run')['history'])} steps"
    )
