"""What a schema's types cannot say: the choices and ranges of settings."""

import math
from fnmatch import fnmatchcase
from typing import Any

from cpns.configs.components import HOSTS
from cpns.configs.schema import MOST_STEPS_AHEAD, TIMM_PREFIX, Config
from cpns.pipelines.errors import UserError

_CHOICES: dict[str, tuple[Any, ...]] = {
    "data.loader": ("auto", "resident", "dali", "torchvision"),
    "train.rebalance": ("published", "prior", "none"),
    "model.init": ("published", "pytorch"),
    "model.stem": ("small", "standard", "fine"),
    "*.*.decay": ("step", "cosine", "cosine_by_step", "constant"),
    "*.*.optimizer": ("sgd", "adam"),
    "runtime.device": ("auto", "cpu", "cuda"),
    "runtime.precision": ("auto", "fp32", "bf16", "fp16"),
    "runtime.compile": ("auto", True, False),
    "runtime.cuda_graph": ("auto", True, False),
    "runtime.kernels": ("auto", "triton", "torch"),
    "runtime.optimizer": ("fused", "apex", "plain"),
    "plugin.surrogate": ("probability", "log"),
    "plugin.distance": ("kl", "mse", "cross_entropy", "wasserstein"),
    "plugin.form": ("cosine", "quadratic"),
    "plugin.objective": ("default", "literal"),
}
_POSITIVE = (
    *(
        "*epochs",
        "*lr",
        "*temperature",
        "*.batch_size",
        "eval.every",
        "run.log_every",
        "bank.renew_every",
        "data.image_size",
        "bank.max_gb",
    ),
    *("scenario.base", "scenario.increment", "scenario.max_tasks", "model.widths", "model.strides"),
    *("train.epoch_scale", "train.max_steps", "train.clip_norm"),
    *("method.attention_heads", "method.projector_ratios", "method.hard_negatives"),
    *("method.reserved_share", "plugin.backbone_lr_ratio", "run.held_out_per_class"),
)
_NOT_NEGATIVE = (
    *("*seed", "*.weight_decay", "*.milestones", "*_weight", "memory.*", "data.workers", "bank.views"),
    *("train.min_*", "run.profile_steps", "plugin.lam", "plugin.gamma", "plugin.beta"),
    *("plugin.weight", "method.margin", "run.save_every", "runtime.frozen_streams"),
)
_BELOW_ONE = (
    *("data.validation", "*.momentum", "method.prune_rate", "method.reserved_share"),
    *("method.alignment_betas", "method.compression_beta"),
)
_BACKBONES = ("resnet18", "resnet32", "convnet")


def check_config(config: Config, settings: dict[str, Any]) -> None:
    """`settings` is `config` by dotted name."""
    _check_pair(config.method.name, config.plugin.name)
    if config.model.backbone not in _BACKBONES and not config.model.backbone.startswith(TIMM_PREFIX):
        raise UserError(
            f"model.backbone is {config.model.backbone!r}, and must be {', '.join(_BACKBONES)} or timm/NAME."
        )
    if settings.get("method.alignment_betas") == []:
        raise UserError("method.alignment_betas needs at least one entry.")
    increment = config.scenario.increment
    sizes = increment if isinstance(increment, list) else [increment]
    if not sizes or any(type(size) is not int for size in sizes):
        raise UserError(f"scenario.increment is {increment!r}. Give a whole number, or a list like [5,1,3].")
    ahead = config.runtime.steps_ahead
    if ahead != "auto" and not (type(ahead) is int and 0 <= ahead <= MOST_STEPS_AHEAD):
        raise UserError(
            f"runtime.steps_ahead is {ahead!r}, and must be auto or from 0 to {MOST_STEPS_AHEAD}."
        )
    for key, value in settings.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None and ".options." not in key and (wanted := _unmet_rule(key, item)):
                raise UserError(f"{key} is {value!r}, and must be {wanted}.")
    if (config.memory.total is None) == (config.memory.per_class is None):
        raise UserError("Set exactly one of memory.total and memory.per_class.")
    if not config.model.widths or len(config.model.widths) != len(config.model.strides):
        raise UserError("model.widths and model.strides need one entry each for every layer.")


def _check_pair(method: str, plugin: str) -> None:
    if "custom" not in (method, plugin) and method not in HOSTS[plugin]:
        fitting = ", ".join(name for name, hosts in HOSTS.items() if method in hosts)
        raise UserError(
            f"plugin={plugin} does not go with method={method}. It needs method={', '.join(HOSTS[plugin])}; "
            f"method={method} takes plugin={fitting}."
        )


def _unmet_rule(key: str, value: Any) -> str | None:
    def among(*patterns: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in patterns)

    for pattern, choices in _CHOICES.items():
        if among(pattern) and value not in choices:
            return "one of " + ", ".join(str(choice).lower() for choice in choices)
    if isinstance(value, float) and not math.isfinite(value):
        return "finite"
    if among(*_POSITIVE) and value <= 0:
        return "above 0"
    if among(*_NOT_NEGATIVE) and value < 0:
        return "0 or more"
    if among(*_BELOW_ONE) and not 0 <= value < 1:
        return "at least 0 and below 1"
    return None
