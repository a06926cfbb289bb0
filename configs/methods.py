"""The methods and plug-ins that `method=` and `plugin=` choose from.

To add one, write its class in `engine/methods/` or `engine/plugins/`, declare its settings in
`method_settings.py` if it has any, and give it an entry in `METHODS` or `PLUGINS`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cpns.configs.about import About
from cpns.configs.errors import UserError
from cpns.configs.method_settings import (
    AdapterSettings,
    AperSettings,
    BicSettings,
    CafeBoostSettings,
    ClosedFormSettings,
    CodaPromptSettings,
    CpnsSettings,
    CscctSettings,
    CustomSettings,
    CwdSettings,
    DerKdSettings,
    EaseSettings,
    EwcSettings,
    FosterSettings,
    GeoDlSettings,
    L2pSettings,
    LucirSettings,
    LwfReplaySettings,
    LwfSettings,
    MemoSettings,
    MethodSettings,
    PodNetSettings,
    PrunedTagFexSettings,
    RanPacAdapterSettings,
    RanPacSettings,
    RidgeSettings,
    SimpleCilSettings,
    TagFexSettings,
)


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
