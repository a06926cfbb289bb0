"""The settings of each method and plug-in: the keys of `method.*` and `plugin.*`."""

from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from cpns.configs.errors import UserError
from cpns.configs.fields import BELOW_ONE, NOT_NEGATIVE, POSITIVE, Settings, at_most, one_of, setting
from cpns.configs.schema import Schedule


@dataclass
class MethodSettings(Settings):
    """The base of `method.*` and `plugin.*`. Further fields become keywords of the `_target_` class."""

    name: str = "none"
    _target_: str | None = None


@dataclass
class CustomSettings(MethodSettings):
    """Names a class from outside the package. The entries of `options` are its keywords."""

    name: str = "custom"
    _target_: str | None = MISSING
    options: dict[str, Any] = setting({})


@dataclass
class FosterSettings(MethodSettings):
    alignment_betas: list[float] = setting([0.96], BELOW_ONE)  # from the second task on; the last repeats
    compression_beta: float = setting(0.97, BELOW_ONE)
    compression_epochs: int = setting("${train.later.epochs}", POSITIVE, follows="train.later.epochs")
    temperature: float = setting(2.0, POSITIVE)

    def check(self) -> None:
        if not self.alignment_betas:
            raise UserError("method.alignment_betas needs at least one entry.")


@dataclass
class TagFexSettings(MethodSettings):
    aux_weight: float = setting(2.0, NOT_NEGATIVE)
    predictive_weight: float = setting(2.0, NOT_NEGATIVE)
    contrastive_temperature: float = setting(0.2, POSITIVE)
    transfer_temperature: float = setting(2.0, POSITIVE)
    interpolation: float = setting(0.95, NOT_NEGATIVE, at_most(1))
    attention_heads: int = setting(8, POSITIVE)
    projector_ratios: list[int] = setting([4, 2], POSITIVE, at_most(64))  # hidden and output width over d

    def check(self) -> None:
        if len(self.projector_ratios) != 2:
            raise UserError("method.projector_ratios needs two entries: the hidden and the output width.")


@dataclass
class PrunedTagFexSettings(TagFexSettings):
    prune_rate: float = setting(0.83, BELOW_ONE)


@dataclass
class DistillingSettings(MethodSettings):
    temperature: float = setting(2.0, POSITIVE)


@dataclass
class LwfReplaySettings(DistillingSettings):
    distillation_weight: float = setting(1.0, NOT_NEGATIVE)  # β·T² with β = 0.25


@dataclass
class LwfSettings(LwfReplaySettings):
    distillation_weight: float = setting(3.0, NOT_NEGATIVE)


@dataclass
class DerKdSettings(LwfReplaySettings):
    distillation_weight: float = setting(2.0, NOT_NEGATIVE)


@dataclass
class BicSettings(DistillingSettings):
    reserved_share: float = setting(0.1, POSITIVE, BELOW_ONE)
    shift_weight: float = setting(0.05, NOT_NEGATIVE)
    correction: Schedule = setting(Schedule(epochs=200, lr=0.1, weight_decay=0, decay="constant"))


@dataclass
class LucirSettings(MethodSettings):
    less_forget_weight: float = setting(5.0, NOT_NEGATIVE)
    ranking_weight: float = setting(1.0, NOT_NEGATIVE)
    margin: float = setting(0.5, NOT_NEGATIVE)
    hard_negatives: int = setting(2, POSITIVE)


@dataclass
class MemoSettings(MethodSettings):
    train_trunk: bool = True  # false freezes the shared blocks after the first task


@dataclass
class PodNetSettings(MethodSettings):
    spatial_weight: float = setting(5.0, NOT_NEGATIVE)
    flat_weight: float = setting(1.0, NOT_NEGATIVE)
    proxies: int = setting(10, POSITIVE, at_most(1000))  # of each class
    balanced_epochs: int = setting(20, POSITIVE, follows="train.later.epochs")
    balanced_lr: float = setting(0.005, POSITIVE)


@dataclass
class EwcSettings(MethodSettings):
    weight: float = setting(1000.0, NOT_NEGATIVE)
    max_importance: float = setting(1e-4, POSITIVE)  # caps each task's Fisher information


@dataclass
class ClosedFormSettings(MethodSettings):
    normalize: bool = True  # the head is solved from features of unit length


@dataclass
class SimpleCilSettings(ClosedFormSettings):
    normalize: bool = False


@dataclass
class RidgeSettings(ClosedFormSettings):
    lam: float | None = setting(None, POSITIVE)  # null: chosen on the training images
    lam_search: str = setting("leave_one_out", one_of("leave_one_out", "holdout"))
    balanced: bool = True  # every class weighs the same

    def unused(self) -> dict[str, str]:
        return {"lam_search": "method.lam is set"} if self.lam else {}


@dataclass
class RanPacSettings(RidgeSettings):
    columns: int = setting(6000, POSITIVE, at_most(30_000))


@dataclass
class AdapterSettings(MethodSettings):
    bottleneck: int = setting(64, POSITIVE, at_most(16_384))
    dropout: float = setting(0.1, BELOW_ONE)


@dataclass
class AperSettings(AdapterSettings, SimpleCilSettings):
    pass


@dataclass
class RanPacAdapterSettings(AdapterSettings, RanPacSettings):
    pass


@dataclass
class EaseSettings(AdapterSettings):
    alpha: float = setting(0.1, NOT_NEGATIVE)  # what the other tasks' subspaces count together


@dataclass
class L2pSettings(MethodSettings):
    pool_size: int = setting(10, POSITIVE, at_most(10_000))
    length: int = setting(5, POSITIVE, at_most(1000))  # the tokens of one prompt
    top_k: int = setting(5, POSITIVE)  # the prompts that an image takes
    key_weight: float = setting(0.1, NOT_NEGATIVE)

    def check(self) -> None:
        if self.top_k > self.pool_size:
            raise UserError(f"method.top_k is {self.top_k}, and method.pool_size only {self.pool_size}.")


@dataclass
class CodaPromptSettings(MethodSettings):
    components: int = setting(10, POSITIVE)  # that each task adds
    length: int = setting(8, POSITIVE, at_most(1000))  # a prompt's keys and values together
    blocks: int = setting(5, POSITIVE)  # the first so many get a prompt
    orthogonality_weight: float = setting(0.0, NOT_NEGATIVE)

    def check(self) -> None:
        if self.length % 2:
            raise UserError("method.length must be even: a prompt has as many keys as values.")


@dataclass
class CpnsSettings(MethodSettings):
    lam: float = setting(2.0, NOT_NEGATIVE)
    gamma: float = setting(1.0, NOT_NEGATIVE)
    beta: float = setting(0.05, NOT_NEGATIVE)
    surrogate: str = setting("probability", one_of("probability", "log"))
    hold_delta: bool = True
    distance: str = setting("kl", one_of("kl", "mse", "cross_entropy", "wasserstein"))
    objective: str = setting("default", one_of("default", "literal"))
    epsilon: float | None = setting(None, POSITIVE)
    intra: bool = True
    intra_replay: bool = True
    inter: bool = True
    staged: bool = True
    intra_epochs: int = setting(100, POSITIVE, follows="train.later.epochs")
    joint_epochs: int | None = setting(None, POSITIVE, follows="train.later.epochs")
    projector: Schedule = setting(
        Schedule(
            epochs=3, lr=1e-2, weight_decay=1e-5, decay="cosine_by_step", optimizer="adam", momentum=0.95
        )
    )
    projector_joint_lr: float = setting(1e-3, POSITIVE)

    def check(self) -> None:
        if self.epsilon and self.distance != "kl":
            raise UserError("plugin.epsilon bounds a KL divergence, so it needs plugin.distance=kl.")

    def unused(self) -> dict[str, str]:
        unused: dict[str, str] = {}
        if not self.staged:
            unused |= dict.fromkeys(("intra_epochs", "intra_replay"), "plugin.staged is false")
        if not self.inter:
            unused |= dict.fromkeys(("projector", "projector_joint_lr"), "plugin.inter is false")
        if self.epsilon:
            unused |= dict.fromkeys(("beta", "gamma", "hold_delta"), "plugin.epsilon is set")
        return unused


@dataclass
class CafeBoostSettings(MethodSettings):
    module: bool = True  # without it this is the control: the plain host, with the slower backbone
    backbone_lr_ratio: float = setting(0.1, POSITIVE)
    condition_on_task: bool = True
    attention: bool = True
    uniform_prior: bool = False
    debias_every_task: bool = False
    less_forget_on_backbone: bool = False


@dataclass
class CscctSettings(MethodSettings):
    clustering_weight: float = setting(3.0, NOT_NEGATIVE)
    transfer_weight: float = setting(1.5, NOT_NEGATIVE)
    temperature: float = setting(2.0, POSITIVE)


@dataclass
class CwdSettings(MethodSettings):
    weight: float = setting(0.5, NOT_NEGATIVE)


@dataclass
class GeoDlSettings(MethodSettings):
    weight: float = setting(1.0, NOT_NEGATIVE)
    form: str = setting("cosine", one_of("cosine", "quadratic"))
    replace_less_forget: bool = True
