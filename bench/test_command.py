"""The ImageNet command itself, from archives: two ranks, ten tasks, 1,000 classes, every fast path on."""

import math

import pytest

from photos import imagenet_archives
from support import ROOT, finish_together, logged, results_of, start_two_nodes
from workloads import ON_GPU, REHEARSAL

# 16 images a rank, as on eight GPUs, and enough steps for each stage to be captured.
SHORTER = ["train.batch_size=32", "train.max_steps=13", "runtime.compile=true", "data.workers=2"]
if not ON_GPU:
    SHORTER += ["train.batch_size=8", "train.max_steps=2", "data.image_size=32", "runtime.steps_ahead=2"]


def test_imagenet_command(benchmark, tmp_path, monkeypatch):
    """The ranks share one GPU, with each other and with the other jobs, so its times are not a run's."""
    pytest.importorskip("nvidia.dali")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = [
        *imagenet_archives(tmp_path, images_a_class=1),
        *SHORTER,
        *REHEARSAL,
        f"run.dir={tmp_path / 'run'}",
    ]
    ranks = start_two_nodes(ROOT / "engine/train.py", *settings)
    benchmark.pedantic(finish_together, (ranks, 1800), rounds=1)
    results = results_of(tmp_path / "run")
    assert (len(results["classes"]), len(results["accuracy"]), results["finished"]) == (1000, 10, True)
    used = results["runtime"]
    assert (used["loader"], used["compile"], used["cuda_graph"], used["ranks"]) == ("dali", True, ON_GPU, 2)
    assert used["steps_ahead"] > 1 and not used["given_up"]
    assert all(math.isfinite(value) for values in logged(tmp_path / "run").values() for value in values)
    assert sum(results["time"].values()) == pytest.approx(results["seconds"], rel=0.05)
    benchmark.extra_info |= {"settings": SHORTER} | {
        key: results[key] for key in ("seconds", "time", "runtime")
    }
