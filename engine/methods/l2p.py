"""L2P, Learning to Prompt (Wang et al., 2022), with the settings of LAMDA-PILOT.

Each image takes its own prompts, as in the paper. The authors' code and LAMDA-PILOT give a whole batch its
most frequent choices, so that a prediction there depends on the other test images.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cpns.configs.method_settings import L2pSettings
from cpns.engine.methods.base import Group, Losses, Method, Recipe, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.models.heads import Classifier, inherit
from cpns.engine.models.numerics import l2_normalize, upcast, without_autocast
from cpns.engine.models.prompts import Prompted, Prompts
from cpns.engine.models.vit import FrozenViT
from cpns.pipelines.scenario import Task


class PromptPool(Prompts):
    """Prompts with a key each. Those whose keys are nearest an image's query join its tokens."""

    def __init__(self, vit: FrozenViT, settings: L2pSettings) -> None:
        super().__init__(vit)
        self.top_k = settings.top_k
        # The authors add the class token's position to every prompt, which only moves its starting value.
        prompts = torch.empty(settings.pool_size, settings.length, vit.width).uniform_(-1, 1)
        self.prompts = nn.Parameter(prompts + vit.class_position())
        self.keys = nn.Parameter(torch.empty(settings.pool_size, vit.width).uniform_(-1, 1))

    def nearest(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines [B, top_k] of each query's nearest keys, and their indices."""
        with without_autocast(queries):
            return (l2_normalize(queries) @ l2_normalize(self.keys).T).topk(self.top_k)

    def features(self, queries: Tensor, tokens: Tensor) -> Tensor:
        _, indices = self.nearest(queries)
        pool = upcast(self.prompts)
        # A product, since the gradient of indexing adds up a prompt's uses in any order.
        one_hot = (indices[:, :, None] == torch.arange(len(pool), device=pool.device)).to(pool.dtype)
        with without_autocast(pool):
            chosen = (one_hot @ pool.flatten(1)).unflatten(2, pool.shape[1:]).flatten(1, 2)
        return self.vit(tokens, prompts=chosen)


class L2p(Method):
    keeps_exemplars, needs_rival_classes = False, True
    Settings = L2pSettings
    settings: L2pSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.recipe = recipe
        self.pool = PromptPool(FrozenViT(recipe.new_extractor(native_pooling=True)), self.settings)
        self.extractor = Prompted(self.pool)
        self.query = self.extractor.query()

    def grow(self, task: Task) -> None:
        head = nn.Linear(self.extractor.width, task.num_seen)
        nn.init.trunc_normal_(head.weight, std=0.02)
        nn.init.zeros_(head.bias)
        self.head: nn.Linear = inherit(head, self.head) if task.index else head

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"l2p": (self.settings.top_k, self.settings.key_weight)}

    def stages(self, task: Task) -> list[Stage]:
        # The loss does not read the old classes' rows of the head, so weight decay would erase them.
        schedule = replace(self.recipe.schedule(task), weight_decay=0)
        groups = [Group([self.extractor, self.head], schedule)]
        return [Stage("train", schedule.epochs, groups, partial(self._losses, task), data="new")]

    def _losses(self, task: Task, batch: Batch) -> Losses:
        features = batch.features(self.extractor)
        logits = self.head(features)
        cosines, _ = self.pool.nearest(batch.features(self.query))
        terms = {
            "classification": batch.cross_entropy(logits[:, task.num_old :], batch.labels - task.num_old),
            "key_distance": batch.mean((1 - cosines).sum(1)),
        }
        return Losses(terms, {"key_distance": self.settings.key_weight}, features=features, logits=logits)

    def classifier(self) -> Classifier:
        return Classifier([self.extractor], self.head)
