"""The README's commands, as a user runs them."""

import math
import os
import site
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from PIL import Image

from support import ROOT, finish, free_port, logged, results_of, start_torchrun

pytestmark = pytest.mark.slow


def test_two_nodes_complete_the_demo(tmp_path):
    port = free_port()
    arguments = ("-m", "cpns.engine.train", "+exp=demo", "runtime.device=cpu")
    nodes = [
        start_torchrun(
            *arguments, f"run.dir={tmp_path / str(node)}", processes=1, nodes=2, node=node, port=port
        )
        for node in range(2)
    ]
    for node in nodes:
        finish(node)
    results = results_of(tmp_path / "0")
    assert (len(results["classes"]), len(results["accuracy"]), results["runtime"]["ranks"]) == (10, 5, 2)
    assert results["last"] > 90
    assert not (tmp_path / "1").exists()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_runs_the_demo_from_another_folder(tmp_path, origin):
    """It goes into an empty environment that borrows this one's libraries, but not its `cpns`."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    subprocess.run(["git", "clone", "--quiet", ROOT, source], check=True)
    package = f"git+{source.as_uri()}"
    if origin == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "--no-deps", "-qw", tmp_path, source], check=True
        )
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-q", "--no-deps", package], check=True)
    libraries = sysconfig.get_path("purelib", vars={"base": environment})
    with open(os.path.join(libraries, "borrowed.pth"), "w") as file:
        file.write("\n".join(site.getsitepackages()))
    subprocess.run([environment / "bin/cpns", "train", "+exp=demo"], cwd=tmp_path, check=True)
    (folder,) = (tmp_path / "runs").iterdir()
    results = results_of(folder)
    assert (results["method"], results["plugin"], len(results["classes"])) == ("tagfex", "cpns", 10)
    assert results["last"] > 90
    subprocess.run([environment / "bin/cpns", "report", "runs", "--out", "report"], cwd=tmp_path, check=True)


def test_the_imagenet_command_learns_a_thousand_classes_on_two_ranks_with_dali_and_compilation(tmp_path):
    """On a two-layer network, so that it takes a minute or two."""
    pytest.importorskip("nvidia.dali")
    random = np.random.default_rng(0)
    for index in range(1000):
        picture = Image.fromarray(random.integers(256, size=(4, 5, 3), dtype=np.uint8)).resize((50, 40))
        for split in ("train", "val"):
            (tmp_path / split / f"n{index:08d}").mkdir(parents=True)
            picture.save(tmp_path / split / f"n{index:08d}" / "0.JPEG")
    command = (
        *(
            ROOT / "engine/train.py",
            "+exp=imagenet1k_tagfex_cpns",
            f"data.root={tmp_path}",
            "data.loader=dali",
        ),
        *("runtime.compile=true", "runtime.device=cpu", f"run.dir={tmp_path / 'run'}", "train.max_steps=2"),
        *("train.batch_size=8", "data.image_size=16", "model.backbone=convnet", "model.widths=[8,16]"),
        *("model.strides=[2,2]", "runtime.steps_ahead=2"),
    )
    finish(start_torchrun(*command, processes=2), timeout=1200)
    results = results_of(tmp_path / "run")
    assert (len(results["classes"]), len(results["accuracy"]), results["finished"]) == (1000, 10, True)
    assert results["runtime"].items() >= {"loader": "dali", "compile": True, "ranks": 2}.items()
    assert all(math.isfinite(value) for values in logged(tmp_path / "run").values() for value in values)
