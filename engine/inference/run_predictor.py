"""A run's model as `cpns predict` uses it: from arrays to arrays, on the chosen device."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from cpns.engine.inference.trained import load_model
from cpns.engine.models.cpu_inference import cpu_batch_size, is_tunable, tuned_for_cpu
from cpns.engine.runtime.ranks import choose_device


class RunPredictor:
    def __init__(self, run: Path, task: int | None, device: str) -> None:
        self._device = choose_device(device)
        model = self._model = load_model(run, task).to(self._device)
        self.classes, self.conversion, self.can_reject = model.classes, model.conversion, model.can_reject
        self.largest_batch: int | None = None
        if self._device.type == "cpu" and is_tunable(model):
            model.add_module("extractors", nn.ModuleList(map(tuned_for_cpu, model.extractors)))
            self.largest_batch = cpu_batch_size(model.policy.size)

    def prepare(self, picture: Image.Image) -> NDArray[np.float32]:
        return self._model.policy.evaluation.array(picture)

    @torch.no_grad()
    def answers(self, inputs: Sequence[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
        images = torch.from_numpy(np.stack(inputs)).to(self._device)
        try:
            return [output.cpu().numpy() for output in self._model.answers(images)]
        except torch.OutOfMemoryError as error:  # a GPU's, which the caller cannot name without PyTorch
            raise MemoryError(str(error)) from error
