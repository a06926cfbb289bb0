"""Sends a run's scalars to Weights & Biases and MLflow, if `run.loggers` asks for them."""

import logging
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from types import ModuleType
from typing import Any, Self

from cpns.configs.machine_paths import without_paths
from cpns.configs.provenance import digest
from cpns.configs.schema import Config, learning_settings
from cpns.engine.storage.names import LOGGER_ID
from cpns.engine.storage.run_folder import atomic_write

log = logging.getLogger("cpns")
_SECONDS_TO_FINISH = 30


class _Entry(ABC):
    """A run's entry in one service. The service's own environment variables say where that is."""

    telemetry_off: tuple[str, str]  # the variable and value that keep the client from reporting to its makers

    @staticmethod
    @abstractmethod
    def destination() -> list[str | None]:
        """Return what decides where the client would now send a run."""

    @abstractmethod
    def __init__(self, client: ModuleType, run_id: str, name: str, settings: dict[str, Any]) -> None:
        """Make the entry of the run with this id, or go on in it."""

    @abstractmethod
    def log(self, values: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def finish(self, is_complete: bool) -> None: ...


class _WandbEntry(_Entry):
    telemetry_off = ("WANDB_ERROR_REPORTING", "false")

    @staticmethod
    def destination() -> list[str | None]:
        return [os.environ.get(f"WANDB_{name}") for name in ("MODE", "BASE_URL", "ENTITY", "PROJECT")]

    def __init__(self, client: ModuleType, run_id: str, name: str, settings: dict[str, Any]) -> None:
        # By default it would also send the console, the command line, the code and the machine's description.
        private = client.Settings(
            console="off",
            host="cpns",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            login_timeout=_SECONDS_TO_FINISH,
            finish_timeout=_SECONDS_TO_FINISH,
        )
        self._run = client.init(
            project=os.environ.get("WANDB_PROJECT", "cpns"),
            id=run_id,
            name=name,
            config=settings,
            resume="allow",
            reinit="create_new",
            settings=private,
        )
        # Its own step may never go back, and a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def finish(self, is_complete: bool) -> None:
        self._run.finish(exit_code=0 if is_complete else 1)


class _MlflowEntry(_Entry):
    telemetry_off = ("MLFLOW_DISABLE_TELEMETRY", "true")

    @staticmethod
    def destination() -> list[str | None]:
        # The default store lies in the working folder.
        return [
            os.environ.get("MLFLOW_TRACKING_URI") or os.getcwd(),
            os.environ.get("MLFLOW_EXPERIMENT_NAME"),
        ]

    def __init__(self, client: ModuleType, run_id: str, name: str, settings: dict[str, Any]) -> None:
        self._entities, self._store = client.entities, client.MlflowClient()
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "cpns")
        existing = self._store.get_experiment_by_name(title)
        experiment = existing.experiment_id if existing else self._store.create_experiment(title)
        if earlier := self._store.search_runs([experiment], f"tags.cpns_id = '{run_id}'"):
            self._id = earlier[0].info.run_id
            self._store.update_run(self._id, status="RUNNING")
            return
        self._id = self._store.create_run(experiment, tags={"cpns_id": run_id}, run_name=name).info.run_id
        params = [self._entities.Param(key, str(value)) for key, value in settings.items()]
        self._store.log_batch(self._id, params=params)

    def log(self, values: dict[str, float], step: int) -> None:
        now = int(1000 * time.time())
        self._store.log_batch(self._id, [self._entities.Metric(*each, now, step) for each in values.items()])

    def finish(self, is_complete: bool) -> None:
        self._store.set_terminated(self._id, "FINISHED" if is_complete else "KILLED")


_ENTRIES: dict[str, type[_Entry]] = {"wandb": _WandbEntry, "mlflow": _MlflowEntry}


class _Worker:
    """Calls one service from a thread, so that neither its errors nor its delays reach the training."""

    def __init__(self, service: str, open_entry: Callable[[], _Entry]) -> None:
        self._service, self._has_failed = service, False
        self._messages: SimpleQueue[tuple[dict[str, float], int] | bool] = SimpleQueue()
        self._thread = Thread(target=self._work, args=[open_entry], name=f"cpns-{service}", daemon=True)
        self._thread.start()

    def log(self, values: dict[str, float], step: int) -> None:
        if self._thread.is_alive():
            self._messages.put((values, step))

    def finish(self, is_complete: bool) -> None:
        self._messages.put(is_complete)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            _report(self._service, TimeoutError(f"it has not finished within {_SECONDS_TO_FINISH} s"))

    def _work(self, open_entry: Callable[[], _Entry]) -> None:
        if entry := self._attempt(open_entry):
            while isinstance(message := self._messages.get(), tuple):
                self._attempt(entry.log, *message)  # a later one may get through again
            self._attempt(entry.finish, message)

    def _attempt(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            if not self._has_failed:
                _report(self._service, error)
            self._has_failed = True


def _report(service: str, error: Exception) -> None:
    # A run stores its warnings, and the error may hold a server's address or a password.
    log.warning("The logger %s has failed, and may lack scalars. TensorBoard has them all.", service)
    log.info("%s: %s: %s", service, type(error).__name__, error)


class Loggers:
    """The services of `run.loggers`, open for as long as the context lasts. Only the first rank has them."""

    def __init__(self, config: Config, folder: Path, is_main: bool) -> None:
        self._config, self._folder = config, folder
        self._services = dict.fromkeys(config.run.loggers if is_main else ())
        self._workers: list[_Worker] = []

    def __enter__(self) -> Self:
        for service in self._services:
            try:
                self._workers.append(self._start(service))
            except ModuleNotFoundError as error:
                _report(service, ModuleNotFoundError(f'{error}. In a clone, pip install ".[{service}]".'))
            except Exception as error:
                _report(service, error)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for worker in self._workers:
            worker.finish(is_complete=error is None)

    def log(self, values: dict[str, float], step: int) -> None:
        for worker in self._workers:
            worker.log(values, step)

    def _start(self, service: str) -> _Worker:
        entry = _ENTRIES[service]
        os.environ.setdefault(*entry.telemetry_off)
        client, run_id = import_module(service), _read_id(self._folder)
        if not run_id:
            with atomic_write(self._folder / LOGGER_ID) as file:
                file.write((run_id := uuid.uuid4().hex).encode())
        with suppress(OSError):  # without a home, `cpns resume` has to be asked again
            consent = _consent(self._folder, service)
            consent.parent.mkdir(parents=True, exist_ok=True)
            consent.touch()
        name = self._config.run.name or self._folder.resolve().name
        settings = learning_settings(without_paths(asdict(self._config)))
        return _Worker(service, lambda: entry(client, run_id, name, settings))


def loggers_to_resume(folder: Path, stored: Sequence[str]) -> list[str]:
    """Return those of a run's `stored` loggers that this user has started for this folder and destination."""
    known = [service for service in _ENTRIES if service in stored]
    allowed = [service for service in known if os.path.exists(_consent(folder, service))]
    if refused := [service for service in known if service not in allowed]:
        log.info(
            "This run names loggers that you did not start, or that would now send it elsewhere. "
            "To use them, add 'run.loggers=[%s]'.",
            ",".join(refused),
        )
    return allowed


def _consent(folder: Path, service: str) -> Path:
    """Return the file that records a user's request. It lies outside the run, which may be a stranger's."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    request = digest(str(folder.resolve()), _read_id(folder), service, *_ENTRIES[service].destination())
    return Path(home, "cpns", "loggers", request)


def _read_id(folder: Path) -> str | None:
    """Return the id under which the services know the run, or None if it has no valid one."""
    try:
        return uuid.UUID((folder / LOGGER_ID).read_text().strip()).hex
    except (OSError, ValueError):
        return None
