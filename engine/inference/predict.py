"""`cpns predict`: classifies image files with a run's model, or with an export, which needs no PyTorch."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cpns.configs.errors import UserError, is_out_of_memory
from cpns.engine.inference.exported import ExportedModel
from cpns.pipelines.datasets.folders import find_images
from cpns.pipelines.decode import open_picture, refuse_foreign, rgb_picture
from cpns.pipelines.index import Conversion

_DECODING_THREADS = 4  # each holds a whole photo


class Predictor(Protocol):
    """What `predictions` needs of a model."""

    classes: list[str]
    conversion: Conversion
    can_reject: bool
    largest_batch: int | None

    def prepare(self, picture: Image.Image) -> NDArray[Any]:
        """Return the input for an RGB picture."""

    def answers(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[np.float32]]:
        """Return the probabilities [n, classes] and, if it `can_reject`, the rejection scores [n]."""


def predictions(
    run: Path, images: Sequence[Path], task: int | None, top: int, batch_size: int, device: str, reject: bool
) -> Iterator[dict[str, Any]]:
    """Yield an answer for each image. An image that cannot be read gets an `error` in place of one."""
    if min(top, batch_size) < 1:
        raise UserError("--top and --batch-size must be 1 or more.")
    paths, model = find_images(images), _open_model(run, task, device)
    if reject and not model.can_reject:
        again = " An older export of such a run must be made again." if _is_export(run) else ""
        raise UserError(f"--reject needs a run on a frozen backbone, such as one of +exp=photos.{again}")

    def read(path: str) -> NDArray[Any] | UserError:
        try:
            refuse_foreign(path)
            with open_picture(path) as picture:
                return model.prepare(rgb_picture(picture, model.conversion))
        except UserError as error:
            return error

    batch_size = min(batch_size, model.largest_batch or batch_size)
    with ThreadPoolExecutor(_DECODING_THREADS) as threads:
        for start in range(0, len(paths), batch_size):
            inputs = list(threads.map(read, part := paths[start : start + batch_size]))
            rows = _answer_rows(model, [each for each in inputs if not isinstance(each, UserError)])
            for path, each in zip(part, inputs, strict=True):
                if isinstance(each, UserError):
                    yield {"path": path, "error": str(each)}
                    continue
                probabilities, *rejection = next(rows)
                score = float(rejection[0]) if reject else None
                yield {"path": path} | _answer(model.classes, probabilities, top, score)


def _is_export(run: Path) -> bool:
    return run.is_file() or (run.suffix.lower() == ".onnx" and not run.is_dir())


def _open_model(run: Path, task: int | None, device: str) -> Predictor:
    if not _is_export(run):
        from cpns.engine.inference.run_predictor import RunPredictor  # which imports PyTorch

        return RunPredictor(run, task, device)
    if task is not None:
        raise UserError("An export holds the model of one task. Give --task to `cpns export` instead.")
    if device == "cuda":
        raise UserError("An export is run on the CPU. For --device cuda, name the run's folder.")
    return ExportedModel(run)


def _answer_rows(model: Predictor, inputs: Sequence[NDArray[Any]]) -> Iterator[tuple[Any, ...]]:
    try:
        return zip(*(model.answers(inputs) if inputs else ()), strict=True)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"Out of memory for a batch of {len(inputs)} images. Lower --batch-size.") from error


def _answer(
    classes: list[str], probabilities: NDArray[np.float32], top: int, rejection_score: float | None
) -> dict[str, Any]:
    labels = np.argsort(-probabilities, kind="stable")[:top]
    best = [{"label": classes[label], "probability": float(probabilities[label])} for label in labels]
    answer: dict[str, Any] = {**best[0], "top": best}
    if rejection_score is not None:
        answer["rejection_score"] = rejection_score
        if rejection_score > 0:
            answer |= {"label": None, "probability": None}
    return answer
