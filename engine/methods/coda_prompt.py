"""CODA-Prompt (Smith et al., 2023), as the authors' revised code and LAMDA-PILOT run it.

There a task's components start orthogonal to the old ones, and the paper's penalty for that has the weight 0.
Shapes: B images, M components, L the prompts' length, d the tokens' width.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from cpns.configs.errors import UserError
from cpns.configs.method_settings import CodaPromptSettings
from cpns.engine.methods.base import Group, Losses, Method, Recipe, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.models.heads import Classifier, inherit
from cpns.engine.models.numerics import l2_normalize, upcast, without_autocast
from cpns.engine.models.prompts import Prompted, Prompts
from cpns.engine.models.vit import FrozenViT
from cpns.pipelines.scenario import Task


class GrowingRows(nn.Module):
    """A matrix for each block, [blocks, M, width], of which only the newest task's rows learn."""

    buffers_are_weights = True  # for `Classifier.size`
    old: Tensor

    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        self.register_buffer("old", torch.empty(blocks, 0, width))
        self.new = nn.Parameter(torch.empty(blocks, 0, width))

    def forward(self) -> Tensor:
        return upcast(torch.cat([self.old, self.new], dim=1))

    def grow(self, count: int) -> None:
        """Fix the rows so far, and add random ones of unit length that are orthogonal to all others."""
        self.old = self().detach()
        blocks, rows, width = self.old.shape
        latest = self.old[:, max(0, rows + count - width) :].cpu()  # no more than `width` can be orthogonal
        basis, _ = torch.linalg.qr(torch.cat([latest, torch.randn(blocks, count, width)], dim=1).mT)
        self.new = nn.Parameter(basis.mT[:, -count:].contiguous().to(self.old))


class Components(Prompts):
    """Prompt components. An image's prompt is their sum, weighted by how its query matches their keys."""

    def __init__(self, vit: FrozenViT, settings: CodaPromptSettings) -> None:
        super().__init__(vit)
        self.keys, self.attention = (GrowingRows(settings.blocks, vit.width) for _ in range(2))
        self.prompts = GrowingRows(settings.blocks, settings.length * vit.width)

    def matrices(self) -> list[GrowingRows]:
        return [self.keys, self.attention, self.prompts]

    def features(self, queries: Tensor, tokens: Tensor) -> Tensor:
        with without_autocast(queries):
            attended = l2_normalize(upcast(queries)[:, None] * self.attention()[:, None])  # [blocks, B, M, d]
            weights = (attended * l2_normalize(self.keys())[:, None]).sum(3)
            prompts = weights @ self.prompts()  # [blocks, B, L · d]
        # A prompt's first half are further keys of the block's attention, and its second half their values.
        return self.vit(tokens, prefixes=prompts.unflatten(2, (2, -1, self.vit.width)).unbind())


class CodaPrompt(Method):
    keeps_exemplars, needs_rival_classes = False, True
    Settings = CodaPromptSettings
    settings: CodaPromptSettings

    def __init__(self, recipe: Recipe, **settings: Any) -> None:
        super().__init__(**settings)
        self.recipe, vit = recipe, FrozenViT(recipe.new_extractor(native_pooling=True))
        for name, most in (("blocks", vit.depth), ("components", vit.width)):
            if getattr(self.settings, name) > most:
                raise UserError(f"With this backbone, method.{name} can be at most {most}.")
        self.extractor = Prompted(Components(vit, self.settings))

    @property
    def components(self) -> Components:
        return cast(Components, self.extractor.top)

    def grow(self, task: Task) -> None:
        for matrix in self.components.matrices():
            matrix.grow(self.settings.components)
        head = nn.Linear(self.extractor.width, task.num_seen)
        self.head: nn.Linear = inherit(head, self.head) if task.index else head

    def first_task_signature(self) -> dict[str, Any] | None:
        return {"coda_prompt": self.settings.orthogonality_weight}

    def stages(self, task: Task) -> list[Stage]:
        # The loss does not read the old classes' rows of the head, so weight decay would erase them.
        schedule = replace(self.recipe.schedule(task), weight_decay=0)
        groups = [Group([self.extractor, self.head], schedule)]
        return [Stage("train", schedule.epochs, groups, partial(self._losses, task), data="new")]

    def _losses(self, task: Task, batch: Batch) -> Losses:
        features = batch.features(self.extractor)
        logits = self.head(features)
        own_classes = batch.cross_entropy(logits[:, task.num_old :], batch.labels - task.num_old)
        losses = Losses({"classification": own_classes}, features=features, logits=logits)
        if weight := self.settings.orthogonality_weight:
            penalties = [_orthogonality_penalty(matrix()) for matrix in self.components.matrices()]
            losses.terms["orthogonality"] = torch.stack(penalties).sum()
            losses.weights["orthogonality"] = weight
        return losses

    def classifier(self) -> Classifier:
        return Classifier([self.extractor], self.head)


def _orthogonality_penalty(rows: Tensor) -> Tensor:
    """Return the mean squared entry of R Rᵀ − I, summed over the blocks."""
    with without_autocast(rows):
        gram = rows @ rows.mT
    return (gram - torch.eye(gram.shape[1], device=rows.device)).square().mean((1, 2)).sum()
