"""From a command line to a checked `Config`."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_module
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cpns.configs import presets
from cpns.configs.components import SCHEMAS
from cpns.configs.schema import Config
from cpns.engine.validation import check_config
from cpns.pipelines.errors import UserError

_GROUPS = ("exp", "dataset", "split", "method", "plugin", "runtime")
# How long a run is and how it is watched: a run goes on in the same folder when these change.
_WATCHING = ("run.", "eval.every", "scenario.max_tasks", "data.workers")
# Where and how it is computed: these change rounding only.
_COMPUTING = ("runtime.", "data.root", "data.loader", "eval.batch_size", "bank.max_gb")
# Settings that the first release lacked. One enters a folder's name only if the command sets it, so that
# every command of that release keeps its folder.
_ADDED_LATER = ("runtime.steps_ahead",)


def load_config(overrides: Sequence[str]) -> Config:
    given = dict(_key_and_value(override) for override in overrides)
    if "exp" not in given:
        raise UserError(f"Name a preset, as in `cpns train +exp=demo`. {_list_presets()}")
    if given["exp"] not in (known := [*presets.options("exp"), *presets.PUBLISHED]):
        raise UserError(f"Unknown preset {given['exp']!r}.{_suggest(given['exp'], known)} {_list_presets()}")
    presets.register(given)
    # `exp` has a place in the defaults list, so later entries can depend on it. Hydra wants no + there.
    composed = _compose([item[1:] if item.startswith("+exp=") else item for item in overrides])
    config = _typed(composed, given)
    if config.data.dataset == "folder" and config.data.root is None:
        raise UserError("Name the folder of your images with data.root=DIR.")
    published = presets.PUBLISHED_SPLITS.get(config.data.dataset, [])
    if "split" in given and given["split"] not in published:
        raise UserError(
            f"split={given['split']} is not a published split of {config.data.dataset} "
            f"({', '.join(published) or 'it has none'}). Set scenario.base and scenario.increment instead."
        )
    if config.run.dir is None:
        config.run.dir = f"runs/{_run_name(config, given)}"
    if config.data.dataset == "folder":  # where the run would be taken for a class
        require_outside(config.run.dir, str(config.data.root), "run.dir")
    return config


def require_outside(run: str | Path, folder: str | Path, setting: str) -> None:
    if Path(run).expanduser().resolve().is_relative_to(Path(folder).expanduser().resolve()):
        raise UserError(f"The run's folder, {run}, must lie outside {folder}. Set {setting}.")


def restore_config(stored: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """The settings that a checkpoint holds, changed by `overrides` of single keys, with the default runtime.

    Where the run was computed, and from which files, is left behind. Such text is the user's own, and
    OmegaConf would read a `${` in it.
    """
    given = dict(map(_key_and_value, overrides))
    # Not through Hydra, which the caller of `load` may be using itself.
    if (path := given.pop("runtime", "fast")) not in presets.options("runtime"):
        raise UserError(f"Unknown runtime {path!r}. Choose from {', '.join(presets.options('runtime'))}.")
    runtime = yaml.safe_load((files("cpns.configs") / "runtime" / f"{path}.yaml").read_bytes())
    tree = stored | {"runtime": runtime, "run": stored["run"] | {"dir": None}}
    tree["data"] = stored["data"] | {"root": None, "loader": "auto", "workers": None}
    tree["scenario"] = stored["scenario"] | {"classes": None, "order": "native"}
    keys = flatten(tree)
    for key in given.keys() - keys.keys():
        raise UserError(f"Unknown setting {key!r}.{_suggest(key, list(keys))}")
    try:
        changed = OmegaConf.merge(tree, OmegaConf.from_dotlist([f"{key}={given[key]}" for key in given]))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the settings: {str(error).splitlines()[0]}") from error
    return _typed(cast(DictConfig, changed), given)


def recipe(settings: dict[str, Any]) -> dict[str, Any]:
    """Of a `Config` as a dict: the settings that decide what is learnt, by dotted name."""
    return _without(settings, _WATCHING + _COMPUTING)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    def leaves() -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            if isinstance(value, dict):
                yield from flatten(value, f"{prefix}{key}.").items()
            else:
                yield prefix + key, value

    return dict(leaves())


def _typed(tree: DictConfig, given: dict[str, str]) -> Config:
    for key in given.keys() & {"method.name", "plugin.name"}:
        raise UserError(f"{key} cannot be set. Write {key.removesuffix('.name')}={given[key]}.")
    try:
        # Hydra lets `+key=value` add any key, so the schema has the last word.
        schema = Config(method=SCHEMAS[tree.method.name], plugin=SCHEMAS[tree.plugin.name])
        checked = OmegaConf.merge(schema, cast(dict, OmegaConf.to_container(tree, resolve=True)))
        config = cast(Config, OmegaConf.to_object(checked))
    except OmegaConfBaseException as error:
        raise UserError(f"Bad setting {error.full_key}: {str(error).splitlines()[0]}.") from error
    # A budget on the command line replaces the preset's, whichever kind that is.
    for named, other in (("total", "per_class"), ("per_class", "total")):
        if given.get(f"memory.{named}", "null") != "null" and f"memory.{other}" not in given:
            setattr(config.memory, other, None)
    check_config(config, flatten(asdict(config)))
    return config


def _without(settings: dict[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings).items() if not key.startswith(prefixes)}


def _run_name(config: Config, given: dict[str, str]) -> str:
    preset, unnamed = given["exp"], tuple(key for key in _ADDED_LATER if key not in given)
    hashed = json.dumps(_without(asdict(config), _WATCHING + unnamed), sort_keys=True)
    digest = hashlib.sha256(hashed.encode()).hexdigest()
    parts = [preset, config.method.name, config.plugin.name]
    if preset not in presets.options("exp"):
        parts[0] = config.data.dataset
    return "_".join(part for part in parts if part != "none") + f"_seed{config.seed}_{digest[:8]}"


def _key_and_value(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals:
        raise UserError(f"Cannot read {override!r}. Settings are written key=value.")
    return key.lstrip("+"), value


def _compose(overrides: list[str]) -> DictConfig:
    with initialize_config_module("cpns.configs", version_base="1.3"):
        try:
            return compose("config", [_quote_path(override) for override in overrides])
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            known = f"Choose from {', '.join(error.options or [])}."
            raise UserError(
                f"Unknown {group} {option!r}.{_suggest(option, error.options or [])} {known}"
            ) from error
        except OverrideParseException as error:
            raise UserError(
                f"Cannot read {error.override!r}. Put quotes inside the argument around text with special "
                """characters: "scenario.classes=['café','a=b']"."""
            ) from error
        except (HydraException, OmegaConfBaseException) as error:
            if unknown := re.match(r"Could not override '([^']+)'", str(error)):
                groups = [override for override in overrides if _key_and_value(override)[0] in _GROUPS]
                keys = flatten(cast(dict, OmegaConf.to_container(compose("config", groups))))
                raise UserError(
                    f"Unknown setting {unknown[1]!r}.{_suggest(unknown[1], [*keys, *_GROUPS])}"
                ) from error
            reasons = [str(reason).splitlines()[0] for reason in (error, error.__cause__) if reason]
            raise UserError(": ".join(reasons)) from error


def _quote_path(override: str) -> str:
    """Hydra's grammar rejects bare accents, brackets and commas, all of which occur in folder names."""
    key, value = _key_and_value(override)
    if (
        key in ("data.root", "run.dir", "scenario.order")
        and value != "null"
        and not value.startswith(("'", '"'))
    ):
        return "{}='{}'".format(key, value.replace("'", "\\'"))
    return override


def _suggest(word: str, known: Sequence[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, known, n=1))


def _list_presets() -> str:
    return (
        f"Presets: {', '.join(presets.options('exp'))}, and <dataset>_<method>[_<plugin>] "
        f"for {', '.join(presets.PUBLISHED_SPLITS)}."
    )
