"""Where a person waits with their own photos: a pretrained backbone's pass, and `predict` from an export."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from cpns.configs.compose import load_config
from cpns.engine import api
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.models.backbones import build_extractor
from cpns.engine.runs.data import make_loader
from cpns.engine.runs.preprocessing import settle_preprocessing
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import Ranks
from cpns.kernels.int16_linear.api import LIBRARY as INT16_LIBRARY
from cpns.pipelines.index import ImageSet
from folders import save
from frozen import write_photos
from loading import picture

pytest.importorskip("timm")
PHOTOS = ("+exp=photos", "model.pretrained=false", "runtime.device=cpu")  # the weights do not change the time
BACKBONES = {"small": "vit_small_patch14_dinov2.lvd142m", "base": "vit_base_patch16_224.augreg_in21k"}
PATHS = {"plain": "runtime.tune_timm=false", "tuned": "runtime.tune_timm=true", "int16": "runtime.int16=true"}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("backbone", "count"), [("small", 64), ("base", 32)])
def test_backbone_pass(measure, tmp_path, backbone, count, path):
    """From JPEG files of 512 × 384 to their features, in fp32, with all that a run sets up for it."""
    if path == "int16" and (obstacle := INT16_LIBRARY.obstacle):
        pytest.skip(obstacle)
    settings = (f"model.backbone=timm/{BACKBONES[backbone]}", "runtime.precision=fp32", PATHS[path])
    config, ranks = load_config([*PHOTOS, f"data.root={tmp_path}", *settings]), Ranks(torch.device("cpu"))
    settle_preprocessing(config)
    runtime = resolve_runtime(config, ranks, lambda: 0)
    paths = [str(save(picture(seed, 384, 512), tmp_path / f"{seed}.jpg")) for seed in range(count)]
    images = ImageSet(np.zeros(count, np.int64), paths)
    extractor = build_extractor(config.model, config.data.image_size, native_pooling=True)
    with closing(make_loader("torchvision", config, ranks)) as loader:
        read = FeatureReader(loader, runtime, config.eval.batch_size)
        measure(lambda: read([extractor], images, np.arange(count)), items=count, runtime=runtime)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    pytest.importorskip("onnxscript")
    folder = tmp_path_factory.mktemp("sources")
    data = write_photos(folder / "data", "ant bee cat", range(4))
    api.train(*PHOTOS, f"data.root={data}", f"run.dir={folder / 'run'}")
    api.export(folder / "run", folder / "model.onnx")
    save(picture(0, 3024, 4032), folder / "photo.jpg")
    return folder


@pytest.mark.parametrize("source", ["model.onnx", "run"])
def test_predict_one_photo(measure, sources, source):
    """A whole process, on a phone's photo of 12 megapixels."""
    command = [sys.executable, "-m", "cpns.engine.cli", "predict", sources / source, sources / "photo.jpg"]
    measure(lambda: subprocess.run(command, check=True, capture_output=True), items=1)
