"""How a loader is chosen and checked at start-up, and that it leaks nothing."""

import gc
import multiprocessing
import os
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from cpns.configs.errors import UserError
from cpns.pipelines.loaders.check import check_loader
from cpns.pipelines.loaders.choice import choose_loader
from cpns.pipelines.reading import READERS
from loading import (
    HAS_DALI,
    MEAN,
    PAD,
    RESIZED,
    every_loader,
    file_set,
    load,
    needs_dali,
    opened,
    request,
    resizing_loaders,
    without_tables,
)


def resources():
    """Threads, open files, child processes and resident megabytes."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    # The readers start as they are needed, up to their number.
    counts[0] -= min(READERS, sum(thread.name.startswith("cpns-read") for thread in threading.enumerate()))
    return np.array(
        [*counts, len(multiprocessing.active_children()), pages * os.sysconf("SC_PAGESIZE") >> 20]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@every_loader
@pytest.mark.parametrize("calls", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_threads_files_and_memory_do_not_grow_with_finished_or_abandoned_iterators(
    name, calls, small, photos
):
    policy, images = (PAD, small) if name == "resident" else (RESIZED, photos)

    def use(loader, times):
        for call in range(times):
            with closing(loader.batches(images, [request(range(6), call % 3)] * 6)) as batches:
                next(batches) if call % 2 else list(batches)

    with opened(name, policy, workers=1) as loader:
        use(loader, 6)
        before = resources()
        use(loader, calls)
        assert (resources() - before <= [2, 2, 0, 40]).all()


def test_auto_picks_by_policy_device_and_what_is_installed(small, photos, monkeypatch, caplog):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert choose_loader("auto", PAD, small, gpu)[0] == "resident"
    assert choose_loader("auto", RESIZED, photos, cpu)[0] == "torchvision"
    assert choose_loader("auto", RESIZED, photos, gpu)[0] == ("dali" if HAS_DALI else "torchvision")
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert choose_loader("auto", RESIZED, photos, gpu) == ("torchvision", "DALI is not installed")
    assert caplog.records[-1].levelname == "WARNING" and "Pillow will decode" in caplog.text
    for name, remedy in (("dali", "nvidia-dali-cuda"), ("resident", "resized crops")):
        with pytest.raises(UserError, match=remedy):
            choose_loader(name, RESIZED, photos, gpu)


@resizing_loaders
@pytest.mark.parametrize("max_batch", [1, 32])
def test_the_start_up_check_accepts_a_sound_loader(name, max_batch, photos):
    policy = replace(RESIZED, autoaugment="imagenet")
    with opened(name, policy, max_batch=max_batch) as loader:
        check_loader(loader, policy, photos)


@pytest.mark.parametrize(
    ("fault", "kind"), [({"mean": MEAN[::-1]}, "evaluation"), ({"flip": False}, "training")]
)
def test_the_start_up_check_refuses_a_loader_that_makes_other_views(fault, kind, small):
    message = f"{kind} views .*\nSet data.loader=torchvision"
    with opened("resident", replace(PAD, **fault)) as loader, pytest.raises(UserError, match=message):
        check_loader(loader, PAD, small)


@needs_dali
def test_no_dali_pipeline_is_left_for_a_forked_workers_garbage_collector(photos, tmp_path):
    from nvidia.dali import Pipeline

    def running():
        return sum(type(item) is Pipeline and item._pipe is not None for item in gc.get_objects())

    (tmp_path / "bad.jpg").write_bytes(without_tables(Path(photos.paths[0]).read_bytes()))
    gc.collect()
    gc.disable()
    try:
        load("dali", RESIZED, photos)
        assert running() == 0
        with pytest.raises(UserError):
            load("dali", RESIZED, file_set([tmp_path / "bad.jpg"]))
        assert running() == 0
    finally:
        gc.enable()
