"""CKA and Grad-CAM against their definitions, and all three commands on a real run."""

import csv
from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from cpns.configs.errors import UserError
from cpns.engine.analysis.alignment import layer_alignment
from cpns.engine.analysis.gradcam import explain
from cpns.engine.commands import cka, gradcam, report
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier
from support import random_images, results_of, train


def two_layers(seed, width=5):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, width, 3), nn.ReLU(inplace=True)]
    return Extractor(layers, width).requires_grad_(False)


def hsic(first, second):
    """Song et al. (2012), equation 5."""
    k, m = (x.flatten(1).double().numpy() @ x.flatten(1).double().numpy().T for x in (first, second))
    k, m, n = k - np.diag(np.diag(k)), m - np.diag(np.diag(m)), len(k)
    return (
        (np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)) / n / (n - 3)
    )


def test_cka_equals_its_definition_after_each_activation():
    extractors, batches = [two_layers(0), two_layers(1, width=7)], random_images(21).split([12, 9])
    found = layer_alignment(extractors, batches)
    assert found.shape == (2, 2, 2)
    for layer, end in enumerate((2, 4)):
        outputs = [[extractor.layers[:end](images) for extractor in extractors] for images in batches]
        xy, xx, yy = (sum(hsic(pair[i], pair[j]) for pair in outputs) for i, j in ((0, 1), (0, 0), (1, 1)))
        expected = xy / (xx * yy) ** 0.5
        np.testing.assert_allclose(found[layer], [[1, expected], [expected, 1]], atol=1e-4)


def test_cka_ignores_scale_and_channel_order_and_finds_nothing_in_unrelated_wide_layers():
    first = two_layers(0)
    second = deepcopy(first)
    for tensor in second.layers[2].parameters():
        tensor.copy_(3 * tensor.flip(0))
    assert layer_alignment([first, second], [random_images(16)])[1, 0, 1] == pytest.approx(1)

    pickers = [Extractor([nn.Conv2d(3, 1, 1, bias=False)], 1) for _ in range(2)]
    for picker, channel in zip(pickers, torch.eye(3), strict=False):
        picker.layers[0].weight.data = channel.view(1, 3, 1, 1)
    # 64 units on 16 images: the biased estimator gives about 0.8.
    assert abs(layer_alignment(pickers, random_images(32, 16))[0, 0, 1]) < 0.1


def test_gradcam_sums_the_extractors_before_the_relu():
    """Two extractors pass on the red and the green channel, and the logit is 4 · red − 8 · green + 1."""
    extractors = [Extractor([nn.Conv2d(3, 1, 1, bias=False)], 1) for _ in range(2)]
    for extractor, channel in zip(extractors, torch.eye(3), strict=False):
        extractor.layers[0].weight.data = channel.view(1, 3, 1, 1)
    head = nn.Linear(2, 2)
    head.load_state_dict({"weight": torch.tensor([[0, 0], [4, -8]]), "bias": torch.tensor([0, 1])})
    model = Classifier(extractors, head)
    image = torch.tensor([[[3.0, 1], [0, 2]], [[1, 1], [0, 0]], [[9, 9], [9, 9]]])

    found = explain(model, image, None, None)
    assert (found.label, found.heat.tolist()) == (1, [[1, 0], [0, 2]])
    assert found.probability == pytest.approx(1 / (1 + np.exp(-3)))
    assert explain(model, image, None, 0).heat.tolist() == [[3, 1], [0, 2]]
    assert explain(model, image, 0, None).heat.tolist() == [[0, 0], [0, 0]]


def test_gradcam_through_a_neck_equals_finite_differences():
    extractors = [two_layers(0), two_layers(1, width=7)]
    model = Classifier(extractors, nn.Linear(6, 3), nn.Sequential(nn.Linear(12, 6), nn.Tanh())).double()
    image = random_images(dtype=torch.float64)
    with torch.no_grad():
        maps = torch.cat([extractor(image) for extractor in extractors])
        features, steps = maps.mean((1, 2)), 1e-6 * torch.eye(12, dtype=torch.float64)
        slopes = (model.head(model.neck(features + steps)) - model.head(model.neck(features - steps))) / 2e-6
    expected = torch.einsum("ck,chw->khw", slopes / maps[0].numel(), maps).relu()
    assert expected.any()
    found = torch.stack([explain(model, image, label, None).heat for label in range(3)])
    torch.testing.assert_close(found, expected)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analyses")
    train(folder / "cpns", "method=der")
    train(folder / "single", "method=icarl", "plugin=none", "scenario.max_tasks=1")
    (folder / "images").mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(5, 12, 9, 3), dtype=np.uint8)
    ):
        Image.fromarray(pixels).save(folder / "images" / f"$\\oops{index}$.png")
    return folder


@pytest.fixture
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def records_of(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_report_on_a_real_run(folder, inside):
    report.main(["cpns", "--out", "report"])
    (record,) = records_of("report/tables/results.csv")
    results = results_of("cpns")
    assert float(record["Avg"]) == pytest.approx(np.mean(results["accuracy"]))
    assert float(record["Base forgetting"]) == pytest.approx(
        results["matrix"][0][0] - results["matrix"][2][0]
    )
    assert (folder / "report" / "figures" / "cpns-row1.png").exists()


def test_cka_on_a_real_run(inside):
    cka.main(["cpns", "--out", "cka", "--images", "40", "--device", "cpu"])
    pairs = records_of("cka/cka-pairs.csv")
    assert [(pair["Layer"], pair["Older"], pair["Newer"]) for pair in pairs] == [
        (layer, *pair) for layer in "12" for pair in ("12", "13", "23")
    ]
    means = np.reshape([float(pair["CKA"]) for pair in pairs], (2, 3)).mean(1)
    assert [float(layer["CKA"]) for layer in records_of("cka/cka.csv")] == pytest.approx(means)
    assert ((means > 0) & (means < 1)).all()


def test_gradcam_on_real_runs(inside, capsys):
    gradcam.main(["cpns", "single", "images", "--out", "maps/cam.png", "--images", "2"])
    assert "2 of 5 images" in capsys.readouterr().out
    with Image.open("maps/cam.png") as figure:
        assert figure.format == "PNG"


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (cka, "single --out x", "has one extractor"),
        (cka, "images --out x", "not a run's folder"),
        (cka, "cpns --out x --batch-size 3", "4 or more"),
        (cka, "cpns --out x --data absent", "no file or folder absent"),
        (cka, "cpns --out x --data images/$\\oops0$.png", "there are 1"),
        (gradcam, "cpns single images --out x.txt", "must name a .png"),
        (gradcam, "cpns single images --out x.png --label cat", "not learnt the class 'cat'"),
        (gradcam, "cpns single images --out x.png --extractor 2", "from 1 to 1 for the run in single"),
        (gradcam, "cpns single cpns/config.yaml --out x.png", "Cannot read the image cpns/config.yaml"),
    ],
)
def test_mistakes_are_named(inside, command, arguments, message):
    with pytest.raises(UserError, match=message):
        command.main(arguments.split())
