"""Strong two-view batches from each loader. `torchvision` is Pillow, with a worker for each core."""

from contextlib import closing
from itertools import count

import numpy as np
import pytest

from cpns.engine.runs.data import make_loader
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.index import ImageSet
from cpns.pipelines.sampler import Request, draw_view_seeds
from photos import photos
from workloads import DEVICE, configure


def image_set(dataset, folder):
    if dataset == "cifar100":
        pixels = np.random.default_rng(0).integers(256, size=(64, 32, 32, 3), dtype=np.uint8)
        return ImageSet(np.zeros(64, np.int64), pixels=pixels)
    paths = photos(folder)
    return ImageSet(np.zeros(len(paths), np.int64), paths)


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        *(("cifar100", name) for name in ("resident", "dali", "torchvision")),
        *(("imagenet1k", name) for name in ("dali", "torchvision")),
    ],
)
def test_loader(measure, tmp_path, dataset, name):
    if name == "dali":
        pytest.importorskip("nvidia.dali")
    config, _ = configure(dataset, "method=tagfex")
    size = config.train.batch_size = 128 if dataset == "cifar100" else config.train.batch_size
    images, random = image_set(dataset, tmp_path), np.random.default_rng(1)
    batches_a_round = max(40, 2048 // size)  # far more than any loader reads ahead
    requests = (
        Request(random.integers(len(images), size=size), draw_view_seeds(random, 2, size)) for _ in count()
    )
    with closing(make_loader(name, config, Ranks(DEVICE))) as loader:
        batches = loader.batches(images, requests)

        def work():
            for _ in range(batches_a_round):
                next(batches)

        measure(work, items=2 * size, steps=batches_a_round)
