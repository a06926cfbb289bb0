"""From a command line to a checked `Config`."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import cast

import yaml
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, InterpolationResolutionError, OmegaConfBaseException

from cpns.configs import presets
from cpns.configs.datasets import BENCHMARKS, DATASETS, LIST_SUFFIXES
from cpns.configs.errors import UserError
from cpns.configs.fields import Role, flatten
from cpns.configs.methods import check_pair, default_settings
from cpns.configs.schema import TIMM_PREFIX, Config, keys_where
from cpns.configs.unused import warn_of_unused

_GROUPS = ("exp", "dataset", "split", "method", "plugin", "runtime")
_PRESET = "exp@_global_"  # so that a user's preset needs no `# @package` line


def load_config(overrides: Sequence[str], config_dir: Path | None = None) -> Config:
    """`config_dir` holds the user's own presets, in `exp/`."""
    if "exp" not in (given := by_key(overrides)):
        raise UserError(f"Name a preset, as in `cpns train +exp=demo`. {_list_presets()}")
    with _callers_hydra_set_aside(), initialize_config_module("cpns.configs", version_base="1.3"):
        try:
            return finish(compose("config", for_hydra(overrides, config_dir)), given)
        except (HydraException, OmegaConfBaseException) as error:
            raise _explained(error, overrides, config_dir) from error
        except yaml.YAMLError as error:
            raise UserError(f"A preset is not valid YAML: {' '.join(str(error).split())}") from error


@contextmanager
def _callers_hydra_set_aside() -> Iterator[None]:
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers


def for_hydra(overrides: Sequence[str], config_dir: Path | None) -> list[str]:
    """Registers our options with Hydra, and gives the command line in its grammar."""
    presets.register()
    translated = []
    for override in overrides:
        ((key, value),) = by_key([override]).items()
        if key == "exp":
            override = f"+{_PRESET}={value}"
        elif key in keys_where(path=True) and value != "null" and not value.startswith(("'", '"')):
            override = f"{key}={_quoted(value)}"
        translated.append(override)
    if config_dir is None:
        return translated
    if not (own := {path.stem for path in config_dir.glob("exp/*.yaml")}):
        raise UserError(
            f"There is no preset in {config_dir / 'exp'}. --config-dir names the folder above exp/."
        )
    for name in own & {*presets.options("exp"), *presets.published_presets()}:
        raise UserError(f"{config_dir}/exp/{name}.yaml has the name of one of our presets. Rename it.")
    return [*translated, f"hydra.searchpath=[{_quoted(f'file://{config_dir.absolute()}')}]"]


def finish(tree: DictConfig, given: dict[str, str]) -> Config:
    """Check what Hydra has composed from the settings `given`, and name its folder."""
    if tree.data._target_ and "data.dataset" not in given:
        tree.data.dataset = "custom"
    elif tree.data.dataset != "folder" and str(tree.data.root).lower().endswith(LIST_SUFFIXES):
        tree.data.dataset = "folder"  # and not the benchmark whose recipe it borrows
    if tree.model._target_ and "model.backbone" not in given:
        tree.model.backbone = "custom"
    config = checked(tree, given)
    if config.data.dataset == "folder" and config.data.root is None:
        raise UserError("Name the folder of your images with data.root=DIR.")
    if "split" in given and given["split"] not in _splits_of(config.data.dataset):
        raise _no_such_split(given["split"], config.data.dataset)
    if config.run.source:
        raise UserError("run.source is set by `cpns add`. Use that command to start from another run.")
    if config.run.dir is None:
        config.run.dir = f"runs/{_run_name(config, given)}"
    if config.data.dataset == "folder":  # where the run would be taken for a class
        require_outside(config.run.dir, str(config.data.root), "run.dir")
    if config.model.backbone.startswith(TIMM_PREFIX) and config.model.pretrained:  # the folder keeps its name
        for name in ("mean", "std"):
            usual = [getattr(each.augment, name) for each in DATASETS.values()]
            if f"augment.{name}" not in given and getattr(config.augment, name) in usual:
                setattr(config.augment, name, None)
    return config


def _splits_of(dataset: str) -> tuple[str, ...]:
    return getattr(DATASETS.get(dataset), "splits", ())


def _no_such_split(split: str, dataset: str) -> UserError:
    base, increment = (size if size.isdigit() else "N" for size in split.partition("-")[::2])
    published = ", ".join(_splits_of(dataset)) or "it has none"
    return UserError(
        f"split={split} is not a published split of {dataset} ({published}). "
        f"For tasks of other sizes, set scenario.base={base} and scenario.increment={increment} instead."
    )


def checked(tree: DictConfig, given: dict[str, str], is_stored: bool = False) -> Config:
    for key in given.keys() & {"method.name", "plugin.name"}:
        raise UserError(f"{key} cannot be set. Write {key.removesuffix('.name')}={given[key]}.")
    chosen = {group: default_settings(group).get(tree[group].name) for group in ("method", "plugin")}
    for group in (group for group in chosen if chosen[group] is None):
        raise UserError(f"This version of cpns has no {group} named {tree[group].name}.")
    try:
        # Hydra lets `+key=value` add any key, so the schema has the last word.
        values = cast(dict, OmegaConf.to_container(tree, resolve=True))
        schema = Config(method=chosen["method"], plugin=chosen["plugin"])
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(schema, values)))
    except OmegaConfBaseException as error:
        raise _bad_setting(error) from error
    # A budget on the command line replaces the preset's, whichever kind that is.
    for named, other in (("total", "per_class"), ("per_class", "total")):
        if given.get(f"memory.{named}", "null") != "null" and f"memory.{other}" not in given:
            setattr(config.memory, other, None)
    check_pair(config.method.name, config.plugin.name)
    config.validate(given if is_stored else None)
    warn_of_unused(config, given)
    return config


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    given = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if key.startswith("-"):
            raise UserError(
                f"Unknown option {key}. Settings are written key=value, and --help lists the options."
            )
        if not equals:
            raise UserError(f"Cannot read {override!r}. Settings are written key=value.")
        given[key.lstrip("+").replace(_PRESET, "exp")] = value
    return given


def require_known(keys: Iterable[str], known: Sequence[str]) -> None:
    for key in keys:
        if key not in known:
            raise UserError(f"Unknown setting {key!r}.{_suggest(key, known)}")


def require_outside(run: str | Path, folder: str | Path, setting: str) -> None:
    if Path(run).expanduser().resolve().is_relative_to(Path(folder).expanduser().resolve()):
        raise UserError(f"The run's folder, {run}, must lie outside {folder}. Set {setting}.")


def _run_name(config: Config, given: dict[str, str]) -> str:
    unnamed = {key for key, _, traits in config.walk() if traits.later and key not in given}
    unnamed |= keys_where(role=Role.WATCHING)
    named = {key: value for key, value in flatten(asdict(config)).items() if key not in unnamed}
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()
    preset = config.data.dataset if given["exp"] in presets.published_presets() else given["exp"]
    parts = [part for part in (preset, config.method.name, config.plugin.name) if part != "none"]
    return "_".join([*parts, f"seed{config.seed}", digest[:8]])


def _bad_setting(error: OmegaConfBaseException) -> UserError:
    return UserError(f"Bad setting {error.full_key}: {str(error).splitlines()[0]}.")


def _explained(error: Exception, overrides: Sequence[str], config_dir: Path | None) -> UserError:
    if isinstance(error, MissingConfigException):
        (group, _, option), known = str(error.missing_cfg_file).rpartition("/"), error.options or []
        if group == "exp":
            known = known or [*presets.options("exp"), *presets.published_presets()]
            return UserError(f"Unknown preset {option!r}.{_suggest(option, known)} {_list_presets()}")
        if group == "split":
            others = [override for override in overrides if by_key([override]).keys() <= {"exp", "dataset"}]
            return _no_such_split(option, compose("config", for_hydra(others, config_dir)).data.dataset)
        return UserError(
            f"Unknown {group} {option!r}.{_suggest(option, known)} Choose from {', '.join(known)}."
        )
    if isinstance(error, InterpolationResolutionError):
        return _bad_setting(error)
    if isinstance(error, OverrideParseException):
        return UserError(
            f"Cannot read {error.override!r}. Put quotes inside the argument around text with special "
            """characters: "scenario.classes=['café','a=b']"."""
        )
    if isinstance(cause := error.__context__, ConfigKeyError):  # in a preset's file
        return UserError(f"{str(error).partition(':')[0]}: Unknown setting {cause.full_key!r}.")
    groups = [override for override in overrides if by_key([override]).keys() <= set(_GROUPS)]
    if len(groups) < len(overrides):  # the groups alone show which keys there are
        try:
            tree = OmegaConf.to_container(compose("config", for_hydra(groups, config_dir)))
        except (HydraException, OmegaConfBaseException) as in_groups:
            return _explained(in_groups, groups, config_dir)
        known = [*flatten(cast(dict, tree)), *_GROUPS]
        replacing = by_key(override for override in overrides if not override.startswith(("+", "hydra")))
        require_known((key for key in replacing if not any(k.startswith(f"{key}.") for k in known)), known)
    return UserError(": ".join(str(reason).splitlines()[0] for reason in (error, error.__cause__) if reason))


def _quoted(text: str) -> str:
    """Hydra's grammar rejects bare accents, brackets and commas, all of which occur in folder names."""
    return "'{}'".format(text.replace("'", "\\'"))


def _suggest(word: str, known: Sequence[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, known, n=1))


def _list_presets() -> str:
    datasets = ", ".join(BENCHMARKS)
    return f"Presets: {', '.join(presets.options('exp'))}, and <dataset>_<method>[_<plugin>] for {datasets}."
