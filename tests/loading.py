"""Policies, pictures and requests that the tests of the loaders share."""

import importlib.util
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from cpns.pipelines.augment.pillow_views import evaluation_tensor
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.index import Conversion, ImageSet
from cpns.pipelines.loaders.choice import open_loader
from cpns.pipelines.sampler import Request

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_DALI = bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))
needs_dali = pytest.mark.skipif(not HAS_DALI, reason="needs DALI")
DALI = pytest.param("dali", marks=needs_dali)
every_loader = pytest.mark.parametrize("name", ["resident", "torchvision", DALI])
resizing_loaders = pytest.mark.parametrize("name", ["torchvision", DALI])

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PAD = Policy(16, "pad", 4, True, 63 / 255, "cifar10", 8, MEAN, STD, fill=121)
RESIZED = Policy(56, "resized", 0, True, 63 / 255, "none", 0, MEAN, STD)
# Tolerances in 8-bit levels. nvJPEG does not round as libjpeg does.
EXACT = 1e-3
JPEG_LEVELS = 4 if DEVICE.type == "cuda" else EXACT
MEAN_RESIZED_LEVELS = 1.5 if DEVICE.type == "cuda" else 0.5


def picture(seed, height=16, width=16):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_set(paths, **options):
    return ImageSet(np.zeros(len(paths), np.int64), [str(path) for path in paths], **options)


def own_images(root, files):
    """A `folder` dataset whose class `a` trains on copies of `files`, and that class's images."""
    for folder, members in (("train/a", files), ("train/b", files[:1]), ("val/a", files[:1])):
        (root / folder).mkdir(parents=True)
        for file in members:
            shutil.copy(file, root / folder)
    picture(99).save(root / "val/a/other.png")  # the copy there is not scored
    images = load_dataset("folder", root).train.select(range(len(files)))
    return replace(images, conversion=Conversion(honour_exif=True))


def predicted_view(path, policy, honour_exif=True):
    with Image.open(path) as opened_picture:
        return levels(evaluation_tensor(opened_picture, policy, Conversion(honour_exif))[None])[0]


def request(ids, views=0, seed=0):
    seeds = np.random.default_rng(seed).integers(0, 2**64, (views, len(ids)), dtype=np.uint64)
    return Request(np.array(ids, np.int64), seeds if views else None)


def opened(name, policy, workers=0, max_batch=32):
    return closing(open_loader(name, policy, DEVICE, max_batch=max_batch, workers=workers))


def levels(batch):
    """A batch back on the scale of 8-bit pixels, [n, size, size, 3]."""
    return (batch.cpu().permute(0, 2, 3, 1).numpy() * STD + MEAN) * 255


def load(name, policy, images, requests=None, workers=0):
    with opened(name, policy, workers) as loader:
        return levels(torch.cat(list(loader.batches(images, requests or [request(range(len(images)))]))))


def save_sideways(path, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100, subsampling=0)


def without_tables(jpeg):
    """Still a whole JPEG by its first and last bytes and its header, so only a decoder sees the damage."""
    return jpeg.replace(b"\xff\xdb", b"\xff\xfe")
