"""Runs Hydra's own command line, with its sweepers and launchers, for `--multirun`, `--info` and `--cfg`."""

import logging
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException
from omegaconf import DictConfig

from cpns.configs import presets
from cpns.configs.compose import finish, hydra_arguments, load_config
from cpns.configs.errors import UserError
from cpns.configs.identity import ANY_NUMBER, run_identity
from cpns.configs.overrides import GROUPS, explain, is_bare_text, quoted, split_overrides, to_hydra
from cpns.configs.schema import Config, keys_where

log = logging.getLogger("cpns")
MOST_JOBS = 1000  # checking a job's settings takes a tenth of a second


def run_hydra(
    flags: Sequence[str], overrides: Sequence[str], config_dir: Path | None, job: Callable[[Config], None]
) -> None:
    """Check every job of a sweep, and then let Hydra call `job`, which a launcher may do in another process.

    It takes over `sys.argv` and the log, so only commands use it.
    """
    os.environ["HYDRA_FULL_ERROR"] = "1"  # it then raises, where it would print a traceback and exit
    if "--multirun" in flags:
        overrides = [_spelt_out(override, config_dir) for override in overrides]
    if "hydra/sweeper" not in split_overrides(overrides):  # another sweeper's jobs form no grid
        _check_grid(overrides, config_dir)
    started: dict[str, list[str]] = {}

    @hydra.main("pkg://cpns.configs", "config", version_base="1.3")
    def task(tree: DictConfig) -> None:
        command = list(HydraConfig.get().overrides.task)
        config = finish(tree, command, config_dir)
        # A sweeper's own settings can add jobs that the grid lacked.
        if (earlier := started.setdefault(_folder_key(config), command)) != command:
            raise _shared_folder([earlier, command])
        job(config)

    sys.argv[1:] = [*flags, *hydra_arguments(overrides, config_dir)]
    logging.root.handlers.clear()  # Hydra sets up its own
    try:
        task()
    except HydraException as error:
        raise explain(error, split_overrides(overrides)) from error


def _spelt_out(override: str, config_dir: Path | None) -> str:
    """Return the argument with a glob, or a list of bare texts, written as Hydra's list of choices."""
    ((key, text),) = split_overrides([override]).items()
    start = override.partition("=")[0]
    if is_bare_text(key, text) and not os.path.lexists(os.path.expanduser(text)):
        texts = re.split(r",(?![^{]*})", re.sub(r"^choice\((.*)\)$", r"\1", text))
        return f"{start}={','.join(each if each == 'null' else quoted(each) for each in texts)}"
    if key in GROUPS and text.startswith("glob("):
        glob = _parse(override).value()
        names: list[str] = glob.filter(presets.choices(key, config_dir)) if isinstance(glob, Glob) else []
        if not names:
            raise UserError(f"{override} has no value: it matches no {key}.")
        return f"{start}={','.join(names)}"
    return override


def _parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([to_hydra(override)])[0]
    except HydraException as error:
        raise explain(error, split_overrides([override])) from error


def _check_grid(overrides: Sequence[str], config_dir: Path | None) -> None:
    """Raise a UserError if any job has a bad setting, or if two would train in one folder."""
    axes = [_alternatives(override) for override in overrides]
    if (jobs := math.prod(map(len, axes))) > MOST_JOBS:
        raise UserError(f"This sweep has more than {MOST_JOBS:,} jobs. Divide it among several commands.")
    if jobs > 20:
        log.info("Checking the settings of %d jobs", jobs)
    commands, folders = list(product(*axes)), set()
    for command in commands:
        if (folder := _folder_key(load_config(command, config_dir))) in folders:
            raise _shared_folder(commands)
        folders.add(folder)


def _alternatives(override: str) -> list[str]:
    """Return the argument once for each value that it sweeps, but stop just past `MOST_JOBS`."""
    if not (parsed := _parse(override)).is_sweep_override():
        return [override]
    key = override.partition("=")[0]
    try:
        values = list(islice(parsed.sweep_string_iterator(), MOST_JOBS + 1))
    except HydraException:  # an interval, or a glob over what is no group
        values = []
    if not values:
        raise UserError(f"{override} has no values to sweep. List them, as in {key}=a,b.")
    return [f"{key}={value}" for value in values]


def _folder_key(config: Config) -> str:
    """Return a text that is the same for two jobs that would train in one folder."""
    folder = os.path.realpath(os.path.expanduser(str(config.run.dir)))
    if not folder.endswith(ANY_NUMBER):
        return folder
    return repr((Path(folder).parent, sorted(run_identity(asdict(config)).items())))


def _shared_folder(commands: Sequence[Sequence[str]]) -> UserError:
    """Return the error for jobs that would share a folder, with the remedy that fits what they sweep."""
    jobs = list(map(split_overrides, commands))
    swept = [key for key in jobs[0] if len({job.get(key) for job in jobs}) > 1]
    if not swept or len({repr(job) for job in jobs}) < len(jobs):
        return UserError("This sweep has the same job twice.")
    values = {key: {"method": "method.name", "plugin": "plugin.name"}.get(key, key) for key in swept}
    if nameless := [key for key, value in values.items() if value in (*GROUPS, *keys_where(path=True))]:
        remedy = f"Give each {nameless[0]} a command and a run.dir of its own."
    else:
        name = "_".join(f"{key.rpartition('.')[2]}${{{value}}}" for key, value in values.items())
        remedy = f"Give each its own with 'run.dir=runs/{name}'."
    return UserError(f"Several jobs of this sweep would share a folder. {remedy}")
