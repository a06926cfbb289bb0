"""What a dataset tells the engine. To add one, put a `Source` in a file of this folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from cpns.configs.components import Component, components
from cpns.configs.errors import UserError
from cpns.configs.schema import AugmentSettings
from cpns.pipelines.index import Dataset


class Size(NamedTuple):
    classes: int
    train: int | None  # images; None where we have not counted them
    test: int


class Source(Component):
    """How a dataset is read, and the settings that `dataset=NAME` brings. The defaults suit photos."""

    load: ClassVar[Callable[[Path], Dataset]]  # from `data.root`; it raises a UserError for a wrong layout
    reads_files: ClassVar[bool] = True
    image_size: ClassVar[int] = 224
    augment: ClassVar[AugmentSettings] = AugmentSettings()
    stem: ClassVar[str] = "standard"
    exemplars: ClassVar[int] = 2000
    splits: ClassVar[tuple[str, ...]] = ()  # published ones, in configs/split/. With any, it gets presets
    official: ClassVar[Size | None] = None  # of a benchmark, so that no other data is reported under its name

    @classmethod
    def shared_settings(cls) -> dict[str, Any]:
        return {
            "data": {"dataset": cls.name, "image_size": cls.image_size},
            "augment": cls.augment,
            "model": {"stem": cls.stem},
            "memory": {"total": cls.exemplars},
        }


def load_dataset(name: str, root: Path) -> Dataset:
    if name not in (sources := components("dataset")):
        raise UserError(f"There is no dataset named '{name}'. Choose from {', '.join(sources)}.")
    return sources[name].load(Path(root).expanduser().absolute())
