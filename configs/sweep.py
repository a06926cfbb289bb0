"""Runs Hydra's own command line, with its sweepers and launchers, for `--multirun`, `--info` and `--cfg`."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from cpns.configs import presets
from cpns.configs.compose import finish, hydra_arguments, load_config
from cpns.configs.errors import UserError
from cpns.configs.identity import ANY_NUMBER, run_identity
from cpns.configs.overrides import explain, quoted, split_overrides, to_hydra
from cpns.configs.schema import Config


def run_hydra(
    flags: Sequence[str], overrides: Sequence[str], config_dir: Path | None, job: Callable[[Config], None]
) -> None:
    """Check every job of a sweep, and then let Hydra call `job`, which a launcher may do in another process.

    It takes over `sys.argv` and the log, so only commands use it.
    """
    os.environ["HYDRA_FULL_ERROR"] = "1"  # it then raises, where it would print a traceback and exit
    folders = [_folder_key(load_config(command, config_dir)) for command in _expand(overrides)]
    if len(set(folders)) < len(folders):
        raise UserError(
            "Several runs of this sweep would share a folder. Name the swept settings in run.dir, as in "
            "'run.dir=runs/seed${seed}'. Jobs that learn the same from the same images need that too."
        )
    if not folders:  # the sweeper may pick any preset
        presets.register(" ".join(presets.PUBLISHED))

    @hydra.main("pkg://cpns.configs", "config", version_base="1.3")
    def task(tree: DictConfig) -> None:
        job(finish(tree, split_overrides(HydraConfig.get().overrides.task)))

    sys.argv[1:] = [*flags, *hydra_arguments(overrides, config_dir)]
    logging.root.handlers.clear()  # Hydra sets up its own
    try:
        task()
    except HydraException as error:
        raise explain(error, split_overrides(overrides)) from error


def _folder_key(config: Config) -> str:
    """Return a text that is the same for two jobs that would train in one folder."""
    folder = str(config.run.dir)
    if not folder.endswith(ANY_NUMBER):
        return folder
    return repr((Path(folder).parent, sorted(run_identity(asdict(config)).items())))


def _expand(overrides: Sequence[str]) -> list[list[str]]:
    """Return the command of each job of a grid. Return none for a sweep that only its sweeper can expand.

    Hydra sweeps the bare values, under made-up keys of an empty config, with jobs that only note them.
    """
    keys, values = [], []
    for index, override in enumerate(overrides):
        key, _, value = to_hydra(override).partition("=")
        keys.append(key)
        values.append(f"+value{index}={value}")
    commands = []

    @hydra.main(version_base="1.3")
    def note(_: DictConfig) -> None:
        chosen = split_overrides(HydraConfig.get().overrides.task).values()
        commands.append([f"{key}={value}" for key, value in zip(keys, chosen, strict=True)])

    with TemporaryDirectory() as scratch:
        silent = ("hydra/hydra_logging=none", "hydra/job_logging=none", "hydra.output_subdir=null")
        sys.argv[1:] = ["--multirun", *values, *silent, f"hydra.sweep.dir={quoted(scratch)}"]
        try:
            note()
        except (HydraException, OmegaConfBaseException):
            return []
    return commands
