"""Indexing a `folder` dataset and building its scenario, which must cost no more a file as files grow.

Each size is measured in a process of its own, by CPU time, so that other work on the machine matters little.
"""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from cpns.configs.schema import DataSettings
from cpns.engine.runs.images import match_images
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.scan import scan_images
from cpns.pipelines.scenario import build_scenario, class_order, split_into_tasks

SIZES = (130_000, 1_300_000)


def make_tree(root, files, images_a_class):
    """Hard links to a few tiny JPEGs. ext4 allows 65,000 links to a file."""
    jpeg = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(jpeg, "JPEG")
    for row in range(files):
        folder = f"{root}/class{row // images_a_class:05d}"
        if row % images_a_class == 0:
            os.mkdir(folder)
        path = f"{folder}/IMG_{row:07d}.jpg"
        if row % 30_000 == 0:
            source = Path(path)
            source.write_bytes(jpeg.getvalue())
        else:
            os.link(source, path)


def megabytes(field):
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def start_up(root):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak resident size
    before, start = megabytes("VmRSS"), time.process_time()
    # All these files are copies of one, so with the search for copies none could be held out.
    dataset = load_dataset("folder", root, DataSettings(layout="legacy"))
    indexed = time.process_time()

    def cut_into_tasks():
        order = class_order(dataset.class_names, "shuffled", 1993, None)
        return build_scenario(dataset, order, split_into_tasks(len(order), None, 10), validation=0.1)

    scenario = replace(cut_into_tasks(), train=dataset.train, test=dataset.test)
    survey_start = time.process_time()
    marks = scan_images(scenario, own_images=True).records
    surveyed = time.process_time()
    match_images(marks, marks, len(dataset.class_names), set())
    for images in scenario.splits.values():
        images.keys()
    return {
        "files": len(dataset.train) + len(dataset.test),
        "index_seconds": indexed - start + surveyed - survey_start,
        "fingerprint_seconds": time.process_time() - surveyed,  # hashing the names again, and comparing
        # The best of several: a single one is so short that it can take twice as long as the next.
        "scenario_seconds": min(timeit.repeat(cut_into_tasks, timer=time.process_time, repeat=10, number=1)),
        "peak_mb": megabytes("VmHWM") - before,
    }


@pytest.mark.parametrize("images_a_class", [1300, 65])
def test_start_up_grows_no_faster_than_the_files(benchmark, images_a_class):
    """The classes grow with the files, so work for each pair of them would grow a hundredfold."""

    def measure(files):
        with tempfile.TemporaryDirectory() as root:
            make_tree(root, files, images_a_class)
            return json.loads(subprocess.check_output([sys.executable, __file__, root]))

    small, large = benchmark.pedantic(lambda: [measure(files) for files in SIZES], rounds=1)
    print(f"\n{small}\n{large}")
    seconds = large["index_seconds"] + large["scenario_seconds"]
    benchmark.extra_info |= large | {"seconds": seconds, "items_per_second": SIZES[1] / seconds}
    benchmark.extra_info["smaller"] = small
    assert (small["files"], large["files"]) == SIZES
    for figure in ("index_seconds", "fingerprint_seconds", "scenario_seconds", "peak_mb"):
        assert large[figure] < 15 * small[figure]  # ten times the files, and room for noise


if __name__ == "__main__":
    print(json.dumps(start_up(Path(sys.argv[1]))))
