"""Recording a step, replaying it, and the check of the one against the other."""

import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from cpns.configs.errors import UserError
from cpns.engine.methods import tagfex
from cpns.engine.runtime import choices
from support import GPU, Recording, assert_same_run, logged, make_step, random_images, train

LABELS = torch.tensor([0, 6, 3, 7, 5, 4])


class CpuGraph:
    """As a CUDA graph does, it repeats the recorded operators on the same memory and runs no Python."""

    replays = 0
    pool = Mock()

    def replay(self):
        CpuGraph.replays += 1
        if self.just_recorded:  # unlike a real recording, ours has already done the work once
            self.just_recorded = False
            return
        with torch.no_grad():
            for op, args, kwargs, recorded in self.calls:
                if op.namespace == "profiler" or op.is_view:
                    continue
                fresh = op(*args, **kwargs)
                for target, value in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                    if isinstance(target, torch.Tensor) and target is not value:
                        target.copy_(value)


@contextmanager
def record_on_cpu(graph, *_, **__):
    with Recording() as recording:
        yield
    graph.calls, graph.just_recorded = recording.calls, True


def capture_on_cpu(monkeypatch):
    for name in ("Stream", "current_stream", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", lambda _: torch.enable_grad())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", CpuGraph)
    monkeypatch.setattr(torch.cuda, "graph", record_on_cpu)
    monkeypatch.setattr(choices, "_cuda_graph", lambda *_: (True, ""))
    monkeypatch.setattr(torch.optim.Adam, "_accelerator_graph_capture_health_check", Mock(), raising=False)
    monkeypatch.setattr(CpuGraph, "replays", 0)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_replaying_recorded_steps_equals_running_them(monkeypatch, optimizer):
    """Labels, counts, the gate and the learning rate must be read from tensors, not fixed at recording."""

    def fourteen_steps():
        method, step = make_step("train.clip_norm=5", f"train.later.optimizer={optimizer}")
        for index in range(14):
            labels = (LABELS[: 4 if index % 5 == 4 else 6] * index) % 8
            step.optimizers.set_rates(index)
            step(random_images(2 * len(labels), seed=index), labels)
        return method.state_dict(), step.meter.read(14, "")

    weights, terms = fourteen_steps()
    capture_on_cpu(monkeypatch)
    replayed_weights, replayed_terms = fourteen_steps()
    assert CpuGraph.replays == 10  # all but the first three steps and the first tail
    torch.testing.assert_close(replayed_weights, weights, rtol=1e-3, atol=1e-4)
    assert replayed_terms == pytest.approx(terms, rel=1e-3, abs=1e-5)


def spoil_a_term_while(monkeypatch, recording):
    info_nce = tagfex.info_nce
    monkeypatch.setattr(tagfex, "info_nce", lambda *given: info_nce(*given) * (0.5 if recording() else 1))


def test_after_a_wrong_replay_auto_goes_on_eagerly_and_loses_nothing(tmp_path, monkeypatch, caplog):
    settings = ("train.max_steps=6", "scenario.max_tasks=1")
    capture_on_cpu(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr("cpns.engine.training.step.CapturedStep", lambda *_: None)
        train(tmp_path / "eager", *settings)
    spoil_a_term_while(monkeypatch, torch._C._len_torch_dispatch_stack)
    assert train(tmp_path / "auto", *settings)["runtime"]["cuda_graph"] is False
    assert CpuGraph.replays == 1 and "CUDA GRAPHS ARE OFF" in caplog.text
    assert_same_run(tmp_path / "auto", tmp_path / "eager")
    with pytest.raises(UserError, match=r"a replayed step left another .* Set runtime.cuda_graph=false"):
        train(tmp_path / "named", *settings, "runtime.cuda_graph=true")


@pytest.mark.gpu
def test_a_gpu_goes_on_after_a_wrong_replay(tmp_path, monkeypatch):
    settings = ("train.max_steps=8", "train.first.lr=0.01", "train.later.lr=0.01")
    assert train(tmp_path / "right", *settings, ranks=GPU)["runtime"]["cuda_graph"] is True
    spoil_a_term_while(monkeypatch, torch.cuda.is_current_stream_capturing)
    assert train(tmp_path / "wrong", *settings, ranks=GPU)["runtime"]["cuda_graph"] is False
    found, expected = (logged(tmp_path / name)["joint/contrastive"] for name in ("wrong", "right"))
    assert found == pytest.approx(expected, rel=3e-2)


def test_a_capture_that_hangs_ends_the_process_and_names_the_way_out():
    script = """
import threading, torch
from cpns.engine.runtime import capture, clock
capture.CAPTURE_SECONDS = 0.1
never_ends = lambda eager, replay: threading.Event().wait()
step = capture.CapturedStep(None, None, 0, clock.Clock(torch.device("cpu")), never_ends)
step._seen.add(())
step()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert process.returncode == 1
    assert "has hung" in process.stderr and "runtime.cuda_graph=false" in process.stderr
