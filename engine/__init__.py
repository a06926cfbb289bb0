"""The loops over tasks and steps, and all that serves them."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cpns.engine.inference.trained import TrainedModel

__version__ = "0.2.0"
__all__ = ["load"]


def load(run: str | os.PathLike[str], task: int | None = None) -> "TrainedModel":
    """The model after `task`, counted from 1, or after the last: an `nn.Module` on the CPU, in eval mode.

    It maps a batch of `model.preprocess(picture)` to a logit for each of `model.classes`.
    """
    from cpns.engine.inference.trained import (
        load_model,  # PyTorch takes seconds, and `cpns --help` does not need it
    )

    return load_model(run, task)
