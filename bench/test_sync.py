"""What `cpns sync` costs against training anew, and how the work beside the backbone grows with a folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from test_upkeep import DEFAULT, seconds_of

from cpns.engine import api
from cpns.engine.evaluation.features import FeatureReader

_TIMED_PHOTOS = 200


def write_scenes(root, classes, indices, side=256):
    """Smooth JPEGs, of which every tenth is a cropped copy of the one before."""
    for label in range(classes):
        (folder := root / f"class{label:04d}").mkdir(parents=True, exist_ok=True)
        for index in indices:
            is_copy = index % 10 == 9
            pixels = np.random.default_rng([label, index - is_copy]).integers(
                256, size=(12, 12, 3), dtype=np.uint8
            )
            box = (0.2, 0.2, 12, 12) if is_copy else None
            Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR, box).save(
                folder / f"{index}.jpg"
            )
    return root


def test_sync_after_ten_changes_among_ten_thousand_photos(benchmark, tmp_path, monkeypatch):
    """`sync` is timed whole, as a process. Training anew is the sum of two measured parts.

    One is a real run on the folder, but with random features. The other is the backbone's pass, timed on
    200 photos and scaled. That saves a quarter of an hour, and leaves out the start of a process.
    """
    pytest.importorskip("timm")
    small = write_scenes(tmp_path / "small", 2, range(_TIMED_PHOTOS // 2))
    timed = api.train(*DEFAULT, "method=ncm", f"data.root={small}", f"run.dir={tmp_path / 'timed'}")
    backbone = timed["time"]["features"] * 10_000 / _TIMED_PHOTOS

    def random_features(reader, extractors, images, ids):
        centres = torch.randn(10, extractors[0].width, generator=torch.Generator().manual_seed(0))
        yield centres[images.labels[ids]] + 3 * torch.randn(len(ids), centres.shape[1])

    monkeypatch.setattr(FeatureReader, "in_rounds", random_features)
    data = write_scenes(tmp_path / "data", 10, range(1000))
    first = api.train(*DEFAULT, f"data.root={data}", f"run.dir={tmp_path / 'run'}")
    anew = backbone + first["seconds"]

    write_scenes(data, 4, [1000])
    for index in range(3):
        (data / f"class0005/{index}.jpg").rename(data / f"class0006/moved{index}.jpg")
        (data / f"class0007/{index}.jpg").unlink()
    arguments = ("sync", tmp_path / "run", "--data", data, "--out", tmp_path / "synced")
    spent = sum(os.times()[2:4])
    seconds = benchmark.pedantic(seconds_of, arguments, rounds=1)
    benchmark.extra_info["cpu_seconds"] = sum(os.times()[2:4]) - spent
    synced = json.loads((tmp_path / "synced/results.json").read_text())
    assert synced["chosen"] == first["chosen"] and synced["evidence"]["images"] == 10_001
    print(
        f"\nsync {seconds:.1f} s ({synced['seconds']:.1f} solving), anew {anew:.0f} s: 1/{anew / seconds:.1f}"
    )
    benchmark.extra_info |= {"seconds": seconds, "anew_seconds": anew, "backbone_seconds": backbone}


@pytest.mark.parametrize("larger", [(10, 3000), (100, 300)], ids=["photos", "classes"])
def test_time_and_memory_grow_no_faster_than_the_photos(benchmark, tmp_path, larger):
    """A small backbone, and fewer columns than photos, since below that the dual's cost grows faster."""

    def measure(classes, count):
        data = write_scenes(tmp_path / f"data{classes}x{count}", classes, range(count), side=32)
        settings = ["method=ranpac", "method.columns=1500", "scenario.increment=100"]
        settings += [
            "model.widths=[8,384]",
            "model.strides=[4,4]",
            f"data.root={data}",
            f"run.dir={data}-run",
        ]
        command = [sys.executable, Path(__file__).with_name("test_growth.py"), *settings]
        used = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        results = json.loads(Path(f"{data}-run/results.json").read_text())
        return used | {"solving_seconds": results["time"]["solving"], "groups": results["evidence"]["groups"]}

    small, large = benchmark.pedantic(lambda: [measure(10, 300), measure(*larger)], rounds=1)
    print(f"\n{small}\n{large}")
    benchmark.extra_info |= large | {"seconds": large["cpu_seconds"], "smaller": small}
    assert large["peak_mb"] < 10 * small["peak_mb"] and large["cpu_seconds"] < 10 * small["cpu_seconds"]
