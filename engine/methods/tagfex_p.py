"""TagFex-P: TagFex with pruned task-specific extractors. It has no published code; we reconstructed it."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from cpns.configs.method_settings import PrunedTagFexSettings
from cpns.engine.methods.base import Recipe, Stage
from cpns.engine.methods.tagfex import TagFex
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.pruning import add_masks, compact, reselect
from cpns.pipelines.scenario import Task


class PrunedTagFex(TagFex):
    Settings = PrunedTagFexSettings
    settings: PrunedTagFexSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        # It keeps its full width from task to task, since each start mixes in the agnostic extractor.
        self.masked = add_masks(recipe.new_extractor(), self.settings.prune_rate)

    def starting_extractor(self, task: Task) -> Extractor:
        return deepcopy(self.masked)

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"contrastive": self.settings.contrastive_temperature, "pruning": self.settings.prune_rate}

    def stages(self, task: Task) -> list[Stage]:
        (stage,) = super().stages(task)
        return [replace(stage, before_epoch=partial(reselect, self.newest))]

    def finish(self, task: Task) -> None:
        self.masked, self.extractors[-1] = self.newest, compact(self.newest)
        super().finish(task)
