"""Small folders of images, and commands on them as a user gives them."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from cpns.engine import cli
from support import ON_CPU

CLASSES = ("ant", "bee", "cat", "dog")
SMALL = (
    *("+exp=folder", "model.backbone=convnet", "model.widths=[8,16]", "model.strides=[2,2]"),
    *("data.image_size=16", "train.max_steps=2", "scenario.increment=2", "data.workers=0"),
    *("memory.per_class=3", *ON_CPU),
)


def noise(seed, side=20):
    random = np.random.default_rng(zlib.crc32(str(seed).encode()))
    return Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8))


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    return path


def write_classes(root, names=CLASSES, count=10, suffix="png", picture=noise):
    """No two images are alike. `picture` is called with a text that no other call gets."""
    for name in names:
        for index in range(count):
            save(picture(f"{root.name}/{name}/{index}"), root / name / f"{index}.{suffix}")
    return root


def command(*arguments):
    return cli.main(list(map(str, arguments)))


def learn(data, run, *settings):
    return command("train", *SMALL, f"data.root={data}", f"run.dir={run}", *settings)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def spoil(path):
    """In its middle, so that its size, its header and its closing bytes stay."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 100] = b"\xff" * 100
    path.write_bytes(content)
    return path
