"""The settings that a run has stored, as a `Config` again. Hydra has no part: the caller may be using it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cpns.configs import presets
from cpns.configs.compose import by_key, checked, require_known
from cpns.configs.errors import UserError
from cpns.configs.fields import flatten
from cpns.configs.schema import Config, keys_where


def restore_config(stored: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Changed by `runtime=` and by single keys. A setting that the run's release lacked has its default."""
    given, tree = (
        by_key(overrides),
        {key: dict(part) if isinstance(part, dict) else part for key, part in stored.items()},
    )
    tree["data"] = {"transparency": "drop", "bit_depth": 16} | tree["data"]  # as the first release read files
    if (runtime := given.pop("runtime", None)) is not None:
        if runtime not in presets.options("runtime"):
            raise UserError(
                f"Unknown runtime {runtime!r}. Choose from {', '.join(presets.options('runtime'))}."
            )
        tree["runtime"] = yaml.safe_load((presets.FOLDER / "runtime" / f"{runtime}.yaml").read_bytes()) or {}
    require_known(given, [*flatten(asdict(Config())), *flatten(stored)])
    # The user's own text goes round OmegaConf, which would read a `${` in it.
    texts = {}
    for key in (*keys_where(path=True), "scenario.classes"):
        section, name = key.split(".")
        if (text := given.pop(key, tree[section].pop(name, None))) == "":
            raise UserError(f"{key} cannot be empty.")
        texts[section, name] = None if text == "null" else text
    try:
        changed = OmegaConf.merge(tree, OmegaConf.from_dotlist([f"{key}={given[key]}" for key in given]))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the settings: {str(error).splitlines()[0]}") from error
    config = checked(cast(DictConfig, changed), given, is_stored=True)
    for (section, name), text in texts.items():
        setattr(getattr(config, section), name, text)
    return config
