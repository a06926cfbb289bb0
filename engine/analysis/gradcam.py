"""`cpns gradcam`: where two runs find their evidence in the same images (Selvaraju et al., 2017)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

from cpns.configs.errors import UserError, did_you_mean
from cpns.engine.analysis import output
from cpns.engine.analysis.names import short_names, shorten
from cpns.engine.analysis.table import printable
from cpns.engine.inference.trained import TrainedModel, load_model
from cpns.engine.models.backbones import pool
from cpns.engine.models.blocks import feature_maps
from cpns.engine.models.heads import Classifier
from cpns.pipelines.datasets.folders import find_images
from cpns.pipelines.decode import decode, read_file
from cpns.pipelines.index import name_list

_IMAGES_IN_A_COLUMN = 4
_MAX_IMAGES = 100


class Explanation(NamedTuple):
    label: int
    probability: float
    heat: Tensor  # [h, w], the size of the last feature maps


def explain(model: Classifier, image: Tensor, label: int | None, extractor: int | None) -> Explanation:
    """Compute Grad-CAM for `label` or else the predicted class, on all feature maps or one extractor's.

    The extractors' maps are channels of one layer, so they are summed before the ReLU: what one holds against
    a class cancels what another holds for it.
    """
    with torch.no_grad():
        maps = list(feature_maps(model.extractors, image[None]))  # each [1, width, h, w]
    with torch.enable_grad():
        logits = model.read(torch.cat([pool(each.requires_grad_()) for each in maps], dim=1))[0]
        label = int(logits.argmax()) if label is None else label
        gradients = torch.autograd.grad(logits[label], maps)
    shares = [
        torch.einsum("c,chw->hw", pool(gradient)[0], each.detach()[0])
        for gradient, each in zip(gradients, maps, strict=True)
    ]
    heat = torch.stack(shares).sum(0) if extractor is None else shares[extractor]
    return Explanation(label, logits.softmax(0)[label].item(), heat.relu())


def write_gradcam(
    runs: Sequence[Path],
    sources: Sequence[Path],
    out: Path,
    *,
    label: str | None,
    extractor: int | None,
    images: int,
) -> tuple[int, int]:
    """Write the figure to `out`. Return how many images it shows, and how many were found."""
    if out.suffix[1:].lower() not in output.FIGURE_FORMATS:
        raise UserError(f"--out must name a .png, .pdf or .svg file, and is {out}.")
    if not 1 <= images <= _MAX_IMAGES:
        raise UserError(f"--images must be from 1 to {_MAX_IMAGES}.")

    found = find_images(sources)
    if out.exists() and any(os.path.exists(path) and out.samefile(path) for path in found):
        raise UserError(f"{out} is one of the images to explain. Choose another --out.")
    # Evenly spread, so that a folder of classes shows more than its first one.
    paths = [found[index] for index in np.linspace(0, len(found) - 1, min(images, len(found)), dtype=int)]
    models = [load_model(run) for run in runs]
    for run, model in zip(runs, models, strict=True):
        _check_choices(run, model, label, extractor)
    extractor = None if extractor is None else extractor - 1
    with output.figure_style():
        figure = _draw(models, short_names(runs), paths, label, extractor)
        output.write_figure(figure, out)
    return len(paths), len(found)


def _check_choices(run: Path, model: TrainedModel, label: str | None, extractor: int | None) -> None:
    if label is not None and label not in model.classes:
        hint = did_you_mean(label, model.classes) or f" It has {name_list(list(map(repr, model.classes)))}."
        raise UserError(f"The run in {run} has not learnt the class {label!r}.{hint}")
    if extractor is not None and not 1 <= extractor <= len(model.extractors):
        raise UserError(f"--extractor must be from 1 to {len(model.extractors)} for the run in {run}.")


def _draw(
    models: Sequence[TrainedModel],
    names: Sequence[str],
    paths: Sequence[str],
    label: str | None,
    extractor: int | None,
) -> Figure:
    blocks = 1 if len(paths) <= _IMAGES_IN_A_COLUMN else 2
    lines = -(-len(paths) // blocks)
    figure = Figure((5.7 * blocks, 0.3 + 2.05 * lines))
    cells = figure.subplots(lines, 3 * blocks, squeeze=False).reshape(-1, 3)
    for axes in cells.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for (plain, *overlays), path in zip(cells, paths, strict=False):
        encoded = read_file(path)
        images = [model.preprocess(decode(encoded, path, model.conversion)) for model in models]
        _show(plain, models[0], images[0], _tail("/".join(Path(path).parts[-2:])))
        for axes, model, image in zip(overlays, models, images, strict=True):
            found = explain(model, image, None if label is None else model.classes.index(label), extractor)
            _show(axes, model, image, f"{shorten(model.classes[found.label], 22)} ({found.probability:.0%})")
            heat = F.interpolate(found.heat[None, None], image.shape[1:], mode="bilinear")[0, 0].numpy()
            axes.imshow(heat, "turbo", vmin=0, vmax=heat.max() or 1, alpha=0.45, interpolation="bilinear")
    for top in cells[:blocks]:
        for axes, name in zip(top, ["Image", *names], strict=True):
            axes.set_title(printable(_tail(name)), weight="bold", size=8)
    return figure


def _show(axes: Axes, model: TrainedModel, image: Tensor, caption: str) -> None:
    """Draw the crop that the model sees, since the heat map covers only that."""
    pixels = image.permute(1, 2, 0) * torch.tensor(model.policy.std) + torch.tensor(model.policy.mean)
    axes.imshow(pixels.clamp(0, 1).numpy())
    axes.set_xlabel(printable(caption), size=8)


def _tail(name: str, length: int = 28) -> str:
    """Shorten a name from the left, since files and runs differ most at the end."""
    return name if len(name) <= length else "..." + name[3 - length :]
