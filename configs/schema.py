"""The settings that all methods share. The defaults are DER's, and docs/settings.md explains them."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, Self

from omegaconf import MISSING

from cpns.configs.errors import UserError
from cpns.configs.fields import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    Rule,
    Settings,
    at_most,
    flatten,
    one_of,
    setting,
)

TIMM_PREFIX = "timm/"
MOST_STEPS_AHEAD = 16  # a stop waits for the steps that are queued on a GPU, up to three times as many
_SIDE, _BATCH = at_most(4096), at_most(1_000_000)
_OUR_BACKBONES = ("resnet18", "resnet32", "resnet9", "convnet")
_BACKBONE = Rule(
    "resnet18, resnet32, resnet9, convnet, timm/NAME or custom",
    lambda name: name in (*_OUR_BACKBONES, "custom") or name.startswith(TIMM_PREFIX),
)
_SIZES = Rule("a whole number, or a list like [5,1,3]", lambda size: type(size) is int)
_AHEAD = Rule(
    f"auto or from 0 to {MOST_STEPS_AHEAD}", lambda steps: steps in ("auto", *range(MOST_STEPS_AHEAD + 1))
)


@dataclass
class Schedule(Settings):
    """An optimiser and the course of its learning rate."""

    epochs: int = setting(MISSING, POSITIVE)
    lr: float = setting(MISSING, POSITIVE)
    weight_decay: float = setting(MISSING, NOT_NEGATIVE)
    decay: str = setting("step", one_of("step", "cosine", "cosine_by_step", "quarter_cosine", "constant"))
    milestones: list[int] = setting([], NOT_NEGATIVE)
    optimizer: str = setting("sgd", one_of("sgd", "adam", "muon"))
    momentum: float = setting(0.9, BELOW_ONE)  # Adam's β₁

    def unused(self) -> dict[str, str]:
        return {} if self.decay == "step" else {"milestones": f"its decay is {self.decay}, not step"}

    def resized(self, epochs: int) -> Self:
        """Return this stretched to `epochs`. A milestone moves to the first epoch past its fraction."""
        milestones = [-(-milestone * epochs // self.epochs) for milestone in self.milestones]
        return replace(self, epochs=epochs, milestones=milestones)


@dataclass
class DataSettings(Settings):
    dataset: str = MISSING
    root: str | None = setting(None, mutable=True, path=True)
    loader: str = setting("auto", one_of("auto", "resident", "dali", "torchvision"), mutable=True)
    workers: int | None = setting(None, NOT_NEGATIVE, at_most(1024), mutable=True)
    image_size: int = setting(MISSING, POSITIVE, _SIDE)
    validation: float = setting(0.0, BELOW_ONE)
    # `auto` and null are settled when a run begins, and stay so: engine/runs/preprocessing.py.
    transparency: str = setting("auto", one_of("auto", "show", "drop"))
    bit_depth: int | None = setting(None, one_of(*range(8, 17)))
    # These choose where a folder or a table can be read in two ways. `legacy` is for runs that began before
    # there was a choice, and keeps their images and their split.
    layout: str = setting("auto", one_of("auto", "folders", "subfolders", "legacy"))
    file_column: str | None = setting(None, path=True)
    label_column: str | None = setting(None, path=True)
    image_folder: str | None = setting(None, path=True)  # relative to the table
    name: str | None = setting(None, mutable=True, path=True)  # null: the root's
    _target_: str | None = None  # a `CustomDataset`, and its keywords
    options: dict[str, Any] = setting({})

    @property
    def is_user_data(self) -> bool:
        """Whether the images are a user's, which are read as people see them, and not as papers did."""
        return self.dataset in ("folder", "custom")

    def check(self) -> None:
        if (self.dataset == "custom") != bool(self._target_) or (self.options and not self._target_):
            raise UserError("A dataset of your own needs data._target_=module.Class, and no other dataset=.")

    def unused(self) -> dict[str, str]:
        return {"workers": "data.loader=resident has none"} if self.loader == "resident" else {}


@dataclass
class AugmentSettings(Settings):
    """How views are made. The defaults suit photos, and a dataset may change them."""

    crop: str = setting("resized", one_of("pad", "resized"))
    padding: int = setting(0, NOT_NEGATIVE, _SIDE)
    fill: int = setting(0, NOT_NEGATIVE, at_most(255))
    min_area: float = setting(0.08, POSITIVE, at_most(1))
    interpolation: str = setting("bilinear", one_of("bilinear", "bicubic"))
    eval_crop: float = setting(0.875, Rule("from 0.25 to 1", lambda share: 0.25 <= share <= 1))
    whole_picture: bool = False  # stretch it to the square, where the papers cut out its centre
    flip: bool = True
    brightness: float = setting(63 / 255, NOT_NEGATIVE, at_most(1))
    strong: bool = False
    autoaugment: str = setting("imagenet", one_of("none", "cifar10", "imagenet"))
    cutout: int = setting(0, NOT_NEGATIVE, _SIDE)
    mean: list[float] | None = setting([0.485, 0.456, 0.406])  # null: a timm backbone's own
    std: list[float] | None = setting([0.229, 0.224, 0.225], POSITIVE)

    def check(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) != 3:
                raise UserError(f"augment.{name} is {values}, and must be three numbers.")

    def unused(self) -> dict[str, str]:
        of_the_other_crop = ["min_area", "eval_crop"] if self.crop == "pad" else ["padding", "fill"]
        weak = [] if self.strong else ["autoaugment", "cutout"]
        return (
            ({"eval_crop": "augment.whole_picture is true"} if self.whole_picture else {})
            | dict.fromkeys(of_the_other_crop, f"augment.crop is {self.crop}")
            | dict.fromkeys(weak, "augment.strong is false")
        )


@dataclass
class ScenarioSettings(Settings):
    base: int | None = setting(None, POSITIVE)
    increment: Any = setting(10, _SIZES, POSITIVE)  # int or list[int]; OmegaConf has no such union
    max_tasks: int | None = setting(None, POSITIVE, mutable=True)
    classes: list[str] | None = None
    order: str = setting("shuffled", path=True)
    order_seed: int = setting(1993, NOT_NEGATIVE, at_most(2**32 - 1))

    def check(self) -> None:
        if self.increment in ([], None):
            raise UserError(f"scenario.increment must be {_SIZES.wanted}.")

    def unused(self) -> dict[str, str]:
        if self.classes is not None:
            return dict.fromkeys(("order", "order_seed"), "scenario.classes gives the order")
        return {} if self.order == "shuffled" else {"order_seed": "scenario.order is not shuffled"}


@dataclass
class MemorySettings(Settings):
    total: int | None = setting(2000, NOT_NEGATIVE)
    per_class: int | None = setting(None, NOT_NEGATIVE)

    def check(self) -> None:
        if (self.total is None) == (self.per_class is None):
            raise UserError("Set exactly one of memory.total and memory.per_class.")


@dataclass
class ModelSettings(Settings):
    backbone: str = setting("resnet18", _BACKBONE)
    stem: str | None = setting(MISSING, one_of("small", "standard", "fine"))
    widths: list[int] | None = setting([32, 64, 64, 128, 128], POSITIVE, at_most(16_384))
    strides: list[int] | None = setting([2, 2, 1, 2, 1], POSITIVE, at_most(64))
    init: str = setting("published", one_of("published", "pytorch"))
    pretrained: bool = True
    # As JSON, for timm/local-dir: and timm/hf-hub:. A run fills it in, and then needs that source no more.
    architecture: str | None = setting(None, mutable=True)
    _target_: str | None = None  # a `Backbone`, and its keywords
    options: dict[str, Any] = setting({})

    def check(self) -> None:
        if self.backbone == "convnet" and not 0 < len(self.widths or ()) == len(self.strides or ()):
            raise UserError("model.widths and model.strides need one entry each for every layer.")
        if (self.backbone == "custom") != bool(self._target_) or (self.options and not self._target_):
            raise UserError(
                "A backbone of your own needs model._target_=module.Class, and no other model.backbone."
            )
        if self.backbone == "resnet18" and not self.stem:
            raise UserError("model.backbone=resnet18 needs a model.stem.")

    def unused(self) -> dict[str, str]:
        return dict.fromkeys(_blanks(self.backbone), f"model.backbone is {self.backbone}")


def _blanks(backbone: str) -> dict[str, Any]:
    """Return the settings that this backbone does not read, with the values that are recorded for them."""
    return (
        ({} if backbone == "convnet" else {"widths": None, "strides": None})
        | ({} if backbone == "resnet18" else {"stem": None})
        | ({} if backbone.startswith(TIMM_PREFIX) else {"pretrained": False})
    )


@dataclass
class TrainSettings(Settings):
    batch_size: int = setting(128, POSITIVE, _BATCH)
    first: Schedule = setting(Schedule(epochs=200, lr=0.1, weight_decay=5e-4, milestones=[60, 120, 170]))
    later: Schedule = setting(Schedule(epochs=170, lr=0.1, weight_decay=2e-4, milestones=[80, 120, 150]))
    rebalance: str = setting("published", one_of("published", "prior", "none"))
    prior_weight: float = setting(1.0, POSITIVE, at_most(100))
    min_tail: int = setting(0, NOT_NEGATIVE, _BATCH)
    clip_norm: float | None = setting(None, POSITIVE)
    epoch_scale: float = setting(1.0, POSITIVE, at_most(1_000_000))
    min_steps: int = setting(0, NOT_NEGATIVE)
    max_steps: int | None = setting(None, POSITIVE)

    def unused(self) -> dict[str, str]:
        return {} if self.rebalance == "prior" else {"prior_weight": "train.rebalance is not prior"}


@dataclass
class EvalSettings(Settings):
    batch_size: int = setting(128, POSITIVE, _BATCH, mutable=True)
    every: int | None = setting(None, POSITIVE, mutable=True)


@dataclass
class BankSettings(Settings):
    views: int = setting(0, NOT_NEGATIVE, at_most(10_000))
    renew_every: int = setting(20, POSITIVE)
    max_gb: float = setting(8.0, POSITIVE, mutable=True)

    def unused(self) -> dict[str, str]:
        return {} if self.views else dict.fromkeys(("renew_every", "max_gb"), "bank.views is 0")


@dataclass
class RuntimeSettings(Settings):
    """How the run is computed, which mostly changes rounding only. The defaults are `runtime=fast`."""

    device: str = setting("auto", one_of("auto", "cpu", "cuda"))
    precision: str = setting("auto", one_of("auto", "fp32", "bf16", "fp16"))
    channels_last: bool = True
    fold_batchnorm: bool = True
    compile: bool | str = setting("auto", one_of("auto", True, False))
    cuda_graph: bool | str = setting("auto", one_of("auto", True, False))
    fuse_frozen: bool = True
    frozen_streams: int = setting(2, NOT_NEGATIVE, at_most(1024))
    overlap_trained: bool = True
    steps_ahead: int | str = setting("auto", _AHEAD)
    kernels: str = setting("auto", one_of("auto", "triton", "torch"))
    optimizer: str = setting("fused", one_of("fused", "apex", "plain"))
    sync_batchnorm: bool = setting(False, mutable=False)  # it changes the function, not only its rounding
    cudnn_benchmark: bool = True
    reuse_cpu_memory: bool = True
    winograd: bool = True
    tune_timm: bool = True
    int16: bool = False


@dataclass
class RunSettings(Settings):
    dir: str | None = setting(None, path=True)  # null or `..._*`: found by engine/runs/lookup.py
    source: str | None = setting(None, path=True)  # the run that `cpns add` began this one from
    name: str | None = setting(None, path=True)  # of its row in a report
    keep_tasks: bool = False
    # The result is the same as if the run had trained those first tasks itself.
    start_from: str | None = setting(None, path=True)
    start_after: int = setting(1, POSITIVE)
    log_every: int = setting(50, POSITIVE)
    loggers: list[str] = setting([], one_of("wandb", "mlflow"))  # beside TensorBoard
    profile_steps: int = setting(0, NOT_NEGATIVE)
    save_every: float = setting(120.0, NOT_NEGATIVE)
    keep_images: bool | None = None  # null: only a run that holds pictures already
    held_out_per_class: int | None = setting(None, POSITIVE)  # null: as before, or 5; of a benchmark, 20

    def unused(self) -> dict[str, str]:
        return {} if self.start_from else {"start_after": "run.start_from is not set"}


@dataclass
class Config(Settings):
    seed: int = setting(1, NOT_NEGATIVE)
    data: DataSettings = setting(DataSettings())
    augment: AugmentSettings = setting(AugmentSettings())
    scenario: ScenarioSettings = setting(ScenarioSettings())
    memory: MemorySettings = setting(MemorySettings())
    model: ModelSettings = setting(ModelSettings())
    train: TrainSettings = setting(TrainSettings())
    eval: EvalSettings = setting(EvalSettings())
    bank: BankSettings = setting(BankSettings())
    runtime: RuntimeSettings = setting(RuntimeSettings(), mutable=True)
    run: RunSettings = setting(RunSettings(), mutable=True)
    method: Any = MISSING  # the `Settings` of the class that it names, in methods.py
    plugin: Any = MISSING
    warnings = tuple[str, ...]()  # no setting: those logged while these were checked, for the run to store

    def check(self) -> None:
        if None in (self.augment.mean, self.augment.std) and not self.model.backbone.startswith(TIMM_PREFIX):
            raise UserError("augment.mean and augment.std can be null only with a backbone from timm.")
        if self.model.backbone == "resnet9" and self.data.image_size < 8:  # it halves the image three times
            raise UserError("model.backbone=resnet9 needs a data.image_size of 8 or more.")
        is_ours = self.model.backbone in _OUR_BACKBONES
        for name, schedule in (("first", self.train.first), ("later", self.train.later)):
            if schedule.optimizer == "muon" and not is_ours:
                raise UserError(
                    f"train.{name}.optimizer=muon needs a BatchNorm after every convolution, as in "
                    f"{', '.join(_OUR_BACKBONES)}. With {self.model.backbone}, use sgd or adam."
                )


@cache
def keys_where(**wanted: Any) -> frozenset[str]:
    """Return the keys of the shared settings with these traits, as in `keys_where(path=True)`."""
    return frozenset(key for key, _, traits in Config().walk() if wanted.items() <= traits._asdict().items())


def learning_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """Return, by dotted name, the settings that decide what is learnt: the `recipe` of `results.json`."""
    mutable = keys_where(mutable=True)
    return effective_settings({key: value for key, value in flatten(tree).items() if key not in mutable})


# Settings that the first release lacked, and the values that it behaved by. `results.json` leaves those out.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "data.transparency": ("auto", "drop"),
    "data.bit_depth": (None, 16),
    "data.layout": ("auto", "legacy"),
    "data.file_column": (None,),
    "data.label_column": (None,),
    "data.image_folder": (None,),
    "data._target_": (None,),
    "model._target_": (None,),
    "augment.interpolation": ("bilinear",),
    "augment.eval_crop": (0.875,),
    "augment.whole_picture": (False,),
    "train.prior_weight": (1.0,),
    "runtime.sync_batchnorm": (False,),
    "method.normalize": (True,),
    "method.balanced": (True,),
    "method.lam_search": ("leave_one_out",),
    "plugin.epsilon": (None,),
    "plugin.condition_on_task": (False,),
}


def effective_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return flat settings without the neutral values, and with those that the backbone ignores blanked."""
    blanks = {f"model.{key}": blank for key, blank in _blanks(settings["model.backbone"]).items()}
    return {
        key: value for key, value in (settings | blanks).items() if value not in NEUTRAL_VALUES.get(key, ())
    }


def effective_config(config: Config) -> dict[str, Any]:
    """Return the settings as `config.yaml` and `--cfg job` show them."""
    return asdict(replace(config, model=replace(config.model, **_blanks(config.model.backbone))))
