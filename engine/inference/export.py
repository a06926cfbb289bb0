"""`cpns export`: writes a run's model as one ONNX file, after checking it in onnxruntime."""

import json
import logging
import warnings
from copy import deepcopy
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cpns.configs.errors import UserError
from cpns.engine.inference.trained import TrainedModel, load_model
from cpns.engine.storage.names import refuse_a_runs_file
from cpns.engine.storage.run_folder import atomic_write

_LARGEST_PROTOBUF = 2**31
# `cpns_version` in the metadata. Each of the two kinds of file is written in its newest form.
_DEFAULT_VERSION, _SELF_CONTAINED_VERSION = 4, 3


def export(run: Path, out: Path, task: int | None, self_contained: bool = False) -> tuple[int, float]:
    """Write the file. Return the number of classes, and how far its outputs are from PyTorch's."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"Exporting needs more packages: pip install {' '.join(missing)}")
    if out.is_dir() or not out.parent.is_dir():
        raise UserError(f"--out {out} must name a file in a folder that exists.")
    refuse_a_runs_file(out)
    model = load_model(run, task)
    try:
        content = to_onnx(model, self_contained)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export this backbone to ONNX: {reason}") from error
    difference = (_check_pictures if self_contained else _check)(model, content)
    with atomic_write(out) as file:
        file.write(content)
    return len(model.classes), difference


class _Answering(nn.Module):
    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.model.answers(images)


def to_onnx(model: TrainedModel, self_contained: bool = False) -> bytes:
    policy = model.policy
    answers = ["probabilities", "rejection_score"] if model.can_reject else ["probabilities"]
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= _LARGEST_PROTOBUF:
        raise UserError("The model is over 2 GB, which is more than one ONNX file can hold.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # PyTorch warns of its own deprecations, and its fused attention leaves strides that it cannot export.
    with warnings.catch_warnings(action="ignore"), sdpa_kernel(SDPBackend.MATH):
        program = torch.onnx.export(
            _Answering(model).eval() if self_contained else model,
            (torch.zeros(2, 3, policy.size, policy.size),),
            input_names=["images"],
            output_names=answers if self_contained else ["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    # A self-contained file leaves only the conversion to RGB to its caller.
    version, preprocessing = _SELF_CONTAINED_VERSION, asdict(model.conversion)
    if not self_contained:
        version = _DEFAULT_VERSION
        preprocessing |= {
            "resize_shorter_side": policy.evaluation_window(1, 1)[0]
            if policy.crop == "resized"
            else policy.size,
            "centre_crop": policy.size,
            "interpolation": policy.interpolation,
            "mean": policy.mean,
            "std": policy.std,
        }
    metadata = {"cpns_version": version, "classes": model.classes, "preprocessing": preprocessing}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    if not self_contained:
        return program.model_proto.SerializeToString()
    from cpns.engine.inference.onnx_front import with_preprocessing

    return with_preprocessing(program.model_proto, policy).SerializeToString()


@torch.no_grad()
def _check_pictures(model: TrainedModel, content: bytes) -> float:
    """Return the largest difference from `predict`, on a picture that must shrink and one that must grow."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    patches = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8))
    side, differences = model.policy.size, []
    for size in ((3 * side + 1, 2 * side), (side // 2 + 1, side + 3)):
        picture = patches.resize(size, Image.Resampling.BICUBIC)
        exported = session.run(None, {"pictures": np.asarray(picture)[None]})
        expected = model.answers(model.preprocess(picture)[None])
        differences += [
            np.abs(ours - theirs.numpy()).max() for ours, theirs in zip(exported, expected, strict=True)
        ]
    if not (difference := float(np.max(differences))) <= 0.02:
        raise UserError(
            f"The exported model's outputs differ from PyTorch's by {difference:.3g}. Nothing was written."
        )
    return difference


def _check(model: TrainedModel, content: bytes) -> float:
    """Return the largest difference of the two models' logits, at another batch size than the one traced."""
    import onnxruntime

    images = torch.randn(
        3, 3, model.policy.size, model.policy.size, generator=torch.Generator().manual_seed(0)
    )
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (exported,) = session.run(None, {"images": images.numpy()})
    with torch.no_grad():
        expected = model(images).numpy()
    difference = float(np.abs(exported - expected).max())
    if not (
        difference <= 1e-3 * max(1, np.abs(expected).max()) or difference <= 10 * _rounding(model, images)
    ):
        raise UserError(
            f"The exported model's logits differ from PyTorch's by {difference:.3g}. Nothing was written."
        )
    return difference


@torch.no_grad()
def _rounding(model: TrainedModel, images: torch.Tensor) -> float:
    """Return PyTorch's rounding error in fp32, which a deep, barely trained network magnifies greatly."""
    return float((model(images) - deepcopy(model).double()(images.double())).abs().max())
