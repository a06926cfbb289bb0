"""The training engine: the loops over tasks and steps, and all that serves them."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cpns.engine.inference.trained import TrainedModel

__version__ = "0.2.0"
__all__ = ["load"]


def load(run: str | os.PathLike[str], task: int | None = None, *, trust_code: bool = False) -> "TrainedModel":
    """Load a run's model after `task`, counted from 1, or after the last task.

    It is an `nn.Module` on the CPU, in eval mode.
    It maps a batch of `model.preprocess(picture)` to a logit for each of `model.classes`.
    A run that names a class from outside cpns needs `trust_code`, since loading it executes that code.
    """
    from cpns.configs.targets import trusting_code
    from cpns.engine.inference.trained import load_model  # here, since `cpns --help` needs no PyTorch

    with trusting_code(trust_code):
        return load_model(run, task)
