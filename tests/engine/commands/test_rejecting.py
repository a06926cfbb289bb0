"""The answer "none of these", and the export that does its own preprocessing."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from cpns.engine import api, load
from cpns.pipelines.augment.policy import make_policy
from folders import command, learn, noise, save, write_classes
from frozen import COLOURS, photo, train_on, write_photos
from support import tiny_config

SIZES = [(16, 16), (9, 31), (200, 77), (19, 18), (480, 640), (1, 1), (3, 100)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rejecting")
    write_photos(folder / "data/train", "ant bee cat", range(40), spread=12)
    write_photos(folder / "data/test", "ant bee cat", range(100, 120), spread=12)
    train_on(folder / "data", folder / "run", "method.columns=200")
    return folder / "run"


def test_95_percent_of_the_held_out_photos_are_kept_and_most_of_other_classes_are_not(run, tmp_path, capsys):
    held_out = api.predict(run, run.parent / "data/test", reject=True)
    assert sum(answer["label"] is not None for answer in held_out) in (58, 59)  # near copies count once
    others = write_photos(tmp_path, "dog elk fly", range(10), spread=12)
    assert command("predict", run, others, "--reject", "--json") == 0
    answers = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert all((a["label"] is None) == (a["rejection_score"] > 0) and len(a["top"]) == 3 for a in answers)
    assert sum(answer["label"] is None for answer in answers) > 15
    assert len(answers) == 30 and all(answer["label"] for answer in api.predict(run, others))
    rejected = next(answer["path"] for answer in answers if answer["label"] is None)
    assert command("predict", run, rejected, "--reject") == 0
    assert capsys.readouterr().out == f"{rejected}\tnull\n"


@pytest.mark.parametrize("method", ["ncm", "ridge"])
def test_a_probability_is_about_the_share_of_right_answers_on_new_photos(tmp_path, method):
    options = {"size": (16, 16), "spread": 90}
    train_on(
        write_photos(tmp_path / "data", "ant bee cat", range(400), **options),
        tmp_path / "run",
        f"method={method}",
    )
    answers = api.predict(
        tmp_path / "run", write_photos(tmp_path / "new", "ant bee cat", range(500, 700), **options)
    )
    right = np.mean([f"/{answer['label']}/" in answer["path"] for answer in answers])
    assert 0.6 < right < 0.85
    # One temperature cannot fit the cosines of class means closely: at its best it is 7 points too modest.
    slack = 0.1 if method == "ncm" else 0.06
    assert np.mean([answer["probability"] for answer in answers]) == pytest.approx(right, abs=slack)


def session_of(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path)


def test_the_self_contained_export_answers_as_predict_does(run, tmp_path):
    pytest.importorskip("onnxscript")
    assert command("export", run, "--out", tmp_path / "model.onnx", "--self-contained") == 0
    session = session_of(tmp_path / "model.onnx")
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["cpns_version"], metadata["classes"]) == (3, ["ant", "bee", "cat"])
    assert "mean" not in metadata["preprocessing"]
    for size in SIZES:
        pictures = [photo(name, 7, size, spread=5) for name in COLOURS]
        paths = [save(picture, tmp_path / f"{at}.png") for at, picture in enumerate(pictures)]
        found = session.run(["probabilities", "rejection_score"], {"pictures": np.stack(pictures)})
        for answer, probabilities, score in zip(api.predict(run, paths, reject=True), *found, strict=True):
            assert answer["label"] == (None if score > 0 else metadata["classes"][probabilities.argmax()])
            assert answer["top"][0]["probability"] == pytest.approx(probabilities.max(), abs=5e-3)
            assert answer["rejection_score"] == pytest.approx(score, abs=5e-3)


@pytest.mark.parametrize(
    "view",
    [
        *("crop=pad", "crop=resized", "crop=resized interpolation=bicubic eval_crop=1"),
        *("crop=resized whole_picture=true", "crop=pad whole_picture=true interpolation=bicubic"),
    ],
)
def test_the_exported_view_is_pillows(view):
    onnx = pytest.importorskip("onnx")
    from cpns.engine.inference.onnx_front import with_preprocessing
    from cpns.pipelines.augment.pillow_views import evaluation_tensor
    from cpns.pipelines.index import Conversion

    settings = [f"augment.{each}" for each in view.split()]
    policy = make_policy(tiny_config(*settings, "data.image_size=28", "augment.mean=[0.1,0.5,0.7]"))
    identity = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        same (float[batch, 3, 28, 28] images) => (float[batch, 3, 28, 28] out) {out = Identity (images)}""")
    session = session_of(with_preprocessing(identity, policy).SerializeToString())
    random = np.random.default_rng(0)
    # The two may take the axes in another order, which shows where a cubic overshoots and is clipped.
    greys = (48, 208) if policy.interpolation == "bicubic" else (0, 256)
    for size in [*SIZES, *random.integers(2, 300, (60, 2)), (32, 32), (32, 45), (28, 31)]:
        pixels = random.integers(*greys, size=(*size, 3), dtype=np.uint8)
        expected = evaluation_tensor(Image.fromarray(pixels), policy, Conversion())
        (found,) = session.run(None, {"pictures": pixels[None]})
        np.testing.assert_allclose(found[0], expected, atol=1.01 / 255 / min(policy.std), err_msg=str(size))


def test_a_trained_network_cannot_reject_and_still_exports_self_contained(tmp_path):
    pytest.importorskip("onnxscript")
    learn(write_classes(tmp_path / "data"), tmp_path / "run")
    with pytest.raises(api.UserError, match="--reject needs a run on a frozen backbone"):
        api.predict(tmp_path / "run", tmp_path / "data", reject=True)
    api.export(tmp_path / "run", tmp_path / "model.onnx", self_contained=True)
    model, picture = load(tmp_path / "run"), noise(1, 50)
    (found,) = session_of(tmp_path / "model.onnx").run(None, {"pictures": np.asarray(picture)[None]})
    with torch.no_grad():
        np.testing.assert_allclose(found, model(model.preprocess(picture)[None]).softmax(1), atol=1e-3)
