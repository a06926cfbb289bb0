"""From a command line to a checked `Config`."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from difflib import get_close_matches
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cpns.configs import presets
from cpns.configs.schema import Config
from cpns.engine.validation import check_config
from cpns.pipelines.errors import UserError

_GROUPS = ("exp", "dataset", "split", "method", "plugin", "runtime")
# How long a run is and how it is watched: a run goes on in the same folder when these change.
_WATCHING = ("run.", "eval.every", "scenario.max_tasks", "data.workers")
# Where and how it is computed: these change rounding only.
_COMPUTING = ("runtime.", "data.root", "data.loader", "eval.batch_size", "bank.max_gb")


def load_config(overrides: Sequence[str]) -> Config:
    given = dict(_key_and_value(override) for override in overrides)
    if "exp" not in given:
        raise UserError(f"Name a preset, as in `cpns train +exp=demo`. {_list_presets()}")
    # `exp` has a place in the defaults list, so later entries can depend on it. Hydra wants no + there.
    composed = _compose([item[1:] if item.startswith("+exp=") else item for item in overrides])
    try:
        # Hydra lets `+key=value` add any key, so the schema has the last word.
        schema = Config(
            method=OmegaConf.get_type(composed.method), plugin=OmegaConf.get_type(composed.plugin)
        )
        checked = OmegaConf.merge(schema, cast(dict, OmegaConf.to_container(composed, resolve=True)))
        config = cast(Config, OmegaConf.to_object(checked))
    except OmegaConfBaseException as error:
        raise UserError(f"Bad setting {error.full_key}: {str(error).splitlines()[0]}.") from error

    # A budget on the command line replaces the preset's, whichever kind that is.
    for named, other in (("total", "per_class"), ("per_class", "total")):
        if given.get(f"memory.{named}", "null") != "null" and f"memory.{other}" not in given:
            setattr(config.memory, other, None)
    published = presets.PUBLISHED_SPLITS.get(config.data.dataset, [])
    if "split" in given and given["split"] not in published:
        raise UserError(
            f"split={given['split']} is not a published split of {config.data.dataset} "
            f"({', '.join(published) or 'it has none'}). Set scenario.base and scenario.increment instead."
        )
    check_config(config, flatten(asdict(config)))
    if config.run.dir is None:
        config.run.dir = f"runs/{_run_name(config, given['exp'])}"
    return config


def recipe(config: Config) -> dict[str, Any]:
    """The settings that decide what is learnt, by dotted name."""
    return _without(config, _WATCHING + _COMPUTING)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    def leaves() -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            if isinstance(value, dict):
                yield from flatten(value, f"{prefix}{key}.").items()
            else:
                yield prefix + key, value

    return dict(leaves())


def _without(config: Config, prefixes: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(prefixes)}


def _run_name(config: Config, preset: str) -> str:
    digest = hashlib.sha256(json.dumps(_without(config, _WATCHING), sort_keys=True).encode()).hexdigest()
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
    presets.register()
    with initialize_config_module("cpns.configs", version_base="1.3"):
        try:
            return compose("config", [_quote_path(override) for override in overrides])
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            known = _list_presets() if group == "exp" else f"Choose from {', '.join(error.options or [])}."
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
