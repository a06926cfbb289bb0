"""DALI's GPU decoder beside a training step: its memory, and the captures that it must not break."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, repeat

import numpy as np
import pytest
import torch

from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders.choice import open_loader
from cpns.pipelines.sampler import Request
from photos import photos

pytest.importorskip("nvidia.dali")
pytestmark = pytest.mark.gpu
POLICY = Policy(224, "resized", 0, True, 0, "none", 0, (0.5,) * 3, (0.25,) * 3)
LARGEST_BATCH = 288  # of the ImageNet command on eight GPUs


@pytest.fixture
def batches(tmp_path):
    """Returns endless batches of so many photos and views."""
    paths = photos(tmp_path)
    images = ImageSet(np.zeros(len(paths), np.int64), paths)
    loader = open_loader("dali", POLICY, torch.device("cuda", 0), max_batch=LARGEST_BATCH, workers=4)

    def endless(count, views):
        seeds = np.arange(views * count, dtype=np.uint64).reshape(views, count)
        return closing(loader.batches(images, repeat(Request(np.arange(count) % len(paths), seeds))))

    with closing(loader):
        yield endless


def test_the_two_pipelines_of_tagfex_take_little_memory(batches, record_property):
    """This reads the free memory of the whole GPU, so nothing else may be starting on it."""

    def free_gb():
        return (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) / 1e9

    before = free_gb()
    for views in (1, 2):
        with batches(128, views) as stream:
            next(stream)
    taken = before - free_gb()
    record_property("gb", round(taken, 2))
    assert taken < 4


def test_batches_can_be_loaded_and_dropped_during_a_capture(batches):
    counter, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    with batches(16, 2) as stream, ThreadPoolExecutor(1) as thread:

        def drop(count):
            with torch.cuda.stream(side):
                return sum(1 for _ in islice(stream, count))

        thread.submit(drop, 40).result()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            counter += 1
            assert thread.submit(drop, 20).result() == 20
            time.sleep(0.2)  # DALI frees what was dropped in a thread of its own
            counter += 1
    graph.replay()
    assert counter.item() == 2
