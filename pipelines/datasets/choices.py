"""Refusing a dataset that can be read in several ways, with the setting that chooses each."""

import shlex
from collections.abc import Mapping

from cpns.configs.errors import UserError
from cpns.pipelines.index import line_list

_MOST_CHOICES = 40


class Ambiguous(UserError):
    """`choices` maps each setting, as `key=value`, to a description of the reading that it chooses."""

    def __init__(self, found: str, choices: Mapping[str, str]) -> None:
        super().__init__(found, choices)
        self.found, self.choices = found, dict(choices)
        self.commands: dict[str, str] = {}  # whole ones, by setting, from a caller that knows its arguments

    def __str__(self) -> str:
        if self.commands:
            heading = "Run the command that says what you mean:"
        else:
            heading = "Run the command again with the setting that says what you mean:"
            if any(setting.startswith("data.root=") for setting in self.choices):
                heading = f"`add` and `eval` take a data.root in place of their folder. {heading}"
        # A description has the user's text, so it stays off the line that is pasted into a shell.
        lines = [
            f"{meaning}:\n    {self.commands.get(setting) or shlex.quote(setting)}"
            for setting, meaning in self.choices.items()
        ]
        return line_list(f"{self.found}\n{heading}", lines, _MOST_CHOICES)
