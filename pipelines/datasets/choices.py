"""Refusing a dataset that can be read in several ways, with the setting that chooses each."""

import shlex
from collections.abc import Mapping

from cpns.configs.errors import UserError
from cpns.pipelines.index import line_list


class Ambiguous(UserError):
    """`choices` maps each setting, as `key=value`, to a description of the reading that it chooses."""

    def __init__(self, found: str, choices: Mapping[str, str]) -> None:
        super().__init__(found, choices)
        self.found, self.choices = found, dict(choices)

    def __str__(self) -> str:
        lines = [f"{shlex.quote(setting)}  # {meaning}" for setting, meaning in self.choices.items()]
        which = "one of these settings" if len(lines) > 1 else "this setting, if it says what you mean"
        has_root = any(setting.startswith("data.root=") for setting in self.choices)
        aside = " (`add` and `eval` take a data.root in place of their folder)" if has_root else ""
        return line_list(f"{self.found}\nRun the command again with {which}{aside}:", lines, 40)
