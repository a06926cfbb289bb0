"""An exported ONNX file as a model for `cpns predict`. Nothing here imports PyTorch."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cpns.configs.errors import UserError
from cpns.pipelines.augment.evaluation import EvaluationView
from cpns.pipelines.index import Conversion

# `cpns_version` in the metadata. Each of the two kinds of file is written in its newest form.
DEFAULT_VERSION, SELF_CONTAINED_VERSION = 4, 3


def view_metadata(view: EvaluationView) -> dict[str, Any]:
    """Describe a view for an export. A stretched one has other keys, so that no reader crops by mistake."""
    steps: dict[str, Any] = {"interpolation": view.interpolation, "mean": view.mean, "std": view.std}
    if view.shorter_side is None:
        return {"stretch_to": view.size} | steps
    return {"resize_shorter_side": view.shorter_side, "centre_crop": view.size} | steps


def _read_view(steps: dict[str, Any]) -> EvaluationView:
    if "stretch_to" in steps:
        size, shorter = steps["stretch_to"], None
    else:
        size, shorter = steps["centre_crop"], steps["resize_shorter_side"]
    interpolation = steps.get("interpolation", "bilinear")  # the only one before version 4
    return EvaluationView(size, shorter, interpolation, tuple(steps["mean"]), tuple(steps["std"]))


class ExportedModel:
    """Answers for pictures with onnxruntime, from a file of any version that `cpns export` has written."""

    def __init__(self, path: Path) -> None:
        self._session = _open_session(path)
        stored = self._session.get_modelmeta().custom_metadata_map
        try:
            if (version := json.loads(stored["cpns_version"])) > DEFAULT_VERSION:
                raise UserError(f"{path} has format version {version}, from a later release. Upgrade cpns.")
            self.classes: list[str] = json.loads(stored["classes"])
            steps = json.loads(stored["preprocessing"])
            # Version 1 has only the first, and means the defaults of the others.
            names = ("honour_exif", "transparency", "bit_depth")
            self.conversion = Conversion(**{name: steps[name] for name in names if name in steps})
            self._is_self_contained = version == SELF_CONTAINED_VERSION
            if self._is_self_contained:  # the older of these do not say what their graph does
                self._view = _read_view(json.loads(stored["view"])) if "view" in stored else None
            else:
                self._view = _read_view(steps)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} lacks the metadata that `cpns export` writes.") from error
        self.can_reject = any(output.name == "rejection_score" for output in self._session.get_outputs())
        self.largest_batch = None if self._view else 1  # pictures of different sizes make no batch

    def prepare(self, picture: Image.Image) -> NDArray[Any]:
        """Return the graph's input for an RGB picture."""
        if self._view is None:
            return np.asarray(picture)
        if not self._is_self_contained:
            return self._view.array(picture)
        # The graph's resizing rounds differently from Pillow's. So it gets Pillow's view, inside a square
        # that it has no need to resize, and from which it cuts that view out again.
        side = self._view.shorter_side or self._view.size
        _, _, top, left = self._view.window(side, side)
        square = Image.new("RGB", (side, side))
        square.paste(self._view.fit(picture), (left, top))
        return np.asarray(square)

    def answers(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[np.float32]]:
        """Return the probabilities [n, classes] and, if it `can_reject`, the rejection scores [n]."""
        if self._is_self_contained:
            return self._session.run(None, {"pictures": np.stack(inputs)})
        logits, *rejection = self._session.run(None, {"images": np.stack(inputs)})
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return [weights / weights.sum(1, keepdims=True), *rejection]


def _open_session(path: Path) -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise UserError("Predicting from an export needs onnxruntime: pip install onnxruntime") from error
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{path} is no run's folder, and onnxruntime cannot open it: {reason}") from error
