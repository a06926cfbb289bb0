"""`cpns export`: writes a run's model as one ONNX file, after checking it in onnxruntime."""

import json
import logging
import warnings
from copy import deepcopy
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cpns.configs.errors import UserError
from cpns.engine.inference.exported import DEFAULT_VERSION, SELF_CONTAINED_VERSION, view_metadata
from cpns.engine.inference.trained import TrainedModel, load_model
from cpns.engine.storage.names import require_not_run_file
from cpns.engine.storage.run_folder import atomic_write

_LARGEST_PROTOBUF = 2**31
_OPSET = 20  # onnxruntime has had it since 1.17


def export(run: Path, out: Path, task: int | None, self_contained: bool) -> dict[str, Any]:
    """Write the file. Return the number of `classes`, and its outputs' `difference` from PyTorch's."""
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"Exporting needs more packages: pip install {' '.join(missing)}")
    if out.is_dir() or not out.parent.is_dir():
        raise UserError(f"--out {out} must name a file in a folder that exists.")
    require_not_run_file(out)
    model = load_model(run, task)
    try:
        content = to_onnx(model, self_contained)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export this backbone to ONNX: {reason}") from error
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    difference, is_close = (_compare_pictures if self_contained else _compare_logits)(model, session)
    if not is_close:
        raise UserError(
            f"The exported model's outputs differ from PyTorch's by {difference:.3g}. Nothing was written."
        )
    with atomic_write(out) as file:
        file.write(content)
    return {"classes": len(model.classes), "difference": difference}


class _Outputs(nn.Module):
    def __init__(self, model: TrainedModel, as_probabilities: bool) -> None:
        super().__init__()
        self.model, self.as_probabilities = model, as_probabilities

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.model.answers(images) if self.as_probabilities else self.model.outputs(images)


def to_onnx(model: TrainedModel, self_contained: bool = False) -> bytes:
    import onnx
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    from cpns.engine.inference.onnx_front import with_preprocessing

    if sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) >= _LARGEST_PROTOBUF:
        raise UserError("The model is over 2 GB, which is more than one ONNX file can hold.")
    outputs = ["probabilities" if self_contained else "logits"]
    if model.can_reject:
        outputs.append("rejection_score")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # PyTorch warns of its own deprecations, and its fused attention leaves strides that it cannot export.
    with warnings.catch_warnings(action="ignore"), sdpa_kernel(SDPBackend.MATH):
        program = torch.onnx.export(
            _Outputs(model, self_contained).eval(),
            (torch.zeros(2, 3, model.policy.size, model.policy.size),),
            input_names=["images"],
            output_names=outputs,
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the paths of this machine
    program.model.metadata_props.update(_metadata(model, self_contained))
    proto = program.model_proto
    # The exporter writes the newest version that it knows, which older runtimes refuse for no other reason.
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    return (with_preprocessing(proto, model.policy) if self_contained else proto).SerializeToString()


def _metadata(model: TrainedModel, self_contained: bool) -> dict[str, str]:
    """Return the file's metadata. Its `preprocessing` is what is left for the caller to do."""
    conversion, view = asdict(model.conversion), view_metadata(model.policy.evaluation)
    if self_contained:
        metadata = {"cpns_version": SELF_CONTAINED_VERSION, "preprocessing": conversion, "view": view}
    else:
        metadata = {"cpns_version": DEFAULT_VERSION, "preprocessing": conversion | view}
    return {key: json.dumps(value) for key, value in (metadata | {"classes": model.classes}).items()}


@torch.no_grad()
def _compare_pictures(model: TrainedModel, session: Any) -> tuple[float, bool]:
    """Return the largest difference from `predict` on two sizes of picture, and whether it passes."""
    patches = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8))
    side, differences = model.policy.size, []
    for size in ((3 * side + 1, 2 * side), (side // 2 + 1, side + 3)):
        picture = patches.resize(size, Image.Resampling.BICUBIC)
        exported = session.run(None, {"pictures": np.asarray(picture)[None]})
        expected = model.answers(model.preprocess(picture)[None])
        differences += [
            np.abs(ours - theirs.numpy()).max() for ours, theirs in zip(exported, expected, strict=True)
        ]
    return (difference := float(np.max(differences))), difference <= 0.02


@torch.no_grad()
def _compare_logits(model: TrainedModel, session: Any) -> tuple[float, bool]:
    """Return the logits' largest difference at another batch size than was traced, and whether it passes."""
    side = model.policy.size
    images = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    (exported,), expected = session.run(["logits"], {"images": images.numpy()}), model(images)
    difference = float(np.abs(exported - expected.numpy()).max())
    if difference <= 1e-3 * max(1, float(expected.abs().max())):
        return difference, True
    # A deep network that has hardly trained magnifies PyTorch's own rounding a million times.
    # Three images sample that error roughly, so the margin is wide.
    rounding = float((expected - deepcopy(model).double()(images.double())).abs().max())
    return difference, difference <= 30 * rounding
