"""JPEGs of ImageNet's size, and a tree or archives of its shape that are made of them."""

import io
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

# Any folder of real photos will do, such as one class of ImageNet.
FOLDER = Path(os.environ.get("CPNS_PHOTOS") or Path(os.environ.get("CPNS_DATA", "data")) / "imagenet-sample")
REAL = sorted(path.absolute() for path in FOLDER.glob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))[
    :100
]


def photos(scratch):
    """The real ones, or without them smooth colours under noise, which compress about as well."""
    if REAL:
        return [str(path) for path in REAL]
    random, paths = np.random.default_rng(0), [str(scratch / f"{index}.jpg") for index in range(64)]
    for path in paths:
        smooth = Image.fromarray(random.integers(30, 226, size=(6, 6, 3), dtype=np.uint8)).resize((500, 375))
        noise = random.integers(-20, 21, size=(375, 500, 1))
        Image.fromarray((np.asarray(smooth) + noise).astype(np.uint8)).save(path, quality=92)
    return paths


def imagenet_tree(root, images_a_class):
    """Links for 1,000 classes, with one test image each. Returns the settings that train on them."""
    paths = photos(root)
    for label in range(1000):
        for split, count in (("train", images_a_class), ("val", 1)):
            (folder := root / split / f"n{label:08d}").mkdir(parents=True)
            for index in range(count):
                (folder / f"{index}.JPEG").symlink_to(paths[(label + index) % len(paths)])
    return "+exp=imagenet1k_tagfex_cpns", f"data.root={root}", "data.loader=dali"


def imagenet_archives(root, images_a_class):
    """`imagenet_tree`, as ImageNet is distributed. No unpacked image is left in the `data.root`."""
    (tree := root / "tree").mkdir(parents=True)
    preset, _, loader = imagenet_tree(tree, images_a_class)
    for folder in (tree / "val").iterdir():  # a flat archive needs a name for each image
        (folder / "0.JPEG").rename(folder / f"val_{folder.name}.JPEG")
    pack_imagenet(tree, root / "archives")
    shutil.rmtree(tree)
    return preset, f"data.root={root / 'archives'}", loader


def pack_imagenet(tree, root, seed=0):
    """Packs `train/<wnid>/` and `val/<wnid>/` into ImageNet's two archives, unsorted, and a `val.txt`."""
    root.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)

    def shuffled(paths):
        paths = sorted(paths)
        return [paths[row] for row in random.permutation(len(paths))]

    def files(paths):
        return ((path.name, path.read_bytes()) for path in shuffled(paths))

    classes = (
        (f"{folder.name}.tar", write_tar(io.BytesIO(), files(folder.iterdir())).getvalue())
        for folder in shuffled((tree / "train").iterdir())
    )
    val = list(tree.glob("val/*/*"))
    for split, members in (("train", classes), ("val", files(val))):
        with open(root / f"ILSVRC2012_img_{split}.tar", "wb") as file:
            write_tar(file, members)
    (root / "val.txt").write_text("".join(f"{path.name} {path.parent.name}\n" for path in val))
    return root


def write_tar(file, members):
    """Writes pairs of a name and its content to the open `file`, and returns that."""
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file
