"""Recording a step, replaying it, and the check of the one against the other."""

import subprocess
import sys
from itertools import count

import pytest
import torch
from cpu_graphs import CpuGraph, capture_on_cpu, is_recording
from torch import distributed as dist

from cpns.configs.errors import UserError
from cpns.engine.methods import tagfex
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.training.muon import Muon
from cpns.engine.training.step import TrainStep
from support import GPU, assert_same_run, logged, make_step, random_images, train

LABELS = torch.tensor([0, 6, 3, 7, 5, 4])


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_replaying_recorded_steps_equals_running_them(monkeypatch, optimizer):
    """Labels, counts, the gate and the learning rate must be read from tensors, not fixed at recording."""

    def fourteen_steps():
        method, step = make_step("train.clip_norm=5", f"train.later.optimizer={optimizer}")
        for index in range(14):
            labels = (LABELS[: 4 if index % 5 == 4 else 6] * index) % 8
            step.optimizers.set_learning_rates(index)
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
        patch.setattr("cpns.engine.training.step.CapturedStep", lambda *_, **__: None)
        train(tmp_path / "eager", *settings)
    spoil_a_term_while(monkeypatch, is_recording)
    assert train(tmp_path / "auto", *settings)["runtime"]["cuda_graph"] is False
    assert CpuGraph.replays == 1 and "goes on with cuda_graph=false" in caplog.text
    assert_same_run(tmp_path / "auto", tmp_path / "eager")
    with pytest.raises(UserError, match=r"runtime.cuda_graph=true cannot run: a replayed step and the eager"):
        train(tmp_path / "named", *settings, "runtime.cuda_graph=true")


@pytest.mark.gpu
@pytest.mark.falls_back
def test_a_gpu_goes_on_after_a_wrong_replay(tmp_path, monkeypatch):
    settings = ("train.max_steps=8", "train.first.lr=0.01", "train.later.lr=0.01")
    assert train(tmp_path / "right", *settings, ranks=GPU)["runtime"]["cuda_graph"] is True
    spoil_a_term_while(monkeypatch, torch.cuda.is_current_stream_capturing)
    assert train(tmp_path / "wrong", *settings, ranks=GPU)["runtime"]["cuda_graph"] is False
    found, expected = (logged(tmp_path / name)["joint/contrastive"] for name in ("wrong", "right"))
    assert found == pytest.approx(expected, rel=3e-2)


def fail_in_update(monkeypatch, recording, attempts, how=None):
    """Break these recordings, counted from 0, after the gradients and the first optimiser's step."""
    step, attempt = torch.optim.SGD.step, count()

    def failing(self):
        step(self)
        if recording() and next(attempt) in attempts:
            if how:
                how()
            raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.optim.SGD, "step", failing)


ONE_STAGE = ("method=der", "plugin=none", "scenario.max_tasks=1", "train.max_steps=9", "train.first.lr=0.01")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_after_two_failed_captures_auto_goes_on_eagerly_and_loses_nothing(
    tmp_path, monkeypatch, caplog, precision
):
    settings = (*ONE_STAGE, f"runtime.precision={precision}", "train.clip_norm=5")
    capture_on_cpu(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr("cpns.engine.training.step.CapturedStep", lambda *_, **__: None)
        train(tmp_path / "eager", *settings)
    fail_in_update(monkeypatch, is_recording, attempts=range(4))
    used = train(tmp_path / "auto", *settings)["runtime"]
    assert used["cuda_graph"] is False and "not permitted" in used["given_up"]["cuda_graph"]
    assert CpuGraph.replays == 0 and caplog.text.count("not permitted") == 2
    assert_same_run(tmp_path / "auto", tmp_path / "eager")
    assert (
        logged(tmp_path / "auto")["train/classification"]
        == logged(tmp_path / "eager")["train/classification"]
    )
    with pytest.raises(UserError, match=r"runtime.cuda_graph=true cannot run: .*not permitted"):
        train(tmp_path / "named", *settings, "runtime.cuda_graph=true")


@pytest.mark.parametrize("attempt", [0, 1], ids=["the full batch", "the tail"])
def test_a_capture_that_fails_once_is_tried_again(monkeypatch, attempt):
    def twenty_steps():
        method, step = make_step("method=der", "plugin=none", stage=0)
        for index in range(20):
            labels = LABELS[: 4 if index % 5 == 2 else 6]
            step(random_images(len(labels), seed=index), labels)
        return method.state_dict(), step.meter.read(20, "")

    weights, terms = twenty_steps()
    capture_on_cpu(monkeypatch)
    fail_in_update(monkeypatch, is_recording, attempts=[attempt])
    found_weights, found_terms = twenty_steps()
    assert CpuGraph.replays == 13  # not the first three steps, nor the failed one and the three after it
    torch.testing.assert_close(found_weights, weights, rtol=1e-3, atol=1e-4)
    assert found_terms == pytest.approx(terms, rel=1e-3, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize("how", [None, torch.cuda.synchronize], ids=["raised", "refused by CUDA"])
@pytest.mark.falls_back
def test_a_gpu_goes_on_after_a_failed_capture(tmp_path, monkeypatch, how, failures):
    train(tmp_path / "eager", *ONE_STAGE, "runtime.cuda_graph=false", ranks=GPU)
    fail_in_update(monkeypatch, torch.cuda.is_current_stream_capturing, range(failures), how)
    assert train(tmp_path / "auto", *ONE_STAGE, ranks=GPU)["runtime"]["cuda_graph"] is (failures == 1)
    found, expected = (logged(tmp_path / name)["train/classification"] for name in ("auto", "eager"))
    assert found == pytest.approx(expected, rel=1e-2)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(4, device="cuda").isfinite().all()

    # An allocator that thinks it is still recording never frees a tensor that another stream has used.
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**26, device="cuda", dtype=torch.uint8).record_stream(torch.cuda.Stream())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


@pytest.mark.gpu
def test_ddp_goes_on_after_a_capture_that_breaks_off_in_the_backward_pass():
    """A group of one, which the step takes for the first of two."""

    def break_once(_):
        if torch.cuda.is_current_stream_capturing() and not broken:
            broken.append(True)
            raise RuntimeError("broken off")

    def trained(graphs):
        settings = ("method=der", "plugin=none", "train.later.lr=0.01", f"runtime.cuda_graph={graphs}")
        method, step = make_step(*settings, stage=0, ranks=Ranks(GPU.device, 0, 2))
        next(method.extractors[-1].parameters()).register_hook(break_once)
        for index in range(26):
            step(random_images(3, seed=index).cuda(), LABELS.cuda())
        terms = step.meter.read(26, "")
        step.close()
        return terms

    broken = []
    dist.init_process_group(
        "cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=GPU.device
    )
    try:
        assert trained("true") == pytest.approx(trained("false"), rel=2e-2) and broken
    finally:
        dist.destroy_process_group()


def graphs_survive(*settings, views=2):
    """Take five steps, of which the fourth is checked, and say whether the fifth was replayed too."""
    torch.manual_seed(0)
    _, step = make_step("train.later.lr=0.01", *settings)
    for index in range(5):
        step(random_images(24 * views, seed=index), LABELS.repeat(4))
    return CpuGraph.replays == 2


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_replay_is_judged_by_the_difference_between_two_eager_steps(monkeypatch, optimizer, is_faulty):
    """The noise stands in for convolutions that sum in another order each time."""
    step, noise = TrainStep._step, torch.Generator().manual_seed(0)

    def noisy(self, images, labels):
        images = images * (1 + 0.01 * torch.randn(images.shape, generator=noise))
        step(self, images.roll(1, 0) if is_faulty and is_recording() else images, labels)

    capture_on_cpu(monkeypatch)
    monkeypatch.setattr(TrainStep, "_step", noisy)
    assert graphs_survive("runtime.precision=bf16", f"train.later.optimizer={optimizer}") != is_faulty


@pytest.mark.parametrize("is_faulty", [False, True])
def test_muon_may_magnify_a_replays_rounding_but_not_skip_its_filters(monkeypatch, is_faulty):
    """Only the graph sums in another order, so two eager steps agree to the bit."""
    turn, noise = Muon._muon_update, torch.Generator().manual_seed(0)

    def rounded_otherwise(self, filters, gradient, rate, beta):
        if is_recording():
            gradient = gradient + 0.02 * gradient.std() * torch.randn(gradient.shape, generator=noise)
        turn(self, filters, gradient, rate * 0 if is_faulty and is_recording() else rate, beta)

    capture_on_cpu(monkeypatch)
    monkeypatch.setattr(Muon, "_muon_update", rounded_otherwise)
    settings = ("method=finetune", "plugin=none", "model.widths=[32,64,128]", "model.strides=[2,2,2]")
    assert (
        graphs_survive("runtime.precision=bf16", "train.later.optimizer=muon", *settings, views=1)
        != is_faulty
    )


def test_a_capture_that_hangs_ends_the_process_and_names_the_way_out():
    script = """
import threading, torch
from unittest.mock import Mock
from cpns.engine.runtime import capture, clock
capture.CAPTURE_SECONDS = 0.1
never_ends = Mock(replay_mismatch=lambda eager, replay: threading.Event().wait())
step = capture.CapturedStep(None, None, 0, clock.Clock(torch.device("cpu")), never_ends)
step._seen.add(())
step()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert process.returncode == 1
    assert "has hung" in process.stderr and "runtime.cuda_graph=false" in process.stderr
