"""`cpns predict` on an export answers as it does on the run, without PyTorch."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cpns.engine import api
from folders import command, save
from frozen import photo, train_on, write_photos
from loading import picture, save_sideways
from support import ROOT

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
NAMES = {"ant": "<b>x<b>", "bee": "=1+1", "cat": "${x}", "dog": '6"', "elk": "a_b%"}
RELEASED = ROOT / "tests/fixtures/exports"
KINDS = {
    "whole": ("augment.whole_picture=true", False),
    "self-contained centre": ("augment.whole_picture=false", True),
}


@pytest.fixture(scope="module", params=KINDS)
def exported(request, tmp_path_factory):
    """A run and its export."""
    folder, (view, self_contained) = tmp_path_factory.mktemp("exported"), KINDS[request.param]
    write_photos(folder / "data", " ".join(NAMES), range(10))
    for name, awkward in NAMES.items():
        (folder / "data" / name).rename(folder / "data" / awkward)
    train_on(folder / "data", folder / "run", "method.columns=50", "data.image_size=28", view)
    api.export(folder / "run", folder / "model.onnx", self_contained=self_contained)
    return folder / "run", folder / "model.onnx"


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for index, (name, size) in enumerate(zip(NAMES, [(20, 20), (90, 31), (9, 200), (1, 1)], strict=False)):
        save(photo(name, 99, size), folder / f"deeper/{index}.png")
    save_sideways(folder / "sideways.jpg", picture(0, 40, 70))
    Image.merge("RGBA", [*picture(1).split(), picture(2).split()[0]]).save(folder / "transparent.png")
    shutil.copy(ROOT / "tests/fixtures/pictures/sideways.heic", folder)
    (folder / "empty.jpg").touch()
    return folder


def assert_same_answers(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        assert [ours.get(key) for key in ("path", "label", "error")] == [
            theirs.get(key) for key in ("path", "label", "error")
        ]
        numbers = [
            {each["label"]: each["probability"] for each in answer.get("top", [])}
            | {None: answer.get("rejection_score", 0)}
            for answer in (ours, theirs)
        ]
        assert numbers[0] == pytest.approx(numbers[1], abs=tolerance)


def test_an_export_answers_as_its_run_and_imports_no_pytorch(exported, pictures):
    run, model = exported
    program = (
        "import sys; from cpns.engine.cli import main; status = main(sys.argv[1:]); "
        "assert not {'torch', 'timm', 'onnx'} & set(sys.modules); print(status)"
    )
    options = ["--json", "--reject", "--batch-size", "3"]
    done = subprocess.run(
        [sys.executable, "-c", program, "predict", model, pictures, *options], capture_output=True, text=True
    )
    *lines, status = done.stdout.splitlines()
    assert (done.returncode, status) == (0, "1") and "1 of 8 images could not be read" in done.stderr
    expected = [answer for answer in api.predict(run, pictures, reject=True) if "error" not in answer]
    assert_same_answers(list(map(json.loads, lines)), expected, 1e-4)
    assert {answer["label"] is None for answer in expected} == {False, True}


def test_class_names_stay_text(exported, pictures, capsys):
    for source in exported:
        assert command("predict", source, pictures / "sideways.jpg", "--top", "9") == 0
        assert sorted(capsys.readouterr().out.split("\t")[1::2]) == sorted(NAMES.values())


def test_an_export_holds_no_path_and_claims_no_newer_format_than_it_needs(exported):
    content = exported[1].read_bytes()
    assert not [path for path in (exported[1].parent, sys.prefix, ROOT) if str(path).encode() in content]
    model = onnx.load_from_string(content)
    assert (model.ir_version, [each.version for each in model.opset_import if not each.domain]) == (9, [20])
    onnx.checker.check_model(model)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_released_export_answers_as_its_release_did(version):
    expected = json.loads((RELEASED / "answers.json").read_text())[str(version)]
    found = api.predict(RELEASED / f"v{version}.onnx", [RELEASED / name for name in expected])
    for answer, probabilities in zip(found, expected.values(), strict=True):
        ours = {each["label"]: each["probability"] for each in answer["top"]}
        # The graph of version 3 resizes the picture itself, and rounds differently from Pillow.
        assert ours == pytest.approx(probabilities, abs=5e-3 if version == 3 else 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent.onnx", {}, "There is no file"),
        ("cut.onnx", {}, "onnxruntime cannot open it"),
        ("foreign.onnx", {}, "lacks the metadata"),
        ("later.onnx", {}, "format version 5, from a later release"),
        ("v2.onnx", {"reject": True}, "An older export of such a run must be made again"),
        ("v2.onnx", {"task": 1}, "Give --task to `cpns export`"),
        ("v2.onnx", {"device": "cuda"}, "name the run's folder"),
    ],
)
def test_what_an_export_cannot_do_is_named(tmp_path, name, options, message):
    model = onnx.load(shutil.copy(RELEASED / "v2.onnx", tmp_path))
    (tmp_path / "cut.onnx").write_bytes(model.SerializeToString()[:999])
    for other, metadata in (("foreign", {}), ("later", {"cpns_version": "5"})):
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / f"{other}.onnx")
    image = save(Image.fromarray(np.zeros((8, 8, 3), np.uint8)), tmp_path / "a.png")
    with pytest.raises(api.UserError, match=message):
        api.predict(tmp_path / name, image, **options)
