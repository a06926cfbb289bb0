"""The types of the methods' and plug-ins' own settings, and which plug-in suits which method."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from cpns.configs.schema import Schedule


@dataclass
class Component:
    """A method or a plug-in. Its further fields are passed to the `_target_` class as keywords."""

    name: str = MISSING
    _target_: str | None = None


@dataclass
class TagFexConfig(Component):
    aux_weight: float = MISSING
    predictive_weight: float = MISSING
    contrastive_temperature: float = MISSING
    transfer_temperature: float = MISSING
    interpolation: float = MISSING
    attention_heads: int = MISSING
    projector_ratios: list[int] = MISSING


@dataclass
class CpnsConfig(Component):
    lam: float = MISSING
    gamma: float = MISSING
    beta: float = MISSING
    surrogate: str = MISSING
    hold_delta: bool = MISSING
    distance: str = MISSING
    objective: str = MISSING
    intra: bool = MISSING
    intra_replay: bool = MISSING
    inter: bool = MISSING
    staged: bool = MISSING
    intra_epochs: int = MISSING
    joint_epochs: int | None = None
    projector: Schedule = field(default_factory=Schedule)
    projector_joint_lr: float = MISSING


@dataclass
class PrunedTagFexConfig(TagFexConfig):
    prune_rate: float = MISSING


@dataclass
class FosterConfig(Component):
    alignment_betas: list[float] = MISSING
    compression_beta: float = MISSING
    compression_epochs: int = MISSING
    temperature: float = MISSING


@dataclass
class DistillingConfig(Component):
    temperature: float = MISSING
    distillation_weight: float = MISSING


@dataclass
class BicConfig(Component):
    temperature: float = MISSING
    reserved_share: float = MISSING
    shift_weight: float = MISSING
    correction: Schedule = field(default_factory=Schedule)


@dataclass
class LucirConfig(Component):
    less_forget_weight: float = MISSING
    ranking_weight: float = MISSING
    margin: float = MISSING
    hard_negatives: int = MISSING


@dataclass
class GeoDlConfig(Component):
    weight: float = MISSING
    form: str = MISSING
    replace_less_forget: bool = MISSING


@dataclass
class CwdConfig(Component):
    weight: float = MISSING


@dataclass
class CscctConfig(Component):
    clustering_weight: float = MISSING
    transfer_weight: float = MISSING
    temperature: float = MISSING


@dataclass
class CafeBoostConfig(Component):
    module: bool = MISSING
    backbone_lr_ratio: float = MISSING
    attention: bool = MISSING
    uniform_prior: bool = MISSING
    debias_every_task: bool = MISSING
    less_forget_on_backbone: bool = MISSING


@dataclass
class CustomConfig(Component):
    """A class from outside the package. The entries of `options` are its keywords."""

    options: dict[str, Any] = field(default_factory=dict)


METHODS: dict[str, type[Component]] = {
    "der": Component,
    "foster": FosterConfig,
    "tagfex": TagFexConfig,
    "tagfex_p": PrunedTagFexConfig,
    "finetune": Component,
    "lwf": DistillingConfig,
    "lwf_replay": DistillingConfig,
    "icarl": DistillingConfig,
    "bic": BicConfig,
    "lucir": LucirConfig,
}
PLUGINS: dict[str, type[Component]] = {
    "none": Component,
    "cpns": CpnsConfig,
    "cafeboost": CafeBoostConfig,
    "geodl": GeoDlConfig,
    "cwd": CwdConfig,
    "cscct": CscctConfig,
}
SCHEMAS = {**METHODS, **PLUGINS, "custom": CustomConfig}
EXPANDING = ["der", "foster", "tagfex", "tagfex_p"]
HOSTS = {
    "none": list(METHODS),
    "cpns": EXPANDING,
    "cafeboost": ["icarl", "lucir"],
    "geodl": ["lucir"],
    "cwd": ["lucir"],
    "cscct": ["lucir"],
}
# No code, and no full description, was available for these.
RECONSTRUCTED = ("tagfex_p", "cafeboost")
