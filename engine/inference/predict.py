"""Class probabilities for image files."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.engine.inference.trained import TrainedModel
from cpns.pipelines.decode import naming_faults, refuse_foreign


@torch.no_grad()
def classify(model: TrainedModel, paths: Sequence[str], batch_size: int) -> Iterator[tuple[str, Tensor]]:
    """Each image's probabilities. One that cannot be read is named, and costs no other its answer."""

    def read(path: str) -> Tensor | None:
        try:
            refuse_foreign(path)
            with naming_faults(path), Image.open(path) as picture:
                return model.preprocess(picture)
        except UserError as error:
            print(f"skipped: {error}", file=sys.stderr)
            return None

    device = next(model.parameters()).device
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for start in range(0, len(paths), batch_size):
            part = paths[start : start + batch_size]
            views = [pair for pair in zip(part, threads.map(read, part), strict=True) if pair[1] is not None]
            if views:
                names, tensors = zip(*views, strict=True)
                yield from zip(names, model(torch.stack(tensors).to(device)).softmax(1).cpu(), strict=True)
