"""Code that was written after the first release's manual: its example method, and its model plug-in."""

import shutil
import subprocess
import sys

import pytest

from cpns.engine import load
from cpns.engine.methods.batch import Batch
from support import ROOT, logged, probe, train


@pytest.fixture
def examples(tmp_path, monkeypatch):
    for name in ("anchored", "cwd"):
        shutil.copy(
            ROOT / f"tests/fixtures/released_examples/{name}.py.txt", tmp_path / f"released_{name}.py"
        )
    monkeypatch.syspath_prepend(tmp_path)


def test_the_example_method_trains_and_loads(examples, tmp_path):
    custom = ("method=custom", "method._target_=released_anchored.Anchored", "+method.options.strength=0.5")
    train(tmp_path / "run", "plugin=none", *custom)
    assert min(logged(tmp_path / "run")["train/drift"]) > 0 and len(load(tmp_path / "run").classes) == 6


def test_a_copy_of_the_model_plug_in_trains_as_ours_does(examples, tmp_path):
    custom = ("plugin=custom", "plugin._target_=released_cwd.Cwd", "+plugin.options.weight=0.5")
    train(tmp_path / "copy", "method=lucir", *custom)
    train(tmp_path / "ours", "method=lucir", "plugin=cwd")
    assert probe(tmp_path / "copy") == probe(tmp_path / "ours")
    assert Batch.agreed is Batch.all_reduce_mean


def test_an_old_module_can_be_a_programs_first_import():
    program = (
        "from cpns.pipelines.errors import UserError as A; from cpns.configs.errors import UserError as B"
    )
    subprocess.run([sys.executable, "-c", f"{program}; assert A is B"], check=True)
