"""`--multirun`, `--info` and `--cfg`: Hydra's own command line, with its sweepers and launchers."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig

from cpns.configs.compose import by_key, finish, for_hydra, load_config
from cpns.configs.errors import UserError
from cpns.configs.schema import Config

_GRIDS = (ValueType.SIMPLE_CHOICE_SWEEP, ValueType.CHOICE_SWEEP, ValueType.RANGE_SWEEP)


def run_hydra(
    flags: Sequence[str], overrides: Sequence[str], config_dir: Path | None, job: Callable[[Config], None]
) -> None:
    """A launcher may call `job` in another process. It takes over `sys.argv`, so only commands use it."""
    folders = [load_config(cell, config_dir).run.dir for cell in _cells(overrides)]
    if len(set(folders)) < len(folders):
        raise UserError(
            "Several runs of this sweep would share a folder. Leave run.dir out, or name the swept settings "
            "in it, as in 'run.dir=runs/seed${seed}'."
        )

    @hydra.main("pkg://cpns.configs", "config", version_base="1.3")
    def task(tree: DictConfig) -> None:
        job(finish(tree, by_key(HydraConfig.get().overrides.task)))

    sys.argv[1:] = [*flags, *for_hydra(overrides, config_dir)]
    logging.root.handlers.clear()  # Hydra sets up its own
    os.environ["HYDRA_FULL_ERROR"] = "1"  # it then raises, where it would print a traceback and exit
    try:
        task()
    except HydraException as error:
        raise UserError(str(error).strip().splitlines()[0]) from error


def _cells(overrides: Sequence[str]) -> list[tuple[str, ...]]:
    """The commands of a grid, so that a mistake in the last shows before the first has trained."""
    axes, parser = [], OverridesParser.create()
    for text, translated in zip(overrides, for_hydra(overrides, None), strict=True):
        try:
            override = parser.parse_override(translated)
        except HydraException:
            return [tuple(overrides)]  # which `load_config` explains
        if not override.is_sweep_override():
            axes.append([text])
        elif override.value_type in _GRIDS:
            axes.append([f"{text.partition('=')[0]}={value}" for value in override.sweep_string_iterator()])
        else:
            return []  # only the sweeper knows its values
    return list(product(*axes))
