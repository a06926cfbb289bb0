"""The types of all settings. Their values are in the YAML files, and their meaning in docs/settings.md."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from omegaconf import MISSING

TIMM_PREFIX = "timm/"
MOST_STEPS_AHEAD = 16  # a stop waits for the steps that are queued on a GPU, up to three times as many


@dataclass
class Schedule:
    """An optimiser and the course of its learning rate."""

    epochs: int = MISSING
    lr: float = MISSING
    weight_decay: float = MISSING
    decay: str = "step"
    milestones: list[int] = field(default_factory=list)
    optimizer: str = "sgd"
    momentum: float = 0.9  # Adam's β₁

    def resized(self, epochs: int) -> Self:
        """The same course over another length: a milestone moves to the first epoch past its fraction."""
        milestones = [-(-milestone * epochs // self.epochs) for milestone in self.milestones]
        return replace(self, epochs=epochs, milestones=milestones)


@dataclass
class DataConfig:
    dataset: str = MISSING
    root: str | None = None
    loader: str = MISSING
    workers: int | None = None
    image_size: int = MISSING
    validation: float = MISSING


@dataclass
class AugmentConfig:
    crop: str = MISSING
    padding: int = MISSING
    fill: int = MISSING
    min_area: float = MISSING
    flip: bool = MISSING
    brightness: float = MISSING
    strong: bool = MISSING
    autoaugment: str = MISSING
    cutout: int = MISSING
    mean: list[float] = MISSING
    std: list[float] = MISSING


@dataclass
class ScenarioConfig:
    base: int | None = None
    increment: Any = MISSING  # int or list[int]; OmegaConf has no unions with containers
    max_tasks: int | None = None
    classes: list[str] | None = None
    order: str = MISSING
    order_seed: int = MISSING


@dataclass
class MemoryConfig:
    total: int | None = None
    per_class: int | None = None


@dataclass
class ModelConfig:
    backbone: str = MISSING
    stem: str = MISSING
    widths: list[int] = MISSING
    strides: list[int] = MISSING
    init: str = MISSING
    pretrained: bool = MISSING


@dataclass
class TrainConfig:
    batch_size: int = MISSING
    first: Schedule = field(default_factory=Schedule)
    later: Schedule = field(default_factory=Schedule)
    rebalance: str = MISSING
    min_tail: int = MISSING
    clip_norm: float | None = None
    epoch_scale: float = MISSING
    min_steps: int = MISSING
    max_steps: int | None = None


@dataclass
class EvalConfig:
    batch_size: int = MISSING
    every: int | None = None


@dataclass
class BankConfig:
    views: int = MISSING
    renew_every: int = MISSING
    max_gb: float = MISSING


@dataclass
class RuntimeConfig:
    device: str = MISSING
    precision: str = MISSING
    channels_last: bool = MISSING
    fold_batchnorm: bool = MISSING
    compile: bool | str = MISSING
    cuda_graph: bool | str = MISSING
    fuse_frozen: bool = MISSING
    frozen_streams: int = MISSING
    overlap_trained: bool = MISSING
    steps_ahead: int | str = MISSING
    kernels: str = MISSING
    optimizer: str = MISSING
    sync_batchnorm: bool = MISSING
    cudnn_benchmark: bool = MISSING
    reuse_cpu_memory: bool = MISSING


@dataclass
class RunConfig:
    dir: str | None = None
    log_every: int = MISSING
    profile_steps: int = MISSING
    save_every: float = MISSING
    keep_images: bool = MISSING
    held_out_per_class: int = MISSING


@dataclass
class Config:
    seed: int = MISSING
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    scenario: ScenarioConfig = field(default_factory=ScenarioConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    bank: BankConfig = field(default_factory=BankConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    run: RunConfig = field(default_factory=RunConfig)
    method: Any = MISSING
    plugin: Any = MISSING
