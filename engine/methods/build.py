"""Builds a method from the settings. Its initial weights follow from the seed and the task."""

from dataclasses import dataclass, fields
from typing import Any

import torch

from cpns.configs.errors import UserError
from cpns.configs.fields import check_literals
from cpns.configs.schema import Config
from cpns.configs.targets import instantiate
from cpns.engine.methods.base import Method, Recipe
from cpns.engine.models.backbones import Extractor, build_extractor
from cpns.engine.models.heads import linear
from cpns.pipelines.sampler import Stream, generator
from cpns.pipelines.scenario import Task


def seed_weights(seed: int, *position: int) -> None:
    """Seed the CPU's generator, from which modules are drawn, so they start alike on every rank."""
    torch.default_generator.manual_seed(int(generator(seed, Stream.WEIGHTS, *position).integers(2**63)))


def grow(method: Method, task: Task, seed: int) -> None:
    seed_weights(seed, task.index)
    method.grow(task)


def regrow(method: Method, tasks: list[Task], seed: int) -> None:
    """Give a fresh method the shape that it had after these tasks, ready for a checkpoint's weights."""
    for task in tasks:
        grow(method, task, seed)
        method.finish(task)


@dataclass
class ExtractorMaker:
    config: Config
    fetch_weights: bool = False  # not while a checkpoint is about to replace them

    def __call__(self, native_pooling: bool = False) -> Extractor:
        config = self.config
        return build_extractor(config.model, config.data.image_size, self.fetch_weights, native_pooling)


def make_method(config: Config, new_extractor: ExtractorMaker | None = None) -> Method:
    seed_weights(config.seed)
    new_linear = linear if config.model.init == "published" else torch.nn.Linear
    recipe = Recipe(
        new_extractor or ExtractorMaker(config),
        new_linear,
        config.train.first,
        config.train.later,
        corrects_bias=config.train.rebalance == "published",
    )
    method = _build("method", config.method, recipe)
    if config.plugin._target_:
        method = _build("plugin", config.plugin, method)
    check_literals(method, Method)
    if method.rule == "nme" and not method.keeps_exemplars:
        raise UserError(f"{type(method).__name__}.rule is 'nme', which needs exemplars, and it keeps none.")
    if config.bank.views and not method.accepts_bank:
        raise UserError(
            f"method={config.method.name} cannot use the feature bank: it has no frozen extractors, or its "
            "loss needs their features of the very same view. Set bank.views=0."
        )
    return method


def _build(group: str, component: Any, first_argument: Any) -> Method:
    settings = {field.name: getattr(component, field.name) for field in fields(component)}
    del settings["name"]
    target = settings.pop("_target_")
    settings |= settings.pop("options", {})
    return instantiate(group, target, Method, first_argument, **settings)
