"""`cpns predict`: classifies image files with a run's model."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.engine.inference.trained import load_model
from cpns.engine.runtime.ranks import choose_device
from cpns.pipelines.datasets.folders import find_images
from cpns.pipelines.decode import open_picture, refuse_foreign


@torch.no_grad()
def predictions(
    run: Path, images: Sequence[Path], task: int | None, top: int, batch_size: int, device: str, reject: bool
) -> Iterator[dict[str, Any]]:
    """Yield an answer for each image. An image that cannot be read gets an `error` in place of one."""
    if min(top, batch_size) < 1:
        raise UserError("--top and --batch-size must be 1 or more.")
    paths, chosen = find_images(images), choose_device(device)
    model = load_model(run, task).to(chosen)
    if reject and not model.can_reject:
        raise UserError("--reject needs a run on a frozen backbone, such as one of +exp=photos.")

    def read(path: str) -> Tensor | UserError:
        try:
            refuse_foreign(path)
            with open_picture(path) as picture:
                return model.preprocess(picture)
        except UserError as error:
            return error

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for start in range(0, len(paths), batch_size):
            views = list(threads.map(read, part := paths[start : start + batch_size]))
            readable = [view for view in views if isinstance(view, Tensor)]
            outputs = model.answers(torch.stack(readable).to(chosen)) if readable else ()
            answers = zip(*(output.cpu() for output in outputs), strict=True)
            for path, view in zip(part, views, strict=True):
                if isinstance(view, UserError):
                    yield {"path": path, "error": str(view)}
                    continue
                probabilities, *rejection = next(answers)
                values, labels = probabilities.topk(min(top, len(model.classes)))
                best = [
                    {"label": model.classes[label], "probability": value}
                    for label, value in zip(labels.tolist(), values.tolist(), strict=True)
                ]
                answer = {"path": path, **best[0], "top": best}
                if reject:
                    answer["rejection_score"] = float(rejection[0])
                    answer |= {"label": None, "probability": None} if rejection[0] > 0 else {}
                yield answer
