"""What it costs to add to a run of `+exp=photos`. The weights are random, which changes no time or size."""

import json
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cpns.engine import api
from cpns.engine.models.frozen import FrozenStack

DEFAULT = ("+exp=photos", "model.pretrained=false")
# A cheap backbone, beside which all else weighs the most.
RESNET = (*DEFAULT, "model.backbone=timm/resnet18", "data.image_size=96")


def write_noise(root, labels, count):
    for label in labels:
        (folder := root / f"class{label:04d}").mkdir(parents=True)
        for index, pixels in enumerate(np.random.default_rng(label).integers(256, size=(count, 8, 8, 3))):
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return root


def seconds_of(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cpns.engine.cli", *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


@pytest.mark.parametrize("preset", [DEFAULT, RESNET], ids=["default", "resnet"])
def test_adding_a_class_to_a_hundred(benchmark, tmp_path, monkeypatch, preset):
    """The floor is `cpns predict` on the same photos, with a model of two class means.

    The hundred classes get random features, which saves a quarter of an hour.
    """
    pytest.importorskip("timm")
    monkeypatch.setattr(
        FrozenStack, "__call__", lambda stack, images: [torch.randn(len(images), stack.width)]
    )
    for name, classes, settings in (("large", 100, []), ("small", 2, ["method=ncm"])):
        data = write_noise(tmp_path / f"{name}-data", range(classes), 100)
        api.train(*preset, *settings, f"data.root={data}", f"run.dir={tmp_path / name}")
    new = write_noise(tmp_path / "new", [100], 100)

    def both(turn):
        adding = seconds_of("add", tmp_path / "large", "--data", new, "--out", tmp_path / f"added{turn}")
        return adding, seconds_of("predict", tmp_path / "small", new)

    turns = benchmark.pedantic(lambda: [both(turn) for turn in range(3)], rounds=1)
    adding, floor = map(statistics.median, zip(*turns, strict=True))
    print(f"\nadding {adding:.1f} s, the floor {floor:.1f} s: {adding / floor:.2f} times")
    benchmark.extra_info |= {"seconds": adding, "floor_seconds": floor}


def test_the_export_after_ten_additions(benchmark, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    api.train(
        *RESNET, f"data.root={write_noise(tmp_path / 'data', range(3), 30)}", f"run.dir={tmp_path / '0'}"
    )
    for step in range(10):
        api.add(
            tmp_path / str(step),
            write_noise(tmp_path / f"data{step}", [3 + step], 30),
            tmp_path / str(step + 1),
        )
    files = [tmp_path / f"{step}.onnx" for step in (0, 10)]
    for file in files:
        api.export(file.with_suffix(""), file)
    sessions, images = list(map(onnxruntime.InferenceSession, files)), np.zeros((32, 3, 96, 96), np.float32)

    def both():
        return [timeit.timeit(lambda: each.run(None, {"images": images}), number=3) / 3 for each in sessions]  # noqa: B023

    turns = benchmark.pedantic(lambda: [both() for _ in range(15)], rounds=1)
    first, last = map(statistics.median, zip(*turns, strict=True))
    sizes = [file.stat().st_size / 1e6 for file in files]
    print(f"\n{sizes[0]:.2f}, then {sizes[1]:.2f} MB; {first:.3f}, then {last:.3f} s for 32 images")
    benchmark.extra_info |= {"seconds": last, "first_seconds": first}
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize("larger", [(10, 5000), (100, 500)], ids=["photos", "classes"])
def test_memory_grows_no_faster_than_the_job(benchmark, tmp_path, larger):
    def measure(classes, count):
        data = write_noise(tmp_path / f"data{classes}x{count}", range(classes), count)
        settings = ["method=ranpac", "scenario.increment=100", "model.widths=[8,384]", "model.strides=[4,4]"]
        command = [
            sys.executable,
            Path(__file__).with_name("test_growth.py"),
            *settings,
            f"data.root={data}",
            f"run.dir={data}-run",
        ]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))

    small, large = benchmark.pedantic(lambda: [measure(10, 500), measure(*larger)], rounds=1)
    print(f"\n{small}\n{large}")
    benchmark.extra_info |= large | {"seconds": large["cpu_seconds"], "smaller": small}
    assert large["peak_mb"] < 10 * small["peak_mb"]
