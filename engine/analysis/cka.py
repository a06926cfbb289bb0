"""`cpns cka`: how alike a run's extractors are, layer by layer."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.stored import restore_config
from cpns.engine.analysis import output
from cpns.engine.analysis.alignment import SMALLEST_BATCH, layer_alignment
from cpns.engine.analysis.names import short_names
from cpns.engine.analysis.table import Cell, Table, printable
from cpns.engine.inference.trained import TrainedModel, load_model
from cpns.engine.runs.data import convert_for_model, make_scenario
from cpns.engine.runtime.ranks import choose_device
from cpns.engine.storage.run_folder import finished_checkpoint
from cpns.pipelines.datasets.folders import find_images
from cpns.pipelines.decode import load_picture
from cpns.pipelines.index import ImageSet

Alignments = dict[str, NDArray[np.float64]]  # by run: [layers, extractors, extractors]


def write_cka(
    runs: Sequence[Path],
    out: Path,
    *,
    data: Path | None,
    images: int,
    batch_size: int,
    device: str,
    vector: str,
) -> dict[str, NDArray[np.float64]]:
    """Write the tables and figures of CKA to `out`, and return each run's mean by layer."""
    if min(images, batch_size) < SMALLEST_BATCH:
        raise UserError(f"--images and --batch-size must be {SMALLEST_BATCH} or more.")

    chosen, alignments = choose_device(device), {}
    for run, name in zip(runs, short_names(runs), strict=True):
        model = load_model(run)
        if len(model.extractors) < 2:
            raise UserError(
                f"The model in {run} has one extractor, and CKA compares two. "
                "Use a run of two tasks or more, by a method that adds extractors."
            )
        batches = _batches(model, _images(run, model, data), images, batch_size)
        extractors = model.to(chosen).extractors
        alignments[printable(name)] = layer_alignment(extractors, (b.to(chosen) for b in batches)).numpy()

    by_layer = _layers_table(alignments)
    output.write_table(by_layer, out)
    output.write_table(_pairs_table(alignments), out)
    with output.figure_style():
        for name, figure in (("cka", _layers_chart(alignments)), ("cka-pairs", _pairs_chart(alignments))):
            for suffix in ("png", vector):
                output.write_figure(figure, out / f"{name}.{suffix}")
    return {name: _of_pairs(alignment).mean(1) for name, alignment in alignments.items()}


def _images(run: Path, model: TrainedModel, folder: Path | None) -> ImageSet:
    if folder:
        paths = find_images([folder])
        return ImageSet(np.zeros(len(paths), np.int64), paths, conversion=model.conversion)
    config = restore_config(finished_checkpoint(run)["config"])
    try:
        test = convert_for_model(make_scenario(config), config).test
    except UserError as error:
        error.add_note(f"That is the data of {run}. To use other images, add --data FOLDER.")
        raise
    return test.select(np.flatnonzero(test.labels < len(model.classes)))


def _batches(model: TrainedModel, images: ImageSet, count: int, batch_size: int) -> Iterator[Tensor]:
    """Yield shuffled batches, alike for all runs. A batch of one class would hide how classes differ."""
    if len(images) < SMALLEST_BATCH:
        raise UserError(
            f"CKA needs {SMALLEST_BATCH} images or more, and there are {len(images)}. Set --data."
        )
    drawn = np.random.default_rng(0).permutation(len(images))[:count]
    for rows in np.array_split(drawn, max(1, len(drawn) // batch_size)):
        yield torch.stack([model.preprocess(load_picture(images, row)) for row in rows.tolist()])


def _of_pairs(alignment: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the CKA of each distinct pair of extractors, [layers, pairs]."""
    first, second = np.triu_indices(alignment.shape[1], 1)
    return alignment[:, first, second]


def _layers_table(alignments: Alignments) -> Table:
    records: list[dict[str, Cell]] = [
        {"Run": name, "Layer": layer, "CKA": pairs.mean(), "Lowest": pairs.min(), "Highest": pairs.max()}
        for name, alignment in alignments.items()
        for layer, pairs in enumerate(_of_pairs(alignment), 1)
    ]
    return Table("cka", "CKA by layer", records, decimals=3)


def _pairs_table(alignments: Alignments) -> Table:
    records: list[dict[str, Cell]] = [
        {"Run": name, "Layer": layer, "Older": older + 1, "Newer": newer + 1, "CKA": square[older, newer]}
        for name, alignment in alignments.items()
        for layer, square in enumerate(alignment, 1)
        for older, newer in combinations(range(len(square)), 2)
    ]
    return Table("cka-pairs", "CKA of each pair of extractors", records, decimals=3)


def _layers_chart(alignments: Alignments) -> Figure:
    figure = Figure((6, 3.8 + 0.2 * len(alignments)))
    axes = figure.subplots()
    for pairs in map(_of_pairs, alignments.values()):
        layers = range(1, len(pairs) + 1)
        (line,) = axes.plot(layers, pairs.mean(1), "o-")
        axes.fill_between(layers, pairs.min(1), pairs.max(1), color=line.get_color(), alpha=0.12, lw=0)
    axes.set(xlabel="Layer, from shallow to deep", ylabel="Linear CKA", ylim=(-0.02, 1.02))
    axes.set_xticks(range(1, max(map(len, alignments.values())) + 1))
    axes.set_title("Mean and range over all pairs of a run's extractors")
    figure.legend(axes.lines, list(alignments), loc="outside lower center")
    return figure


def _pairs_chart(alignments: Alignments) -> Figure:
    figure = Figure((10, 3.1 * len(alignments)))
    strips = figure.subfigures(len(alignments), squeeze=False)[:, 0]
    for strip, (name, alignment) in zip(strips, alignments.items(), strict=True):
        layers, extractors = sorted({0, len(alignment) // 2, len(alignment) - 1}), alignment.shape[1]
        extent = (0.5, extractors + 0.5, extractors + 0.5, 0.5)
        ticks = range(1, extractors + 1, -(-extractors // 11))
        panels = strip.subplots(1, len(layers), squeeze=False)[0]
        for axes, layer in zip(panels, layers, strict=True):
            image = axes.imshow(
                alignment[layer], "magma", vmin=0, vmax=1, extent=extent, interpolation="none"
            )
            axes.set(title=f"Layer {layer + 1}", xlabel="Extractor", xticks=ticks, yticks=ticks)
            axes.grid(False)
        strip.colorbar(image, ax=panels, label="Linear CKA")
        strip.suptitle(name)
    return figure
