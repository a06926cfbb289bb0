"""How `cpns_loss` meets its caller: arguments, backends, launches, compilation and the start-up check."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from cpns.kernels import backend as backend_module
from cpns.kernels import cpns_loss
from cpns.kernels.backend import resolve_backend
from cpns.kernels.cpns import api as cpns_api
from cpns.kernels.cpns.check import check_cpns_kernel
from cpns_oracle import (
    BACKENDS,
    DEVICE,
    DIFFERENTIABLE,
    assert_agree,
    evaluate,
    make_batch,
    needs_triton,
)


def zeros(*shape, **options):
    return torch.zeros(shape, **{"device": DEVICE} | options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": zeros(13)}, "features must have shape"),
        ({"features": zeros(0, 13)}, "features must .* not be empty"),
        ({"intra_weight": zeros(5, 12)}, "intra_weight must have shape"),
        ({"intra_weight": zeros(5, 13, device="meta")}, "intra_weight is on meta"),
        ({"intra_bias": zeros(4)}, "intra_bias must have shape"),
        ({"intra_labels": zeros(7)}, "intra_labels must have one of the dtypes"),
        ({"logits": zeros(6, 7)}, "logits must have shape"),
        ({"new_weight": zeros(7, 39)}, "new_weight must have shape"),
        ({"projected": None}, "missing: projected"),
        ({"num_old": 0}, "num_old must lie"),
        ({"num_old": 7}, "num_old must lie"),
        ({"new_count": 3}, "new_count must be a tensor"),
        ({"row_count": zeros(2)}, "row_count must have shape"),
        ({"surrogate": "hinge"}, "surrogate must be one of"),
        ({"distance": "cosine"}, "distance must be one of"),
        ({"objective": "paper"}, "objective must be one of"),
        ({"epsilon": 0.0}, "epsilon must be above 0"),
        ({"epsilon": 0.1, "distance": "mse"}, 'needs distance="kl"'),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"objective": "literal"}, "labels must be a tensor"),
        ({"backend": "triton", "distance": "mse"}, "does not serve distance='mse'"),
        (
            {"backend": "triton", "objective": "literal", "labels": zeros(7).long()},
            "does not serve objective",
        ),
        ({"backend": "triton", "features": zeros(7, 13).double()}, "does not serve float64"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        cpns_loss(**make_batch() | change)


@needs_triton
def test_backend_choice_follows_the_device(monkeypatch):
    cpu, gpu = torch.device("cpu"), torch.device("cuda", 0)
    assert resolve_backend("auto", cpu) == "torch"
    monkeypatch.setattr(backend_module, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 6))
    assert [resolve_backend(name, gpu) for name in ("auto", "triton", "torch")] == [
        "triton",
        "triton",
        "torch",
    ]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    assert resolve_backend("auto", gpu) == "torch"
    for device, reason in ((cpu, "on cpu"), (gpu, "has 7.5")):
        with pytest.raises(ValueError, match=f"{reason}.*TRITON_INTERPRET=1"):
            resolve_backend("triton", device)


@pytest.mark.slow
def test_the_package_works_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
from cpns.kernels import cpns_loss
inputs = torch.ones(2, 3), torch.eye(3), torch.zeros(3), torch.tensor([0, 1])
assert cpns_loss(*inputs).loss > 0
cpns_loss(*inputs, backend="triton")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'ValueError: backend="triton" cannot run: the triton package cannot be imported' in result.stderr


@needs_triton
@pytest.mark.parametrize(
    ("settings", "num_backward"), [({}, 2), ({"epsilon": 0.05}, 2), ({"hold_delta": False}, 3)]
)
def test_the_forward_pass_is_one_launch(settings, num_backward):
    from cpns.kernels.cpns.op import cpns_backward_kernel, cpns_forward_kernel

    batch = make_batch() | settings
    batch["features"].requires_grad_()
    with mock.patch.object(type(cpns_forward_kernel), "run", autospec=True) as launch:
        cpns_loss(**batch, backend="triton")  # A stream's first call makes its counters.
        launch.reset_mock()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss = cpns_loss(**batch, backend="triton").loss
        assert [call.args[0] for call in launch.call_args_list] == [cpns_forward_kernel]
        loss.backward()
    assert [call.args[0] for call in launch.call_args_list[1:]] == [cpns_backward_kernel] * num_backward
    assert launch.call_args.kwargs["new_weight_ptr"].data_ptr() == batch["new_weight"].data_ptr()

    # PyTorch launches nothing either: it allocates and makes views. The interpreter gets new counters.
    operators = {event.name[6:] for event in profile.events() if event.name.startswith("aten::")}
    allowed = {"new_empty", "empty", "unbind", "select", "as_strided", "detach"}
    assert "empty" in operators
    assert operators <= allowed | ({"zeros", "zero_", "fill_"} if DEVICE == "cpu" else set())


@needs_triton
def test_a_label_beyond_the_head_makes_the_kernels_loss_nan():
    batch = make_batch()
    batch["intra_labels"][0] = len(batch["intra_weight"])
    assert cpns_loss(**batch, backend="triton").loss.isnan()


@pytest.mark.parametrize("epsilon", [None, 0.05])
def test_the_reference_reads_no_value_on_the_host(epsilon):
    # A meta tensor has no values, so any read raises. Meta has no autocast to switch off.
    batch = {name: value.to("meta") if name != "num_old" else value for name, value in make_batch().items()}
    with mock.patch("torch.autocast"):
        found = evaluate(cpns_loss, batch, new_count=zeros(device="meta"), epsilon=epsilon)
    assert found["features"].shape == (7, 13)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("compiler", "epsilon"),
    [
        ("aot_eager", None),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("inductor", None), ("aot_eager", 0.05))),
    ],
)
def test_compiles_as_one_graph_while_the_head_grows(backend, compiler, epsilon):
    def under_autocast(**arguments):
        with torch.autocast(DEVICE, torch.bfloat16):
            return cpns_loss(**arguments)

    torch.compiler.reset()
    compiled = torch.compile(under_autocast, fullgraph=True, backend=compiler)
    # The second task makes the sizes symbolic, and the third must reuse that graph. That is decided
    # before Inductor, whose every build takes most of a minute.
    stances = ["default"] if compiler == "inductor" else ["default", "default", "fail_on_recompile"]
    for task, stance in enumerate(stances):
        batch = make_batch(num_classes=8 + 3 * task, num_old=5 + 3 * task)
        settings = {"backend": backend, "new_count": zeros() + 2.5, "epsilon": epsilon}
        with torch.compiler.set_stance(stance):
            actual = evaluate(compiled, batch, **settings)
        assert_agree(actual, evaluate(cpns_loss, batch, **settings), 3e-5)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_classes", "epsilon"), [(7, None), (None, None), pytest.param(7, 0.05, marks=pytest.mark.slow)]
)
def test_the_operator_is_registered_correctly(num_classes, epsilon):
    batch = make_batch(num_classes=num_classes, dtype=torch.float16)
    tensors = [batch[name].requires_grad_() if name in batch else None for name in DIFFERENTIABLE]
    arguments = (
        *tensors[:3],
        batch["intra_labels"],
        *tensors[3:],
        None,
        None,
        4,
        0.05,
        0.5,
        1.0,
        1.0,
        True,
        False,
        epsilon,
    )
    torch.library.opcheck(torch.ops.cpns.loss_forward.default, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("epsilon", [None, 0.05])
def test_a_captured_graph_follows_its_inputs(backend, epsilon):
    batch = make_batch() | {"epsilon": epsilon}
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        evaluate(cpns_loss, batch, backend=backend)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = evaluate(cpns_loss, batch, backend=backend)
    batch["features"].mul_(0.5)
    batch["intra_labels"][0] = -1
    graph.replay()
    assert_agree(captured, evaluate(cpns_loss, batch, backend=backend), 1e-6)


@needs_triton
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.half, torch.float))],
)
def test_start_up_check_passes_and_leaves_the_generator_alone(dtype):
    state = torch.get_rng_state()
    with torch.no_grad():
        check_cpns_kernel(DEVICE, dtype)
    assert torch.equal(state, torch.get_rng_state())


@needs_triton
@pytest.mark.slow
def test_start_up_check_passes_with_a_fixed_size():
    check_cpns_kernel(DEVICE, torch.bfloat16, epsilon=1e-3)


@needs_triton
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_start_up_check_catches_a_wrong_gradient(monkeypatch, factor):
    kernel = cpns_api.loss_forward

    def faulty_kernel(features, *rest):
        features = features.clone()
        features.register_hook(lambda gradient: gradient * factor)
        return kernel(features, *rest)

    monkeypatch.setattr(cpns_api, "loss_forward", faulty_kernel)
    with pytest.raises(RuntimeError, match="the gradient of features is off"):
        check_cpns_kernel(DEVICE, torch.float32)
