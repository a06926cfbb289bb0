"""How images become a network's input. `draws` turns a policy and seeds into each view's parameters."""

from dataclasses import asdict, dataclass

from cpns.configs.schema import Config
from cpns.pipelines.augment.evaluation import EvaluationView
from cpns.pipelines.index import Conversion


@dataclass(frozen=True)
class Policy:
    size: int  # the side of a view
    crop: str  # "pad": pad and crop images of that size | "resized": a random resized crop
    padding: int  # pixels a side, for "pad"
    flip: bool
    brightness: float  # the factor is uniform on 1 ± this
    autoaugment: str  # "none" | "cifar10" | "imagenet"
    cutout: int  # the side of the black box; 0 for none
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fill: int = 0  # the grey level of the padding
    min_area: float = 0.08  # the smallest share of an image that a "resized" crop covers
    interpolation: str = "bilinear"  # or "bicubic"
    eval_crop: float = 0.875  # the share of the shorter side that a "resized" evaluation view keeps
    whole_picture: bool = False  # stretch all of a picture to the square, and only trim it in training

    @property
    def evaluation(self) -> EvaluationView:
        """The view for evaluation and prediction. "pad" leaves no margin to cut off."""
        shorter = self.size if self.crop == "pad" else round(self.size / self.eval_crop)
        return EvaluationView(
            self.size, None if self.whole_picture else shorter, self.interpolation, self.mean, self.std
        )


def make_policy(config: Config) -> Policy:
    """Return the policy of `augment.*`. Without `augment.strong` it has no AutoAugment and no cutout."""
    settings = asdict(config.augment)
    if not settings.pop("strong"):
        settings |= {"autoaugment": "none", "cutout": 0}
    settings |= {name: tuple(settings[name] or ()) for name in ("mean", "std")}
    return Policy(size=config.data.image_size, **settings)


def make_conversion(config: Config) -> Conversion:
    data = config.data
    return Conversion(data.is_user_data, data.transparency, data.bit_depth or 16)
