"""Small runs of `+exp=photos`, on pictures whose classes a random network can tell apart."""

import shutil
import zlib

import numpy as np
import torch
from PIL import Image

from cpns.engine import api, load
from folders import noise, save
from support import ON_CPU, checkpoint_of

HERE = ("data.workers=0", *ON_CPU)
PHOTOS = (
    *("+exp=photos", "model.backbone=convnet", "model.widths=[8,32]", "model.strides=[2,2]"),
    *("data.image_size=16", "eval.batch_size=8", *HERE),
)
COLOURS = {
    "ant": (200, 60, 60),
    "bee": (60, 200, 60),
    "cat": (60, 60, 200),
    "dog": (200, 200, 60),
    "elk": (60, 200, 200),
    "fly": (200, 60, 200),
}
# With 30 photos a class, the first head has sums and the second solves the dual.
HEADS = {
    "primal": ("method.columns=40", "method.lam=0.001"),
    "dual": ("method.columns=300", "method.lam=0.001"),
    "ridge": ("method=ridge", "method.lam=0.001"),
    "ncm": ("method=ncm",),
}


def photo(name, index, size=(20, 20), spread=25):
    random = np.random.default_rng(zlib.crc32(f"{name}/{index}".encode()))
    pixels = COLOURS[name] + random.normal(0, spread, 3) + random.normal(0, 20, (*size, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_photos(root, names, indices=range(30), **options):
    """A class and an index give the same picture in any folder."""
    for name in names.split():
        for index in indices:
            save(photo(name, index, **options), root / name / f"{index}.png")
    return root


def train_on(data, run, *settings):
    return api.train(*PHOTOS, f"data.root={data}", f"run.dir={run}", *settings)


def add_and_discard(run, data, out, *settings):
    results = api.add(run, data, out, *HERE, *settings)
    shutil.rmtree(data)
    return results


def behaviour(run):
    """By class name, so that the order of the labels does not show."""
    model = load(run)
    pictures = [*(photo(name, 999) for name in COLOURS), noise(0)]
    with torch.no_grad():
        probabilities, rejection = model.answers(torch.stack(list(map(model.preprocess, pictures))))
    return dict(zip(model.classes, probabilities.T, strict=True)) | {None: rejection}


def kept_rows(run):
    checkpoint = checkpoint_of(run)
    columns = (checkpoint["features"][name].tolist() for name in ("labels", "digests", "held_out"))
    return sorted((checkpoint["classes"][label], *rest) for label, *rest in zip(*columns, strict=True))


def assert_same_model(run, other):
    assert kept_rows(run) == kept_rows(other)
    torch.testing.assert_close(behaviour(run), behaviour(other), atol=1e-5, rtol=0)
