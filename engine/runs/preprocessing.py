"""Fills in the settings of preprocessing that a command leaves open. A run does so once, at its start."""

import logging
from pathlib import Path

from cpns.configs.errors import UserError
from cpns.configs.schema import TIMM_PREFIX, Config, DataSettings
from cpns.engine.models.pretrained import describe, normalisation
from cpns.pipelines.scan import ScanResult

log = logging.getLogger("cpns")


def settle_preprocessing(config: Config, earlier: Config | None = None) -> None:
    """Take the open settings from the `earlier` ones of the same data, or else from the model and dataset."""
    data = config.data
    for name in ("mean", "std"):
        if getattr(config.augment, name) is None:
            backbone = config.model.backbone.removeprefix(TIMM_PREFIX)
            values = getattr(earlier.augment, name) if earlier else normalisation(backbone)[name]
            setattr(config.augment, name, values)
    if data.transparency == "auto":
        fitting = "show" if data.is_user_data else "drop"
        data.transparency = earlier.data.transparency if earlier else fitting
    data.name = data.name or (earlier and earlier.data.name) or _dataset_name(data)
    if data.layout == "auto" and earlier and earlier.data.layout == "legacy":
        data.layout = "legacy"
    if data.bit_depth is None and earlier:
        data.bit_depth = earlier.data.bit_depth


def settle_architecture(config: Config, earlier: Config | None, is_new: bool) -> None:
    """Record the architecture of a timm backbone from a folder or the Hub, so that the run can rebuild it."""
    model = config.model
    if is_new:  # its settings may be a copy of another run's
        model.architecture = None
    elif earlier and earlier.model.architecture:
        model.architecture = earlier.model.architecture
    if model.architecture is None and model.backbone.startswith(TIMM_PREFIX):
        model.architecture = describe(model.backbone.removeprefix(TIMM_PREFIX))


def _dataset_name(data: DataSettings) -> str:
    if data._target_:
        return data._target_.replace(":", ".").rpartition(".")[2]
    if not (data.is_user_data and data.root):
        return data.dataset
    root = Path(data.root).absolute()
    return (
        root.name if not root.is_file() else root.parent.name if root.stem in ("train", "list") else root.stem
    )


def settle_bit_depth(config: Config, scan: ScanResult, has_begun: bool) -> None:
    """Set a new run's `data.bit_depth` to the bits that its 16-bit grey files use, if there are any."""
    if (bits := scan.colour_bits or 16) < 16 and config.data.bit_depth != 16 and not has_begun:
        raise UserError(
            f"The 16-bit colour images use only {bits} bits. Pillow reads the top 8 of the 16, so they would "
            f"be nearly black. Multiply their values by {2 ** (16 - bits)}, or save them with 8 bits. "
            "If they are meant to be that dark, set data.bit_depth=16."
        )
    if (used_bits := scan.grey_bits) is None:
        return
    if config.data.bit_depth is None and not has_begun:
        config.data.bit_depth = used_bits
    if (depth := config.data.bit_depth or 16) < 16 or used_bits < 16:
        log.log(
            logging.INFO if depth == used_bits else logging.WARNING,
            "The 16-bit images use %d bits, and %s is read as white. data.bit_depth sets that for a new run.",
            *(used_bits, f"{2**depth - 1:,}"),
        )
