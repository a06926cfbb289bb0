"""DER on a frozen ViT: each task's extractor is a set of adapters. We know of no paper that reports it."""

from typing import Any, cast

from cpns.configs.method_settings import AdapterSettings
from cpns.engine.methods.base import Recipe
from cpns.engine.methods.der import Der
from cpns.engine.models.adapters import AdapterTrunk
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.blocks import Branch
from cpns.engine.models.vit import FrozenViT
from cpns.pipelines.scenario import Task


class DerAdapter(Der):
    Settings = AdapterSettings
    settings: AdapterSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.trunk = AdapterTrunk(FrozenViT(recipe.new_extractor(native_pooling=True)))

    def starting_extractor(self, task: Task) -> Extractor:
        if task.index:
            return self.trunk.copy(cast(Branch, self.newest))
        return self.trunk.with_adapters(self.settings.bottleneck, self.settings.dropout)

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"adapters": self.settings.dropout}
