"""MEMO (Zhou et al., 2023): DER that adds only an extractor's last block for each task, on a shared trunk."""

from copy import deepcopy
from typing import Any, cast

from torch import nn

from cpns.configs.method_settings import MemoSettings
from cpns.engine.methods.base import Recipe
from cpns.engine.methods.der import Der
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.blocks import Branch, as_branch, blocks
from cpns.pipelines.scenario import Task


class Memo(Der):
    """The old tops are frozen. While the trunk trains, its gradient also comes through them."""

    Settings = MemoSettings
    settings: MemoSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.accepts_bank = not self.settings.train_trunk
        blocks(recipe.new_extractor())  # refuses a backbone that cannot be split, before the run begins

    def starting_extractor(self, task: Task) -> Extractor:
        if task.index == 0:
            return as_branch(self.recipe.new_extractor())
        latest = cast(Branch, self.newest)
        return Branch(latest.trunk, deepcopy(latest.top), latest.width)

    def supervised_modules(self, task: Task) -> list[nn.Module]:
        branch, *heads = super().supervised_modules(task)
        is_trunk_frozen = task.index and not self.settings.train_trunk
        return [cast(Branch, branch).top if is_trunk_frozen else branch, *heads]
