"""JPEGs of ImageNet's size, and a tree of its shape that is made of them."""

import os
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
