"""Strong two-view batches from each loader. `torchvision` is Pillow, with a worker for each core."""

from contextlib import closing
from itertools import count

import numpy as np
import pytest
from PIL import Image

from cpns.engine import assembly
from cpns.engine.ranks import Ranks
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loader import Request
from cpns.pipelines.plan import draw_view_seeds
from workloads import DEVICE, configure


def image_set(dataset, folder):
    """Smooth colours under noise; as JPEGs they have about the size of ImageNet's."""
    random = np.random.default_rng(0)
    width, height = (32, 32) if dataset == "cifar100" else (500, 375)
    coarse = random.integers(30, 226, size=(64, 6, 6, 3), dtype=np.uint8)
    smooth = np.stack([np.asarray(Image.fromarray(picture).resize((width, height))) for picture in coarse])
    pixels = (
        (smooth + random.integers(-20, 21, size=smooth.shape, dtype=np.int16)).clip(0, 255).astype(np.uint8)
    )
    if dataset == "cifar100":
        return ImageSet(np.zeros(64, np.int64), pixels=pixels)
    paths = [str(folder / f"{index}.jpg") for index in range(64)]
    for path, picture in zip(paths, pixels, strict=True):
        Image.fromarray(picture).save(path, quality=92)
    return ImageSet(np.zeros(64, np.int64), paths=paths)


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
    random, batches_a_round = np.random.default_rng(1), 40  # far more than any loader reads ahead
    requests = (Request(random.integers(64, size=size), draw_view_seeds(random, 2, size)) for _ in count())
    with closing(assembly.make_loader(name, config, Ranks(DEVICE))) as loader:
        batches = loader.batches(image_set(dataset, tmp_path), requests)

        def work():
            for _ in range(batches_a_round):
                next(batches)

        measure(work, items=2 * size, steps=batches_a_round)
