"""The `dali` loader on a file system that takes 20 ms to open a file, as a busy cluster's does."""

import builtins
import time
from contextlib import closing
from itertools import count

import numpy as np
import pytest

from cpns.configs.compose import load_config
from cpns.engine.runs.data import make_loader
from cpns.engine.runs.train import run
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.index import ImageSet
from cpns.pipelines.sampler import Request, draw_view_seeds
from photos import imagenet_tree, photos
from workloads import DEVICE

pytest.importorskip("nvidia.dali")


def slow_down(monkeypatch, seconds):
    open_now = builtins.open

    def open_later(path, *arguments, **keywords):
        if str(path).lower().endswith((".jpg", ".jpeg")):
            time.sleep(seconds)
        return open_now(path, *arguments, **keywords)

    monkeypatch.setattr(builtins, "open", open_later)


def test_reading_alone(measure, tmp_path, monkeypatch):
    """All that the loader does before the decoder, for one rank's 16 images a step."""
    paths, random, batches_a_round = photos(tmp_path), np.random.default_rng(0), 300
    images = ImageSet(np.zeros(len(paths), np.int64), paths)
    requests = (
        Request(random.integers(len(paths), size=16), draw_view_seeds(random, 2, 16)) for _ in count()
    )
    slow_down(monkeypatch, 0.02)
    with closing(make_loader("dali", load_config(["+exp=imagenet1k_tagfex"]), Ranks(DEVICE))) as loader:
        loader._run = loader._edit = lambda *_: None
        batches = loader.batches(images, requests)
        measure(lambda: [next(batches) for _ in range(batches_a_round)], items=16, steps=batches_a_round)


@pytest.mark.parametrize("milliseconds", [0, 20])
def test_whole_run(measure, tmp_path, monkeypatch, milliseconds):
    """From listing the files to `images.zip`, on so small a network that the data sets the pace."""
    settings = [
        *imagenet_tree(tmp_path, images_a_class=2),
        "method=der",
        "plugin=none",
        "scenario.max_tasks=2",
    ]
    settings += ["train.batch_size=16", "train.max_steps=100", "data.image_size=32", "model.backbone=convnet"]
    folders = (f"run.dir={tmp_path / str(number)}" for number in count())
    slow_down(monkeypatch, milliseconds / 1000)
    measure(lambda: run(load_config([*settings, next(folders)]), Ranks(DEVICE)), items=200 * 16)
