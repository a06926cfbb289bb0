"""Composes a command line with Hydra, and checks the result."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cpns.configs import presets
from cpns.configs.chosen import OwnFiles, chosen_keys, own_files, without_values
from cpns.configs.datasets import BENCHMARKS, DATASETS, LIST_SUFFIXES
from cpns.configs.epochs import follow_epochs
from cpns.configs.errors import UserError, did_you_mean
from cpns.configs.fields import flatten
from cpns.configs.identity import ANY_NUMBER
from cpns.configs.methods import METHODS, check_pair, default_settings
from cpns.configs.overrides import GROUPS, as_plain_text, compose, explain, quoted, split_overrides, to_hydra
from cpns.configs.schema import TIMM_PREFIX, Config
from cpns.configs.unused import warn_of_unused
from cpns.configs.warning_log import collecting_warnings


def load_config(overrides: Sequence[str], config_dir: Path | None = None) -> Config:
    """Return the checked settings of a command. `config_dir` holds the user's presets, in `exp/`."""
    if "exp" not in split_overrides(overrides):
        raise UserError(f"Name a preset, as in `cpns train +exp=demo`. {_list_presets()}")
    return finish(_compose(overrides, config_dir), overrides, config_dir)


def _compose(overrides: Sequence[str], config_dir: Path | None) -> DictConfig:
    try:
        return compose("config", hydra_arguments(overrides, config_dir))
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        known = error.options or []
        if group == "split":
            others = [each for each in overrides if split_overrides([each]).keys() <= {"exp", "dataset"}]
            raise _no_such_split(option, _compose(others, config_dir).data.dataset) from error
        if group == "exp":
            if reason := presets.why_unpublished(option):
                raise UserError(f"There is no preset {option}. {reason}") from error
            hint = did_you_mean(option, [*known, *presets.options("exp"), *presets.PUBLISHED])
            raise UserError(f"Unknown preset {option!r}.{hint} {_list_presets()}") from error
        hint = did_you_mean(option, known)
        raise UserError(f"Unknown {group} {option!r}.{hint} Choose from {', '.join(known)}.") from error
    except (HydraException, OmegaConfBaseException) as error:
        raise explain(error, split_overrides(overrides)) from error
    except yaml.YAMLError as error:
        raise UserError(f"A preset is not valid YAML: {' '.join(str(error).split())}") from error


def hydra_arguments(overrides: Sequence[str], config_dir: Path | None) -> list[str]:
    """Return the command line as Hydra needs it, and register the options that it may name."""
    arguments = list(map(to_hydra, overrides))
    files = list((presets.FOLDER / "exp").iterdir())
    if config_dir is not None:
        if not (names := {path.stem for path in config_dir.glob("exp/*.yaml")}):
            raise UserError(
                f"There is no preset in {config_dir / 'exp'}. --config-dir names the folder above exp/."
            )
        if taken := names & {*presets.options("exp"), *presets.PUBLISHED}:
            raise UserError(
                f"{config_dir}/exp/{min(taken)}.yaml has the name of one of our presets. Rename it."
            )
        arguments.append(f"hydra.searchpath=[{quoted(f'file://{config_dir.absolute()}')}]")
        files += [path for path in config_dir.glob("exp/**/*.yaml") if path.is_file()]
    texts = [re.sub("#.*", "", file.read_bytes().decode(errors="replace")) for file in files]
    presets.register(" ".join([*overrides, *texts]))
    return arguments


def finish(tree: DictConfig, overrides: Sequence[str], config_dir: Path | None) -> Config:
    """Check what Hydra has composed from a command, and fill in what follows from it."""
    given = split_overrides(overrides)
    values = as_plain_text(_resolved(tree, given))  # `to_config` would interpolate a second time
    data, model = values["data"], values["model"]
    if data["_target_"] and "data.dataset" not in given:
        data["dataset"] = "custom"
    elif str(data["root"]).lower().endswith(LIST_SUFFIXES):
        data["dataset"] = "folder"  # and not the benchmark whose preset it borrows
    if model["_target_"] and "model.backbone" not in given:
        model["backbone"] = "custom"
    config = to_config(values, given)
    files = own_files(given, config_dir)
    chosen = chosen_keys(given, files)
    changes_epochs = any(key.endswith(".epochs") for key in chosen)
    follow_epochs(config, _our_values(given, files) if changes_epochs else {}, chosen)
    _fit_to_images_and_backbone(config, chosen)
    if config.data.dataset == "folder" and config.data.root is None:
        raise UserError("Name the folder of your images with data.root=DIR.")
    if "split" in given and given["split"] not in _splits_of(config.data.dataset):
        raise _no_such_split(given["split"], config.data.dataset)
    if config.run.source:
        raise UserError("run.source is set by `cpns add`. Use that command to start from another run.")
    if config.run.dir is None:
        config.run.dir = _default_folder(config, given["exp"])
    if config.data.dataset == "folder":  # where the run would be taken for a class
        require_outside(config.run.dir, str(config.data.root), "run.dir")
    return config


def _resolved(tree: DictConfig, given: dict[str, str]) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True))
    except OmegaConfBaseException as error:
        raise explain(error, given) from error


def _our_values(given: dict[str, str], files: OwnFiles) -> dict[str, Any]:
    """Return, by dotted name, what the command's presets and groups give before the user changes a value."""
    groups = [f"{group}={given[group]}" for group in GROUPS if group in given]
    with without_values(files) as config_dir:
        return flatten(_resolved(_compose(groups, config_dir), given))


def _fit_to_images_and_backbone(config: Config, chosen: Collection[str]) -> None:
    """Replace the defaults that suit only a benchmark, or only a network that is trained from scratch."""
    if config.data.is_user_data and "augment.flip" not in chosen:
        config.augment.flip = False  # a mirrored arrow, letter or X-ray can be another class
    has_weights = config.model.backbone.startswith(TIMM_PREFIX) and config.model.pretrained
    needs_weights = config.method.name in METHODS and METHODS[config.method.name].weights == "pretrained"
    is_named = "model.backbone" in chosen or "model._target_" in chosen
    dataset = DATASETS.get(config.data.dataset)
    if dataset and "pretrained" not in dataset.weights and (has_weights or needs_weights) and not is_named:
        raise UserError(
            f"The usual pretrained backbones were trained on the classes of {config.data.dataset}, so none "
            "is the default there. Name a model.backbone that was not, or choose another dataset."
        )
    # A dataset's default gives way to what the backbone was trained with.
    for name in ("mean", "std") if has_weights else ():
        defaults = [getattr(entry.augment, name) for entry in DATASETS.values()]
        if f"augment.{name}" not in chosen and getattr(config.augment, name) in defaults:
            setattr(config.augment, name, None)


def to_config(values: dict[str, Any], given: dict[str, str], is_stored: bool = False) -> Config:
    """Give nested values the schema's types and defaults, and check them."""
    chosen = {}
    for group in ("method", "plugin"):
        if f"{group}.name" in given:
            raise UserError(f"{group}.name cannot be set. Write {group}={given[f'{group}.name']}.")
        chosen[group] = default_settings(group).get(values[group]["name"])
        if chosen[group] is None:
            raise UserError(f"This version of cpns has no {group} named {values[group]['name']}.")
    try:
        # Hydra lets `+key=value` add any key, so the schema has the last word.
        schema = Config(method=chosen["method"], plugin=chosen["plugin"])
        config = cast(Config, OmegaConf.to_object(OmegaConf.unsafe_merge(schema, values)))
    except OmegaConfBaseException as error:
        raise explain(error, given) from error
    # A budget on the command line replaces the preset's, whichever kind that is.
    for named, other in (("total", "per_class"), ("per_class", "total")):
        if given.get(f"memory.{named}", "null") != "null" and f"memory.{other}" not in given:
            setattr(config.memory, other, None)
    check_pair(config.method.name, config.plugin.name)
    config.validate(given if is_stored else None)
    with collecting_warnings() as logged:
        warn_of_unused(config, given)
    config.warnings = tuple(logged)
    return config


def require_outside(run: str | Path, folder: str | Path, setting: str) -> None:
    inner, outer = (Path(os.path.expanduser(path)).resolve() for path in (run, folder))
    if inner.is_relative_to(outer):
        raise UserError(f"The run's folder, {run}, must lie outside {folder}. Set {setting}.")


def _default_folder(config: Config, preset: str) -> str:
    preset = config.data.dataset if preset in presets.PUBLISHED else preset
    parts = [part for part in (preset, config.method.name, config.plugin.name) if part != "none"]
    return f"runs/{'_'.join(parts)}_seed{config.seed}{ANY_NUMBER}"


def _splits_of(dataset: str) -> tuple[str, ...]:
    return DATASETS[dataset].splits if dataset in DATASETS else ()


def _no_such_split(split: str, dataset: str) -> UserError:
    base, increment = (size if size.isdigit() else "N" for size in split.partition("-")[::2])
    published = ", ".join(_splits_of(dataset)) or "it has none"
    return UserError(
        f"split={split} is not a published split of {dataset} ({published}). "
        f"For tasks of other sizes, set scenario.base={base} and scenario.increment={increment} instead."
    )


def _list_presets() -> str:
    ours, datasets = ", ".join(presets.options("exp")), ", ".join(BENCHMARKS)
    return f"Presets: {ours}, and <dataset>_<method>[_<plugin>] for {datasets}. See `cpns list`."
