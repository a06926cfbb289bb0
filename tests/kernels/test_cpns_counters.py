"""The kernel's results do not depend on the order of its programs, nor on what else the GPU is running."""

import itertools
import random
from unittest import mock

import pytest
import torch

from cpns.kernels import cpns_loss
from cpns.kernels.backend import INTERPRETED
from cpns_oracle import DEVICE, assert_agree, evaluate, make_batch, oracle

pytest.importorskip("triton")

from cpns.kernels.cpns import counters, op

READINGS = {"default": {}, "log": {"surrogate": "log", "hold_delta": False}, "fixed": {"epsilon": 0.05}}


def in_order(order):
    """Make the interpreter run each launch's programs in the order `order(list of all ids)`."""
    from triton.runtime.interpreter import interpreter_builder as builder

    set_ids = builder.set_grid_idx

    def set_other_ids(*ids):
        programs = list(itertools.product(*map(range, builder.grid_dim)))
        set_ids(*order(programs)[programs.index(ids)])

    return mock.patch.object(builder, "set_grid_idx", set_other_ids)


def shuffled(seed):
    return lambda programs: random.Random(seed).sample(programs, len(programs))


@pytest.fixture
def new_memory_is_nan():
    """Otherwise a program that reads too early could find the right values, left by the call before."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's order can be chosen")
@pytest.mark.parametrize(
    "reading", ["default", *(pytest.param(name, marks=pytest.mark.slow) for name in ("log", "fixed"))]
)
def test_any_order_of_programs_gives_the_same_bits(reading, new_memory_is_nan, monkeypatch):
    batch = make_batch(rows=17, num_intra=69, num_classes=70, num_old=30) | READINGS[reading]
    shared = torch.zeros(5, dtype=torch.int32, device=DEVICE)
    monkeypatch.setattr(op, "zeroed_counters", lambda count, device: shared)
    expected = evaluate(cpns_loss, batch, backend="triton")
    assert_agree(expected, evaluate(oracle, batch, dtype=torch.float64), 1e-4)
    for order in (lambda programs: programs[::-1], shuffled(0), shuffled(1)):
        assert not shared.any()
        with in_order(order):
            actual = evaluate(cpns_loss, batch, backend="triton")
        for name, value in expected.items():
            assert torch.equal(actual[name], value), name


def everything(batch):
    """Every term and gradient, as one vector."""
    return torch.cat([value.flatten() for value in evaluate(cpns_loss, batch, backend="triton").values()])


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def difference_counter(sizes, settings):
    """Return a device scalar, and a function that adds to it the entries that differ from a first call's."""
    # The two batches take turns in the same scratch memory, so a value read too early is the other one's.
    first = make_batch(*sizes, dtype=torch.bfloat16) | settings
    second = first | {"features": first["features"].flip(0), "logits": first["logits"].flip(1)}
    cases = [(batch, everything(batch)) for batch in (first, second)]
    total = torch.zeros((), dtype=torch.int64, device=DEVICE)

    def count():
        for batch, expected in cases:
            total.add_((everything(batch) != expected).sum())

    return total, count


@pytest.mark.gpu
@pytest.mark.parametrize("reading", ["default", "fixed"])
@pytest.mark.parametrize(
    "sizes", [(32, 512, 11, 100, 90), (256, 512, 101, 1000, 900), (250, 512, 999, 999, 9)]
)
def test_calls_and_replays_that_overlap_repeat_exactly(sizes, reading):
    sizes, rounds, replays = ((3, 16, 3, 4, 2), 1, 1) if INTERPRETED else (sizes, 50, 20)
    totals, jobs = zip(*(difference_counter(sizes, READINGS[reading]) for _ in range(4)), strict=True)
    # Both graphs are captured on one stream, and then replayed on two others.
    replay = [capture(job)[0].replay for job in jobs[:2]]
    streams = [torch.cuda.Stream() for _ in jobs]
    turns = list(zip(streams, [*replay, *jobs[2:]], strict=True))
    torch.cuda.synchronize()
    # The replays queue up, so the GPU is still busy with them while the host makes the calls.
    for stream, job in (turns[:2] * replays + turns[2:]) * rounds:
        with torch.cuda.stream(stream):
            job()
    torch.cuda.synchronize()
    assert [total.item() for total in totals] == [0] * 4


@pytest.mark.gpu
def test_no_two_launches_that_can_overlap_share_a_counter():
    def take():
        return counters.zeroed_counters(5, device)

    device = torch.device("cuda", torch.cuda.current_device())
    taken = [take()]
    with torch.cuda.stream(torch.cuda.Stream()):
        taken.append(take())
    captured = [capture(take) for _ in range(2)]
    taken += [result for _, result in captured]
    assert take() is taken[0]
    starts = sorted(tensor.data_ptr() for tensor in taken)
    assert all(later - earlier >= 5 * 4 and later % 16 == 0 for earlier, later in itertools.pairwise(starts))
    assert not any(tensor.any() for tensor in taken)


@pytest.mark.gpu
def test_the_first_call_may_be_inside_a_capture(monkeypatch):
    batch = make_batch()
    expected = everything(batch)
    monkeypatch.setattr(counters, "_of_stream", {})
    monkeypatch.setattr(counters, "_reserves", {})
    graph, captured = capture(lambda: everything(batch))
    assert torch.equal(everything(batch), expected)  # before the graph has ever run
    for _ in range(2):
        captured.zero_()
        graph.replay()
        assert torch.equal(captured, expected)


@pytest.mark.gpu
def test_the_first_call_may_be_in_a_graph_of_torch_compile(monkeypatch):
    batch = make_batch()
    expected = cpns_loss(**batch, backend="triton").loss
    monkeypatch.setattr(counters, "_of_stream", {})
    monkeypatch.setattr(counters, "_reserves", {})
    compiled = torch.compile(lambda: cpns_loss(**batch, backend="triton").loss, backend="cudagraphs")
    for _ in range(3):  # a warm-up, the capture and a replay
        assert torch.equal(compiled(), expected)
