"""Methods that train a ViT's adapters in the first task, and solve their head in closed form from then on."""

from typing import Any

from torch import Tensor, nn

from cpns.configs.method_settings import AperSettings, RanPacAdapterSettings
from cpns.engine.closed_form.head import SolvedHead
from cpns.engine.methods.adapter_stage import adapter_stage, proxy_head
from cpns.engine.methods.base import Recipe, Stage
from cpns.engine.methods.closed_form import ClassMeans, ClosedForm, RanPac
from cpns.engine.models.adapters import AdapterTrunk
from cpns.engine.models.heads import Classifier
from cpns.engine.models.vit import FrozenViT
from cpns.pipelines.scenario import Task


class AdaptedOnce(ClosedForm):
    settings: AperSettings | RanPacAdapterSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(recipe, **settings)
        self.schedule, self.trunk = recipe.first, AdapterTrunk(FrozenViT(self.extractor))
        self.extractor = self.trunk.with_adapters(self.settings.bottleneck, self.settings.dropout)

    def grow(self, task: Task) -> None:
        if task.index == 0:
            self.proxy = proxy_head(self.extractor.width, task)

    def stages(self, task: Task) -> list[Stage]:
        return [] if task.index else [adapter_stage(self.extractor, self.proxy, task, self.schedule)]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        # `cpns add` and `cpns edit` may have changed the first task's classes since the proxy was trained.
        stored = state.get(f"{prefix}proxy.new")
        if stored is not None and stored.shape != self.proxy.new.shape:
            self.proxy.new = nn.Parameter(self.proxy.new.new_empty(stored.shape))
        super()._load_from_state_dict(state, prefix, *others)


class Aper(AdaptedOnce, ClassMeans):
    """APER (Zhou et al., 2024): SimpleCIL on the pretrained and the adapted features, joined."""

    Settings = AperSettings

    def new_head(self, width: int) -> SolvedHead:
        return super().new_head(2 * width)

    def classifier(self) -> Classifier:
        return Classifier([self.trunk.plain(), self.extractor], self.head)


class RanPacAdapter(AdaptedOnce, RanPac):
    """The whole of RanPAC (McDonnell et al., 2023): its head, on the adapted features."""

    Settings = RanPacAdapterSettings
    settings: RanPacAdapterSettings
