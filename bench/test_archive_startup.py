"""The ImageNet command's start from archives of the real number of members, up to its first step.

Each start is a process of its own, measured by CPU time, so that other work on the machine matters little.
It has one rank's 16 images a step, and does all that the first of eight ranks does.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from test_startup import megabytes

from cpns.engine import api
from cpns.engine.training.step import TrainStep
from cpns.pipelines.index import hash64
from photos import photos, write_tar

TRAIN, VAL = 1_281_167, 50_000
WNIDS = [f"n{number:08d}" for number in range(1000)]


def write_archives(root):
    """2 GB. The two images of each class and split that a start samples are photos, and the rest tiny."""
    Image.new("L", (8, 8)).save(tiny := io.BytesIO(), "JPEG")
    full, random = [Path(path).read_bytes() for path in photos(root)], np.random.default_rng(0)

    def members(names, prefix=""):
        sampled = sorted(names, key=lambda name: hash64(f"{prefix}{name}".encode()))[:2]
        for name in random.permutation(names).tolist():
            yield name, full[random.integers(len(full))] if name in sampled else tiny.getvalue()

    def class_archive(label):
        names = [f"{WNIDS[label]}_{number}.JPEG" for number in range(label, TRAIN, 1000)]
        return f"{WNIDS[label]}.tar", write_tar(io.BytesIO(), members(names, f"{WNIDS[label]}/")).getvalue()

    val = [f"ILSVRC2012_val_{number + 1:08d}.JPEG" for number in range(VAL)]
    with open(root / "ILSVRC2012_img_train.tar", "wb") as file:
        write_tar(file, map(class_archive, random.permutation(1000)))
    with open(root / "ILSVRC2012_img_val.tar", "wb") as file:
        write_tar(file, (member for label in range(1000) for member in members(val[label::1000])))
    (root / "val.txt").write_text("".join(f"{name} {WNIDS[row % 1000]}\n" for row, name in enumerate(val)))


class FirstStep(BaseException):
    """Ends the run when its first batch is ready."""


def start(root, run):
    import nvidia.dali  # noqa: F401

    settings = ["+exp=imagenet1k_tagfex_cpns", "train.batch_size=16", "data.loader=dali", "data.workers=2"]
    figures = {"import_seconds": time.process_time(), "import_mb": megabytes("VmRSS")}

    def first_step(*_):
        figures["seconds"] = time.process_time() - figures["import_seconds"]
        figures["peak_mb"] = megabytes("VmHWM")  # of the whole process, with the imports
        # The libraries' code is mapped from files, and all the ranks of a node share one copy of it.
        figures["private_mb"] = figures["peak_mb"] - megabytes("RssFile")
        raise FirstStep

    with patch.object(TrainStep, "__call__", first_step), pytest.raises(FirstStep):
        api.train(*settings, f"data.root={root}", f"run.dir={run}")
    with np.load(Path(run) / "fingerprint.npz") as fingerprint:
        return figures | {"files": len(fingerprint["train"]) + len(fingerprint["test"])}


def test_second_start_from_archives(benchmark):
    pytest.importorskip("nvidia.dali")

    def measure(root, run):
        # Without a GPU, since CUDA's own memory and start-up are not what is measured.
        variables = {"XDG_CACHE_HOME": f"{root}/cache", "CUDA_VISIBLE_DEVICES": ""}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, __file__, f"{root}/data", f"{root}/{run}"]
        return json.loads(subprocess.check_output(command, env=os.environ | variables).splitlines()[-1])

    with tempfile.TemporaryDirectory() as root:
        (data := Path(root, "data")).mkdir()
        write_archives(data)
        first = measure(root, "first")
        second = benchmark.pedantic(measure, (root, "second"), rounds=1)
        cache_mb = sum(file.stat().st_size for file in Path(root, "cache/cpns").iterdir()) / 1e6
    print(f"\nfirst start: {first}\nsecond start: {second}\ncache: {cache_mb:.1f} MB")
    benchmark.extra_info |= second | {"items_per_second": second["files"] / second["seconds"]}
    benchmark.extra_info |= {"first_start": first, "cache_mb": cache_mb}
    assert second["files"] == TRAIN + VAL
    assert second["seconds"] < 15
    assert second["private_mb"] < 1000


if __name__ == "__main__":
    print(json.dumps(start(*sys.argv[1:])))
