"""The presets of SimpleCIL and RanPAC against their authors' computation, in torchvision and NumPy."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.preprocessing import normalize
from torchvision import transforms

from cpns.configs.compose import load_config
from cpns.configs.schema import learning_settings
from cpns.engine import api, load
from cpns.engine.analysis.report.published import published_for
from cpns.engine.analysis.report.runs import read_runs
from cpns.pipelines.index import hash64
from frozen import COLOURS, HERE, write_photos
from support import checkpoint_of, results_of

timm = pytest.importorskip("timm")
SMALL = (
    "model.backbone=timm/test_vit",
    "model.pretrained=false",
    "data.image_size=112",
    "eval.batch_size=32",
)
LAMS = 10.0 ** np.arange(-8, 9)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for place, name in enumerate(COLOURS):  # classes of unlike sizes, so that any weighting of them shows
        write_photos(root / "train", name, range(10 + 5 * place), spread=70)
        write_photos(root / "test", name, range(100, 110), spread=70)
    return root


def learn(method, data, run, *settings):
    where = ("data.dataset=folder", f"data.root={data}", f"run.dir={run}", "scenario.increment=2")
    return api.train(f"+exp=cifar100_{method}", *SMALL, *where, *settings, *HERE)


def plain_features(model, folder, shorter):
    """By class, and inside a class by the files' digests, which is the shuffle that a run uses."""
    vit = timm.create_model("test_vit", num_classes=0).eval()
    vit.load_state_dict(model.extractors[0].layers[0].model.state_dict())
    resize = transforms.Resize(shorter, transforms.InterpolationMode.BICUBIC)
    view = transforms.Compose([resize, transforms.CenterCrop(112), transforms.ToTensor()])
    files = sorted(
        (model.classes.index(path.parent.name), hash64(path.read_bytes()), path)
        for path in folder.glob("*/*")
    )
    with torch.no_grad():
        features = vit(torch.stack([view(Image.open(path)) for *_, path in files]))
    return features.double().numpy(), np.array([label for label, *_ in files])


def solve(rows, targets, lam):
    return np.linalg.solve(rows.T @ rows + lam * np.eye(rows.shape[1]), rows.T @ targets)


def plain_ridge(rows, labels, seen):
    """The weights after the task that ends at class `seen`, and the λ chosen on that task alone."""
    targets = np.eye(6)[labels]
    task = np.flatnonzero((seen - 2 <= labels) & (labels < seen))
    held, fitted = task[1::5], np.setdiff1d(task, task[1::5])
    errors = [
        np.square(rows[held] @ solve(rows[fitted], targets[fitted], lam) - targets[held]).mean()
        for lam in LAMS
    ]
    lam = LAMS[np.argmin(errors)]
    return solve(rows[labels < seen], targets[labels < seen, :seen], lam), lam


@pytest.mark.parametrize("method", ["simplecil", "ncm", "ridge", "ranpac"])
def test_a_preset_computes_what_its_authors_code_does(tmp_path, data, method):
    results = learn(method, data, tmp_path, *["method.columns=90"] * (method == "ranpac"))
    model, history = load(tmp_path), checkpoint_of(tmp_path)["history"]
    shorter = 128 if method == "simplecil" else 112
    (rows, labels), (tested, truth) = (plain_features(model, data / s, shorter) for s in ("train", "test"))
    if method == "ranpac":
        assert model.head.projection.std() == pytest.approx(1, abs=0.05)
        rows, tested = (np.maximum(0, each @ model.head.projection.numpy()) for each in (rows, tested))
    for seen, accuracy, record in zip((2, 4, 6), results["accuracy"], history, strict=True):
        if method in ("ridge", "ranpac"):
            weights, lam = plain_ridge(rows, labels, seen)
            assert record["chosen"]["lam"] == pytest.approx(lam)
            expected = tested @ weights
        else:
            means = [rows[labels == label].mean(0) for label in range(seen)]
            expected = normalize(tested) @ normalize(means).T
        assert accuracy == pytest.approx(100 * (expected.argmax(1) == truth)[truth < seen].mean())
    files = sorted(data.glob("test/*/*"), key=lambda path: hash64(path.read_bytes()))
    files.sort(key=lambda path: model.classes.index(path.parent.name))
    with torch.no_grad():
        logits = model(torch.stack([model.preprocess(Image.open(path)) for path in files]))
    np.testing.assert_allclose(logits / model.head.inverse_temperature, expected, atol=1e-4)


def test_simplecil_averages_features_before_it_normalises_them(tmp_path, data):
    """An untrained ViT's features are all of one length, so this takes a convolutional net."""
    convnet = ("model.backbone=convnet", "model.widths=[8,32]", "model.strides=[2,2]")
    learn("simplecil", data, tmp_path, *convnet)
    kept, weight = checkpoint_of(tmp_path)["features"], load(tmp_path).head.weight
    classes = [kept["values"][(kept["labels"] == label) & ~kept["held_out"]] for label in range(6)]
    np.testing.assert_allclose(weight, normalize([rows.mean(0) for rows in classes]), atol=1e-6)
    assert not np.allclose(weight, normalize([normalize(rows).mean(0) for rows in classes]), atol=1e-4)


def test_ranpacs_recipe_takes_more_photos_and_loses_a_class(tmp_path, data):
    learn("ranpac", data, tmp_path / "run", "method.columns=90")
    more = write_photos(tmp_path / "photos", "ant", range(200, 203))
    added = api.add(tmp_path / "run", more, tmp_path / "more", *HERE)
    removed = api.edit(tmp_path / "more", tmp_path / "fewer", remove=["bee"])
    for results, folder in ((added, "more"), (removed, "fewer")):
        assert results["chosen"]["lam"] in LAMS
        by_class = api.evaluate(tmp_path / folder)["per_class"]
        assert {row["label"]: row["after"] for row in results["by_class"]} == pytest.approx(by_class)


@pytest.mark.parametrize("self_contained", [False, True])
def test_an_export_resizes_bicubically_or_says_so(tmp_path, data, self_contained):
    pytest.importorskip("onnxscript")
    import onnxruntime

    learn("ridge", data, tmp_path / "run", "method.lam=10")
    api.export(tmp_path / "run", tmp_path / "model.onnx", self_contained=self_contained)
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), load(tmp_path / "run")
    if self_contained:
        picture = Image.open(data / "test/ant/100.png")
        found, _ = session.run(None, {"pictures": np.asarray(picture)[None]})
        with torch.no_grad():
            np.testing.assert_allclose(found, model(model.preprocess(picture)[None]).softmax(1), atol=1e-3)
    else:
        metadata = session.get_modelmeta().custom_metadata_map
        view = json.loads(metadata["preprocessing"])
        assert (view["interpolation"], view["resize_shorter_side"], view["centre_crop"]) == (
            "bicubic",
            112,
            112,
        )
        assert metadata["cpns_version"] == "4"


@pytest.mark.parametrize(
    ("preset", "weights", "increment", "eval_crop"),
    [
        ("cifar100_simplecil", "augreg_in21k", 5, 0.875),
        ("cub200_simplecil", "augreg_in21k", 10, 0.875),
        ("cifar100_ranpac", "augreg_in21k", 10, 1),
        ("cub200_ranpac", "augreg_in21k_ft_in1k", 20, 0.875),
    ],
)
def test_a_preset_has_its_papers_weights_tasks_and_view(preset, weights, increment, eval_crop):
    config = load_config([f"+exp={preset}"])
    assert (config.model.backbone, config.data.image_size) == (f"timm/vit_base_patch16_224.{weights}", 224)
    assert (config.scenario.base, config.scenario.increment) == (None, increment)
    assert (config.augment.eval_crop, getattr(config.method, "columns", 10_000)) == (eval_crop, 10_000)


def test_a_run_of_the_earlier_recipe_gets_no_published_figure(tmp_path, data):
    learn("ncm", data, tmp_path / "small")
    earlier = ("augment.interpolation=bilinear", "augment.eval_crop=0.875", "method.normalize=true")
    for name, settings in (("now", ()), ("earlier", earlier)):
        recipe = learning_settings(asdict(load_config(["+exp=cifar100_ncm", *settings])))
        results = results_of(tmp_path / "small") | {"recipe": recipe, "classes": list(range(100))}
        (tmp_path / name).mkdir()  # without the small run's fingerprint, so that it passes for the benchmark
        (tmp_path / name / "results.json").write_text(json.dumps(results | {"partial_benchmark": False}))
    now, earlier = map(published_for, read_runs([tmp_path / "now", tmp_path / "earlier"]))
    assert now.figures == {"last": 83.4} and earlier is None
