"""`run.loggers` with the real clients: W&B offline, and MLflow on a store in a temporary folder."""

import json
import logging
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest

from cpns.configs.errors import UserError
from cpns.configs.stored import restore_config
from cpns.engine import api
from cpns.engine.training import loggers
from support import SMALLEST, checkpoint_of, logged, tiny_config, train

SHORT = (*SMALLEST, "method=finetune", "plugin=none", "run.keep_images=false", "run.log_every=1")
WITH_MLFLOW = (*SHORT, "run.loggers=[mlflow]")


@pytest.fixture(autouse=True)
def on_this_machine_only(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    folders = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "XDG_STATE_HOME")
    for name, value in (settings | dict.fromkeys(folders, str(tmp_path))).items():
        monkeypatch.setenv(name, value)
    hosts, connect = [], socket.socket.connect

    def refuse(address, *_, **__):
        hosts.append(address)
        raise OSError("these tests reach no host")

    def connect_locally(self, address):
        return connect(self, address) if self.family == socket.AF_UNIX else refuse(address)

    monkeypatch.setattr(socket.socket, "connect", connect_locally)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert hosts == []


@pytest.fixture
def mlflow():
    return pytest.importorskip("mlflow")


def entries(mlflow):
    client = mlflow.MlflowClient()
    return client.search_runs([client.get_experiment_by_name("cpns").experiment_id])


def history(mlflow, entry, name):
    points = mlflow.MlflowClient().get_metric_history(entry.info.run_id, name)
    return [point.value for point in sorted(points, key=lambda point: point.step)]


def test_a_resumed_run_goes_on_in_its_mlflow_entry(tmp_path, mlflow):
    train(run := tmp_path / "run", *WITH_MLFLOW, "scenario.max_tasks=1")
    results = api.resume(run, "scenario.max_tasks=2")
    (entry,) = entries(mlflow)
    assert (entry.info.run_name, entry.info.status) == ("run", "FINISHED")
    losses = history(mlflow, entry, "train/classification")
    assert len(losses) == 6 and losses == pytest.approx(logged(run)["train/classification"])
    assert history(mlflow, entry, "accuracy/head") == results["accuracy"]
    assert (entry.data.metrics["avg"], entry.data.params["method.name"]) == (results["avg"], "finetune")
    assert str(tmp_path) not in json.dumps([entry.data.params, entry.data.tags])


@pytest.mark.slow
def test_mlflows_default_store_works_and_an_interrupted_run_is_marked(tmp_path, monkeypatch, mlflow):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loggers, "_SECONDS_TO_FINISH", 300)
    with (
        pytest.raises(KeyboardInterrupt),
        loggers.Loggers(tiny_config(*WITH_MLFLOW), tmp_path, True) as opened,
    ):
        opened.log({"loss": 2.0}, 1)
        raise KeyboardInterrupt
    (entry,) = entries(mlflow)
    assert (entry.info.status, entry.data.metrics) == ("KILLED", {"loss": 2.0})
    assert (tmp_path / "mlflow.db").exists()


def test_wandb_gets_one_id_and_nothing_of_the_machine(tmp_path, caplog):
    wandb = pytest.importorskip("wandb")
    try:
        train(run := tmp_path / "run", *SHORT, "run.loggers=[wandb]", "scenario.max_tasks=1")
        api.resume(run, "scenario.max_tasks=2")
    finally:
        wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{(run / 'logger_id.txt').read_text()}.wandb"] * 2
    assert "has failed" not in caplog.text and not list(tmp_path.glob("wandb/offline-run-*/files/*"))
    for content in map(Path.read_bytes, files):
        assert all(name in content for name in (b"train/classification", b"accuracy/head", b"finetune"))
        assert not [path for path in (tmp_path, Path.cwd(), sys.prefix) if os.fsencode(path) in content]


def test_someone_elses_run_starts_no_logger_unless_the_user_names_it(tmp_path, monkeypatch, mlflow, caplog):
    train(run := tmp_path / "run", *WITH_MLFLOW, "scenario.max_tasks=1")
    stored = checkpoint_of(run)["config"]
    assert stored["run"]["loggers"] == ["mlflow"] and restore_config(stored).run.loggers == []  # as in `add`
    assert loggers.loggers_to_resume(shutil.copytree(run, tmp_path / "copy"), ["mlflow"]) == []
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with caplog.at_level(logging.INFO, "cpns"):
        api.resume(run, "scenario.max_tasks=2")
    assert "add 'run.loggers=[mlflow]'" in caplog.text
    assert len(history(mlflow, *entries(mlflow), "accuracy/head")) == 1
    api.resume(run, "scenario.max_tasks=3", "run.loggers=[mlflow]")
    assert len(history(mlflow, *entries(mlflow), "accuracy/head")) == 2


@pytest.mark.parametrize(
    ("service", "variable"), [("wandb", "WANDB_MODE"), ("mlflow", "MLFLOW_TRACKING_URI")]
)
def test_a_logger_is_not_resumed_with_another_destination(tmp_path, monkeypatch, service, variable):
    monkeypatch.setattr(loggers, "import_module", lambda name: None)
    with loggers.Loggers(tiny_config(*SHORT, f"run.loggers=[{service}]"), tmp_path, is_main=True):
        assert loggers.loggers_to_resume(tmp_path, [service]) == [service]
    monkeypatch.delenv(variable)
    assert loggers.loggers_to_resume(tmp_path, [service]) == []


@pytest.mark.parametrize("call", ["log_batch", "create_run", "set_terminated"])
def test_a_logger_that_fails_stops_no_run_and_warns_once(tmp_path, monkeypatch, mlflow, caplog, call):
    real = getattr(mlflow.MlflowClient, call)

    def failing(*arguments, **options):
        if "params" in options:  # these are logged at the start
            return real(*arguments, **options)
        raise ConnectionError("secret-password")

    monkeypatch.setattr(mlflow.MlflowClient, call, failing)
    results = train(tmp_path / "run", *WITH_MLFLOW)
    assert results["finished"] and caplog.text.count("The logger mlflow has failed") == 1
    assert "secret-password" not in json.dumps(results)


def test_a_logger_that_hangs_or_is_not_installed_stops_no_run(tmp_path, monkeypatch, mlflow, caplog):
    released = threading.Event()

    def hang(*_):
        released.wait(60)
        raise TimeoutError

    monkeypatch.setattr(mlflow.MlflowClient, "get_experiment_by_name", hang)
    monkeypatch.setattr(loggers, "_SECONDS_TO_FINISH", 0.01)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with caplog.at_level(logging.INFO, "cpns"):
        assert train(tmp_path / "run", *SHORT, "run.loggers=[wandb,mlflow]")["finished"]
    released.set()
    next(thread for thread in threading.enumerate() if thread.name == "cpns-mlflow").join()
    assert "has not finished within" in caplog.text and 'pip install ".[wandb]"' in caplog.text


def test_only_the_first_rank_logs_and_the_clients_telemetry_is_off_before_they_load(tmp_path, monkeypatch):
    switches, at_import = ("WANDB_ERROR_REPORTING", "MLFLOW_DISABLE_TELEMETRY"), []

    def refuse_import(name):
        at_import.append(list(map(os.environ.get, switches)))
        raise ImportError(name)

    monkeypatch.setattr(loggers, "import_module", refuse_import)
    for switch in switches:
        monkeypatch.delenv(switch)
    for is_main in (False, True):
        with loggers.Loggers(tiny_config(*SHORT, "run.loggers=[wandb,mlflow]"), tmp_path, is_main):
            assert at_import == ([["false", None], ["false", "true"]] if is_main else [])


def test_an_unknown_logger_is_refused():
    with pytest.raises(UserError, match="one of wandb, mlflow"):
        tiny_config("run.loggers=[comet]")
