"""Pictures are read as people see them, alike in training and in `predict`."""

import json
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from cpns.engine import load
from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training.step import TrainStep
from cpns.pipelines.decode import decode
from cpns.pipelines.index import Conversion
from folders import command, learn, noise, save, write_classes
from support import ROOT, checkpoint_of, results_of, write_class_folders

UNCHANGED = ("augment.crop=pad", "augment.flip=false", "augment.brightness=0", "scenario.max_tasks=1")


def levels(model, pixels):
    mean, std = torch.tensor([model.policy.mean, model.policy.std])[..., None, None]
    return ((pixels * std + mean) * 255).round()


def stripe(ink):
    """Under the clear ground lies the ink's own colour, as drawing programs save it."""
    pixels = np.full((16, 16, 4), (*ink, 0), np.uint8)
    pixels[:, :4, 3] = 255
    return Image.fromarray(pixels)


def make_distinct(data):
    """Give each file its own trailer, so that equal pictures are no copies and some can be held out."""
    for path in data.glob("*/*"):
        path.write_bytes(path.read_bytes() + bytes(path))


@pytest.fixture
def trained_on(monkeypatch):
    batches, real = [], TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", lambda *given: (batches.append(given[1]), real(*given)))
    return batches


@pytest.mark.parametrize("loader", ["resident", "torchvision", "dali"])
@pytest.mark.parametrize("kind", ["clear", "twelve bits"])
@pytest.mark.sampled(4)
def test_every_loader_trains_on_what_predict_sees(tmp_path, trained_on, caplog, loader, kind):
    caplog.set_level("INFO", "cpns")
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    deep = Image.fromarray(np.where(np.asarray(stripe((0, 0, 0)))[..., 3], 0, 4095).astype(np.uint16))
    data = write_classes(tmp_path / "data", picture=lambda _: stripe((0, 0, 0)) if kind == "clear" else deep)
    make_distinct(data)
    assert learn(data, tmp_path / "run", *UNCHANGED, f"data.loader={loader}") == 0
    model, expected = load(tmp_path / "run"), torch.tensor([0.0] * 4 + [255] * 12).expand(3, 16, 16)
    assert torch.equal(levels(model, trained_on[0][0]), expected)
    assert torch.equal(levels(model, model.preprocess(Image.open(data / "ant/0.png"))), expected)
    assert ("12 bits" in caplog.text and "data.bit_depth" in caplog.text) == (kind != "clear")


def test_a_drawing_of_any_colour_stays_visible(tmp_path):
    assert learn(write_classes(tmp_path / "data"), tmp_path / "run", *UNCHANGED, "data.image_size=20") == 0
    model = load(tmp_path / "run")
    inks = [(grey,) * 3 for grey in range(0, 256, 5)] + np.random.default_rng(0).integers(
        256, size=(50, 3)
    ).tolist()
    for ink in inks:
        path = save(stripe(ink).quantize(2), tmp_path / "palette.png")
        for picture in (stripe(ink), stripe(ink).convert("LA"), Image.open(path)):
            seen = levels(model, model.preprocess(picture))
            assert (seen[:, 0, 0] - seen[:, 0, -1]).abs().max() >= 40, (ink, picture.mode)


def test_benchmarks_and_released_models_drop_transparency_as_they_did(tmp_path):
    data, run = write_classes(tmp_path / "data", picture=lambda _: stripe((0, 0, 0))), tmp_path / "run"
    make_distinct(data)
    assert learn(data, run, "scenario.max_tasks=1") == 0
    stored = checkpoint_of(run)
    for name in ("transparency", "bit_depth"):
        stored["config"]["data"].pop(name, None)
    RunFolder(run).write_checkpoint(stored)
    (run / "config.yaml").unlink()
    assert learn(data, run) == 0 and len(results_of(run)["accuracy"]) == 2
    write_class_folders(tmp_path / "cifar", [3, 3])
    cifar = ("data.dataset=cifar100", "scenario.max_tasks=1")
    assert learn(tmp_path / "cifar", tmp_path / "benchmark", *cifar) == 0
    for model in map(load, (run, tmp_path / "benchmark", ROOT / "tests/fixtures/v1/icarl-none")):
        assert levels(model, model.preprocess(stripe((0, 0, 0)))).max() == 0


@pytest.mark.slow
def test_the_export_says_how_to_read_a_picture(tmp_path):
    onnx = pytest.importorskip("onnx")
    assert learn(write_classes(tmp_path / "data"), tmp_path / "run", "data.bit_depth=10") == 0
    found = []
    for run in (tmp_path / "run", ROOT / "tests/fixtures/v1/icarl-none"):
        assert command("export", run, "--out", tmp_path / "model.onnx") == 0
        metadata = {
            each.key: json.loads(each.value) for each in onnx.load(tmp_path / "model.onnx").metadata_props
        }
        found.append(
            (metadata["cpns_version"], *map(metadata["preprocessing"].get, ("transparency", "bit_depth")))
        )
    assert found == [(4, "show", 10), (4, "drop", 16)]


def test_deep_colour_images_that_are_nearly_black_are_refused(tmp_path, capsys):
    data = write_classes(tmp_path / "data")
    for path in data.glob("*/*"):
        with path.open("wb") as file:  # Pillow does not write 16-bit colour
            file.write(b"\x89PNG\r\n\x1a\n")
            PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
            PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(struct.pack(">B3H", 0, 1000, 900, 800)))
            PngImagePlugin.putchunk(file, b"IEND")
    make_distinct(data)
    assert learn(data, tmp_path / "run") == 1
    message = capsys.readouterr().err
    assert "10 bits" in message and "data.bit_depth=16" in message
    assert learn(data, tmp_path / "run", "data.bit_depth=16") == 0


def test_heic_is_read_upright_under_any_name(tmp_path, capsys):
    """The file holds 96 × 64 blue pixels, red at the top left, and asks for a quarter turn clockwise."""
    data, heic = write_classes(tmp_path / "data"), ROOT / "tests/fixtures/pictures/sideways.heic"
    paths = [shutil.copy(heic, data / "ant" / name) for name in ("IMG_1.HEIC", "IMG_2.jpg")]
    for path in paths:
        picture = decode(path.read_bytes(), str(path), Conversion(honour_exif=True))
        assert picture.size == (64, 96)
        corners = np.asarray(picture)[[5, 5, -5, -5], [5, -5, 5, -5]]
        assert corners.argmax(1).tolist() == [2, 0, 2, 2]
    assert learn(data, tmp_path / "run") == command("predict", tmp_path / "run", *paths) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_pictures_are_found_and_decoded_without_pytorch():
    program = "import sys, cpns.pipelines.datasets.folders; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def odd_metadata(folder):
    """Each is `noise(0)` when upright."""
    exif = Image.Exif()
    exif.update({274: 6, 282: 72})
    rational, text = b"\x01\x1a\x00\x05", b"\x01\x1a\x00\x02"
    assert rational in exif.tobytes()
    long = PngImagePlugin.PngInfo()
    long.add_itxt("XML:com.adobe.xmp", "a" * 3_000_000, zip=True)
    turned, jpeg = noise(0).rotate(90), {"quality": 100, "subsampling": 0, "dpi": (72, 72)}
    return [
        save(turned, folder / "mistyped.jpg", exif=exif.tobytes().replace(rational, text), **jpeg),
        save(noise(0), folder / "zeroed.jpg", exif=b"Exif\0\0" + bytes(30), **jpeg),
        save(noise(0), folder / "cut.webp", exif=exif.tobytes()[:13], lossless=True),
        save(noise(0), folder / "xmp.png", pnginfo=long),
        save(noise(0), folder / "profile.png", icc_profile=bytes(3_000_000)),
    ]


@pytest.mark.parametrize("settings", [("data.workers=1",), ("data.loader=dali",)])
@pytest.mark.sampled(2)
def test_metadata_never_costs_a_picture(tmp_path, capsys, settings):
    if "data.loader=dali" in settings:
        pytest.importorskip("nvidia.dali")
    data, run = write_classes(tmp_path / "data"), tmp_path / "run"
    paths = odd_metadata(data / "dog")
    assert learn(data, run, *settings) == command("predict", run, *paths) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(paths)
    model = load(run)
    for path in paths[:3]:
        difference = model.preprocess(Image.open(path)) - model.preprocess(noise(0))
        assert difference.abs().max() < 0.1


def test_predict_names_a_bad_file_once(tmp_path, capsys):
    path = save(noise(0, 64), tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:500])
    assert command("predict", ROOT / "tests/fixtures/v1/icarl-none", path) == 1
    assert capsys.readouterr().err.count(str(path)) == 1


@pytest.mark.slow
def test_importing_and_loading_change_no_setting_of_the_program(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/v1/tagfex-cpns", tmp_path / "run")
    program = """
import sys, warnings, torch, torchvision, triton, hydra
from PIL import Image, ImageFile, PngImagePlugin
def settings():
    pillow = [(name, getattr(m, name)) for m in (Image, ImageFile, PngImagePlugin) for name in dir(m)]
    return list(warnings.filters), [item for item in pillow if item[0].startswith(("MAX_", "LOAD_"))]
before = settings()
from cpns.engine import load
import cpns.kernels
model = load(sys.argv[1])
model(model.preprocess(Image.new("RGB", (9, 9)))[None])
assert settings() == before, settings()
"""
    subprocess.run([sys.executable, "-c", program, run], check=True)
