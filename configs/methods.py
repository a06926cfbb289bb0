"""The methods and plug-ins that `method=` and `plugin=` choose from, and their settings.

To add one, write its class in `engine/methods/` or `engine/plugins/`, declare its settings here if it has
any, and give it an entry in `METHODS` or `PLUGINS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from omegaconf import MISSING

from cpns.configs.about import About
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


class Entry(NamedTuple):
    """Describes one method or plug-in without importing it."""

    target: str  # its class, as a module of `engine/methods/` or `engine/plugins/` and a name
    settings: type[MethodSettings] = MethodSettings  # the same as that class's `Settings`
    plugins: tuple[str, ...] = ()  # the plug-ins that a method can host
    own_pairings: tuple[str, ...] = ()  # those of them that no paper puts on this method
    defaults: Mapping[str, Any] = {}  # the shared settings that choosing it changes
    ignores: Mapping[str, str] = {}  # the shared settings that have no effect on it, and why
    reconstructed: bool = False  # built without its paper's code or full description, which results then say
    weights: str = "random"  # what its published presets start from: "random" or "pretrained"
    about: About = About()


_STRONG = {"augment": {"strong": True}}
_NO_MEMORY = {"memory": "keeps no exemplars"}
_VIEWS = [f"augment.{name}" for name in ("flip", "brightness", "strong", "min_area", "padding", "fill")]
_FROZEN = (
    _NO_MEMORY
    | dict.fromkeys(("train", "eval.every", *_VIEWS), "takes no step")
    | dict.fromkeys(("run.keep_images", "run.held_out_per_class"), "stores no picture")
)
_SOLVED_LAST = {"eval.every": "has no head until its stage has ended"}
_ADAPTED_ONCE = (
    {key: why for key, why in _FROZEN.items() if why != "takes no step"}
    | _SOLVED_LAST
    | {"train.later": "takes steps in the first task only"}
)
_PROMPTED = _NO_MEMORY | {f"train.{task}.weight_decay": "decays no weight" for task in ("first", "later")}

METHODS = {
    "aper": Entry(
        "aper.Aper",
        AperSettings,
        ignores=_ADAPTED_ONCE,
        weights="pretrained",
        about=About("APER", "adapters in the first task, then class means", "Zhou et al., 2024"),
    ),
    "bic": Entry(
        "bic.Bic",
        BicSettings,
        about=About("BiC", "distillation, then a fitted correction of the new logits", "Wu et al., 2019"),
    ),
    "coda_prompt": Entry(
        "coda_prompt.CodaPrompt",
        CodaPromptSettings,
        ignores=_PROMPTED,
        weights="pretrained",
        about=About("CODA-Prompt", "a weighted sum of prompts, with more in each task", "Smith et al., 2023"),
    ),
    "der": Entry(
        "der.Der",
        plugins=("cpns",),
        about=About("DER", "a new extractor for each task, beside the frozen ones", "Yan et al., 2021"),
    ),
    "der_adapter": Entry(
        "der_adapter.DerAdapter",
        AdapterSettings,
        plugins=("cpns",),
        weights="pretrained",
        about=About("DER-adapter", "DER with a ViT's adapters as each task's extractor"),
    ),
    "der_kd": Entry(
        "der_kd.DerKd",
        DerKdSettings,
        plugins=("cpns",),
        about=About("DER-KD", "DER whose head distils the previous head"),
    ),
    "ease": Entry(
        "ease.Ease",
        EaseSettings,
        ignores=_NO_MEMORY | _SOLVED_LAST,
        weights="pretrained",
        about=About("EASE", "adapters for each task, and class means in each", "Zhou et al., 2024"),
    ),
    "ewc": Entry(
        "ewc.Ewc",
        EwcSettings,
        ignores=_NO_MEMORY,
        about=About("EWC", "holds each weight by its Fisher information", "Kirkpatrick et al., 2017"),
    ),
    "finetune": Entry(
        "single.Finetune",
        ignores=_NO_MEMORY,
        about=About("Finetune", "no defence against forgetting: the lower bound"),
    ),
    "foster": Entry(
        "foster.Foster",
        FosterSettings,
        plugins=("cpns",),
        about=About("FOSTER", "boosts with a second extractor, then compresses", "Wang et al., 2022"),
    ),
    "icarl": Entry(
        "distilling.Icarl",
        LwfReplaySettings,
        plugins=("cafeboost",),
        about=About("iCaRL", "distillation, exemplars and the nearest mean", "Rebuffi et al., 2017"),
    ),
    "joint": Entry(
        "single.Joint",
        ignores=_NO_MEMORY,
        about=About("Joint", "trains on all images so far: the upper bound"),
    ),
    "l2p": Entry(
        "l2p.L2p",
        L2pSettings,
        ignores=_PROMPTED,
        weights="pretrained",
        about=About("L2P", "each image picks prompts from a learnt pool", "Wang et al., 2022"),
    ),
    "lucir": Entry(
        "lucir.Lucir",
        LucirSettings,
        plugins=("cafeboost", "cscct", "cwd", "geodl"),
        about=About("LUCIR", "a cosine head, feature distillation and a margin", "Hou et al., 2019"),
    ),
    "lwf": Entry(
        "distilling.Lwf",
        LwfSettings,
        ignores=_NO_MEMORY,
        about=About("LwF", "distillation without exemplars", "Li and Hoiem, 2016"),
    ),
    "lwf_replay": Entry(
        "distilling.LwfReplay",
        LwfReplaySettings,
        about=About("LwF-replay", "distillation with exemplars", "Li and Hoiem, 2016"),
    ),
    "memo": Entry(
        "memo.Memo",
        MemoSettings,
        plugins=("cpns",),
        own_pairings=("cpns",),
        about=About("MEMO", "a new last block for each task, on shared blocks", "Zhou et al., 2023"),
    ),
    "ncm": Entry(
        "closed_form.ClassMeans",
        ClosedFormSettings,
        ignores=_FROZEN,
        weights="pretrained",
        about=About("NCM", "the nearest class mean of frozen features", "McDonnell et al., 2023"),
    ),
    "podnet": Entry(
        "podnet.PodNet",
        PodNetSettings,
        about=About("PODNet", "distils pooled inner maps, under a head of proxies", "Douillard et al., 2020"),
    ),
    "ranpac": Entry(
        "closed_form.RanPac",
        RanPacSettings,
        ignores=_FROZEN,
        weights="pretrained",
        about=About("RanPAC", "ridge on randomly projected frozen features", "McDonnell et al., 2023"),
    ),
    "ranpac_adapter": Entry(
        "aper.RanPacAdapter",
        RanPacAdapterSettings,
        ignores=_ADAPTED_ONCE,
        weights="pretrained",
        about=About(
            "RanPAC-adapter", "adapters in the first task, then RanPAC's head", "McDonnell et al., 2023"
        ),
    ),
    "ridge": Entry(
        "closed_form.RidgeRegression",
        RidgeSettings,
        ignores=_FROZEN,
        weights="pretrained",
        about=About("Ridge", "ridge regression on frozen features", "McDonnell et al., 2023"),
    ),
    "simplecil": Entry(
        "closed_form.SimpleCil",
        SimpleCilSettings,
        ignores=_FROZEN,
        weights="pretrained",
        about=About("SimpleCIL", "the cosine with class means of frozen features", "Zhou et al., 2023"),
    ),
    "tagfex": Entry(
        "tagfex.TagFex",
        TagFexSettings,
        plugins=("cpns",),
        defaults=_STRONG,
        about=About("TagFex", "DER with a task-agnostic extractor", "Zheng et al., 2025"),
    ),
    "tagfex_p": Entry(
        "tagfex_p.PrunedTagFex",
        PrunedTagFexSettings,
        plugins=("cpns",),
        defaults=_STRONG,
        reconstructed=True,
        about=About("TagFex-P", "TagFex with pruned extractors", "Zheng et al., 2025"),
    ),
}
PLUGINS = {
    "cafeboost": Entry(
        "cafeboost.CafeBoost",
        CafeBoostSettings,
        reconstructed=True,
        about=About("CafeBoost", "debiases features by each task's mean", "Qiu et al., 2023"),
    ),
    "cpns": Entry(
        "cpns.Cpns",
        CpnsSettings,
        about=About("CPNS", "asks new features to be necessary and sufficient", "Zhang et al., 2026"),
    ),
    "cscct": Entry(
        "cscct.Cscct",
        CscctSettings,
        about=About("CSCCT", "cross-space clustering and controlled transfer", "Ashok et al., 2022"),
    ),
    "cwd": Entry(
        "cwd.Cwd",
        CwdSettings,
        about=About("CwD", "decorrelates each class's features in the first task", "Shi et al., 2022"),
    ),
    "geodl": Entry(
        "geodl.GeoDl",
        GeoDlSettings,
        about=About("GeoDL", "distils along a geodesic between subspaces", "Simon et al., 2021"),
    ),
}
ENTRIES = {"method": METHODS, "plugin": PLUGINS}


def default_settings(group: str) -> dict[str, MethodSettings]:
    """Return the default settings of each choice of the group "method" or "plugin"."""
    choices = {
        name: entry.settings(name, f"cpns.engine.{group}s.{entry.target}")
        for name, entry in ENTRIES[group].items()
    }
    choices["custom"] = CustomSettings()
    if group == "plugin":
        choices["none"] = MethodSettings()
    return choices


def check_pair(method: str, plugin: str) -> None:
    """Raise a UserError if the method cannot host the plug-in. A user's class is checked when it is built."""
    if method in METHODS and plugin in PLUGINS and plugin not in METHODS[method].plugins:
        hosts = ", ".join(name for name, entry in METHODS.items() if plugin in entry.plugins)
        raise UserError(
            f"plugin={plugin} does not go with method={method}. It needs method={hosts}; "
            f"method={method} takes plugin={', '.join(['none', *METHODS[method].plugins])}."
        )
