"""The settings that all methods share. The defaults are DER's, and docs/settings.md explains them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from omegaconf import MISSING

from cpns.configs.errors import UserError
from cpns.configs.fields import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    Role,
    Rule,
    Settings,
    flatten,
    one_of,
    setting,
)

TIMM_PREFIX = "timm/"
MOST_STEPS_AHEAD = 16  # a stop waits for the steps that are queued on a GPU, up to three times as many
_BACKBONE = Rule(
    "resnet18, resnet32, convnet or timm/NAME",
    lambda name: name in ("resnet18", "resnet32", "convnet") or name.startswith(TIMM_PREFIX),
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
    decay: str = setting("step", one_of("step", "cosine", "cosine_by_step", "constant"))
    milestones: list[int] = setting([], NOT_NEGATIVE)
    optimizer: str = setting("sgd", one_of("sgd", "adam"))
    momentum: float = setting(0.9, BELOW_ONE)  # Adam's β₁

    def resized(self, epochs: int) -> Self:
        """The same course over another length: a milestone moves to the first epoch past its fraction."""
        milestones = [-(-milestone * epochs // self.epochs) for milestone in self.milestones]
        return replace(self, epochs=epochs, milestones=milestones)


@dataclass
class DataSettings(Settings):
    dataset: str = MISSING
    root: str | None = setting(None, role=Role.COMPUTING, path=True)
    loader: str = setting("auto", one_of("auto", "resident", "dali", "torchvision"), role=Role.COMPUTING)
    workers: int | None = setting(None, NOT_NEGATIVE, role=Role.WATCHING)
    image_size: int = setting(MISSING, POSITIVE)
    validation: float = setting(0.0, BELOW_ONE)


@dataclass
class AugmentSettings(Settings):
    """The defaults are for photos. A dataset brings its own, and `Policy` checks them."""

    crop: str = "resized"
    padding: int = 0
    fill: int = 0
    min_area: float = 0.08
    flip: bool = True
    brightness: float = 63 / 255
    strong: bool = False
    autoaugment: str = "imagenet"
    cutout: int = 0
    mean: list[float] = setting([0.485, 0.456, 0.406])
    std: list[float] = setting([0.229, 0.224, 0.225])


@dataclass
class ScenarioSettings(Settings):
    base: int | None = setting(None, POSITIVE)
    increment: Any = setting(10, _SIZES, POSITIVE)  # int or list[int]; OmegaConf has no such union
    max_tasks: int | None = setting(None, POSITIVE, role=Role.WATCHING)
    classes: list[str] | None = None
    order: str = setting("shuffled", path=True)
    order_seed: int = setting(1993, NOT_NEGATIVE)

    def check(self) -> None:
        if self.increment in ([], None):
            raise UserError(f"scenario.increment must be {_SIZES.wanted}.")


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
    stem: str = setting(MISSING, one_of("small", "standard", "fine"))
    widths: list[int] = setting([32, 64, 64, 128, 128], POSITIVE)
    strides: list[int] = setting([2, 2, 1, 2, 1], POSITIVE)
    init: str = setting("published", one_of("published", "pytorch"))
    pretrained: bool = True

    def check(self) -> None:
        if not self.widths or len(self.widths) != len(self.strides):
            raise UserError("model.widths and model.strides need one entry each for every layer.")


@dataclass
class TrainSettings(Settings):
    batch_size: int = setting(128, POSITIVE)
    first: Schedule = setting(Schedule(epochs=200, lr=0.1, weight_decay=5e-4, milestones=[60, 120, 170]))
    later: Schedule = setting(Schedule(epochs=170, lr=0.1, weight_decay=2e-4, milestones=[80, 120, 150]))
    rebalance: str = setting("published", one_of("published", "prior", "none"))
    min_tail: int = setting(0, NOT_NEGATIVE)
    clip_norm: float | None = setting(None, POSITIVE)
    epoch_scale: float = setting(1.0, POSITIVE)
    min_steps: int = setting(0, NOT_NEGATIVE)
    max_steps: int | None = setting(None, POSITIVE)


@dataclass
class EvalSettings(Settings):
    batch_size: int = setting(128, POSITIVE, role=Role.COMPUTING)
    every: int | None = setting(None, POSITIVE, role=Role.WATCHING)


@dataclass
class BankSettings(Settings):
    views: int = setting(0, NOT_NEGATIVE)
    renew_every: int = setting(20, POSITIVE)
    max_gb: float = setting(8.0, POSITIVE, role=Role.COMPUTING)


@dataclass
class RuntimeSettings(Settings):
    """The defaults are `runtime=fast`."""

    device: str = setting("auto", one_of("auto", "cpu", "cuda"))
    precision: str = setting("auto", one_of("auto", "fp32", "bf16", "fp16"))
    channels_last: bool = True
    fold_batchnorm: bool = True
    compile: bool | str = setting("auto", one_of("auto", True, False))
    cuda_graph: bool | str = setting("auto", one_of("auto", True, False))
    fuse_frozen: bool = True
    frozen_streams: int = setting(2, NOT_NEGATIVE)
    overlap_trained: bool = True
    steps_ahead: int | str = setting("auto", _AHEAD, later=True)
    kernels: str = setting("auto", one_of("auto", "triton", "torch"))
    optimizer: str = setting("fused", one_of("fused", "apex", "plain"))
    sync_batchnorm: bool = False
    cudnn_benchmark: bool = True
    reuse_cpu_memory: bool = True


@dataclass
class RunSettings(Settings):
    dir: str | None = setting(None, path=True)
    source: str | None = setting(None, path=True, later=True)  # the run that `cpns add` began this one from
    log_every: int = setting(50, POSITIVE)
    profile_steps: int = setting(0, NOT_NEGATIVE)
    save_every: float = setting(120.0, NOT_NEGATIVE)
    keep_images: bool = True
    held_out_per_class: int = setting(20, POSITIVE)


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
    runtime: RuntimeSettings = setting(RuntimeSettings(), role=Role.COMPUTING)
    run: RunSettings = setting(RunSettings(), role=Role.WATCHING)
    method: Any = MISSING  # the `Settings` of the class that it names
    plugin: Any = MISSING


@cache
def keys_where(**wanted: Any) -> frozenset[str]:
    """The shared settings with these traits, as in `keys_where(role=Role.WATCHING)`."""
    return frozenset(key for key, _, traits in Config().walk() if wanted.items() <= traits._asdict().items())


def learning_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """Of a `Config` as a dict: those that decide what is learnt. `results.json` calls them `recipe`."""
    others = keys_where(role=Role.COMPUTING) | keys_where(role=Role.WATCHING)
    return {key: value for key, value in flatten(tree).items() if key not in others}
