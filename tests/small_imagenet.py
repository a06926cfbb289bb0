"""A tree of tiny images in the shape of ImageNet-1000."""

import numpy as np
from PIL import Image

WNIDS = [f"n{number:08d}" for number in range(1000)]
SUBSET = sorted(WNIDS[rank] for rank in np.random.RandomState(1993).permutation(1000)[:100])
TRAIN, VAL = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"
# With `support.TINY`, a run learns the first six classes.
SETTINGS = ("data.dataset=imagenet1k", "scenario.order=native")


def write_tree(root):
    """Every image differs. The first six classes have 11 training images, so that 10 sorts before 2."""
    random, tested = np.random.default_rng(0), 0
    for label, wnid in enumerate(WNIDS):
        train, val = (11, 3) if label < 6 else (1, 1)
        names = [f"train/{wnid}/{wnid}_{number}.JPEG" for number in range(train)]
        names += [f"val/{wnid}/ILSVRC2012_val_{tested + number + 2:08d}.JPEG" for number in range(val)]
        tested += val
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(root / name, "JPEG")
    return root
