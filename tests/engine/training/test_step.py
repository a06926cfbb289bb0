"""What makes a step fast: no waiting for the host, and one compilation."""

from copy import deepcopy

import pytest
import torch

from support import (
    CPU,
    GPU,
    PAIRS,
    Recording,
    logged,
    make_step,
    random_images,
    same_weights,
    train,
    write_class_folders,
)

LABELS = torch.tensor([0, 6, 3, 7, 5, 4])


def test_the_recording_sees_host_reads():
    for read in (lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: bool(x[0] < x[1])):
        with Recording() as recording:
            read(torch.ones(2))
        assert recording.host_reads()


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize(("name", "views"), [("der", 1), ("tagfex", 2)])
def test_a_step_reads_nothing_back(name, views, stage):
    _, step = make_step(f"method={name}", "train.clip_norm=5", stage=stage)
    with Recording() as recording:
        step(random_images(6 * views), LABELS)
    assert len(recording.calls) > 30
    assert recording.host_reads() == []


@pytest.mark.parametrize(("name", "plugin"), PAIRS)
def test_a_method_that_claims_it_can_be_captured_reads_nothing_back(name, plugin, monkeypatch):
    copies, to_host = [], torch.Tensor.cpu  # which on a CPU is no operator at all
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor) or to_host(tensor))
    for sizes, stage in (((8,), 0), ((3, 2, 3), 0), ((3, 2, 3), -1)):
        method, step = make_step(f"method={name}", f"plugin={plugin}", sizes=sizes, stage=stage)
        with Recording() as recording:
            step(random_images(6 + 6 * name.startswith("tagfex")), LABELS.clamp(min=5))
        # GeoDL, which does not claim it, acts from the second task on.
        assert bool(recording.host_reads() or copies) == (not method.capturable and len(sizes) > 1)


def test_ten_tasks_share_two_graphs_and_every_full_batch_uses_them(tmp_path, monkeypatch):
    graphs, calls, real_compile = [], [], torch.compile

    def counting_backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: (calls.append(graph), graph(*inputs))[1]

    monkeypatch.setattr(
        torch, "compile", lambda f, **options: real_compile(f, backend=counting_backend, **options)
    )
    data = write_class_folders(tmp_path / "data", [4] * 20, test_count=1)
    train(
        tmp_path / "run",
        *data,
        "scenario.max_tasks=10",
        "train.batch_size=4",
        "train.max_steps=1",
        "runtime.compile=true",
    )
    # Two trained extractors in 1 + 9 · 2 stages; in task t, three stages with t frozen ones and a teacher.
    # Each graph also runs once for its check.
    assert [calls.count(graph) - 1 for graph in graphs] == [2 * 19, sum(3 * (t + 1) for t in range(1, 10))]


def test_banked_features_take_the_place_of_the_frozen_extractors():
    images = random_images(12)
    method, step = make_step("runtime=plain")
    with torch.no_grad():
        frozen = torch.cat([extractor(images).mean((2, 3)) for extractor in method.host.extractors[:2]], 1)
    start = deepcopy(method.state_dict())
    step(images, LABELS)
    for features, agrees in ((frozen, True), (frozen.flip(0), False)):
        twin, banked_step = make_step("runtime=plain", banked=True)
        twin.load_state_dict(start)
        banked_step(images, LABELS, features)
        assert same_weights(twin.state_dict(), method.state_dict()) == agrees


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_never_synchronises_a_gpu(precision, optimizer):
    settings = (f"runtime.precision={precision}", f"train.later.optimizer={optimizer}")
    _, step = make_step(*settings, "runtime.cuda_graph=false", ranks=GPU)
    images, labels = random_images(12).cuda(), LABELS.cuda()
    step(images, labels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(images, labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.meter.read(2, "")["cpns"] > 0


FAST_PATHS = [
    pytest.param(CPU, ["runtime.compile=true"], 1e-2, marks=pytest.mark.slow, id="cpu-compile"),
    pytest.param(GPU, ["runtime.cuda_graph=true"], 3e-2, marks=pytest.mark.gpu, id="graph"),
    pytest.param(GPU, ["runtime.overlap_trained=false"], 3e-2, marks=pytest.mark.gpu, id="no-branches"),
    pytest.param(GPU, ["runtime.steps_ahead=0"], 3e-2, marks=pytest.mark.gpu, id="not-ahead"),
    pytest.param(GPU, ["runtime.steps_ahead=3"], 3e-2, marks=pytest.mark.gpu, id="short-chunks"),
    pytest.param(GPU, ["runtime.fuse_frozen=false"], 3e-2, marks=pytest.mark.gpu, id="unfused"),
    pytest.param(GPU, ["runtime.precision=fp16"], 0.2, marks=pytest.mark.gpu, id="fp16"),
    pytest.param(
        GPU, ["runtime.precision=auto", "runtime.compile=true"], 0.1, marks=pytest.mark.gpu, id="all"
    ),
]


@pytest.mark.parametrize(("ranks", "overrides", "tolerance"), FAST_PATHS)
def test_fast_paths_follow_the_plain_runtime(tmp_path, ranks, overrides, tolerance):
    length = ("train.max_steps=8", "train.first.lr=0.01", "train.later.lr=0.01")
    train(tmp_path / "plain", *length, "runtime=plain", ranks=ranks)
    train(tmp_path / "fast", *length, *overrides, ranks=ranks)
    plain, fast = logged(tmp_path / "plain"), logged(tmp_path / "fast")
    for tag in ("train/classification", "joint/classification", "joint/predictive", "joint/cpns"):
        assert fast[tag] == pytest.approx(plain[tag], rel=tolerance), tag


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "plugin"), PAIRS)
def test_every_pair_follows_the_plain_runtime_on_a_gpu(tmp_path, name, plugin):
    settings = (
        f"method={name}",
        f"plugin={plugin}",
        "train.max_steps=8",
        "train.first.lr=0.01",
        "train.later.lr=0.01",
    )
    train(tmp_path / "plain", *settings, "runtime=plain", ranks=GPU)
    used = train(tmp_path / "fast", *settings, "runtime.precision=auto", ranks=GPU)["runtime"]
    assert used["cuda_graph"] == (plugin != "geodl")
    plain, fast = logged(tmp_path / "plain"), logged(tmp_path / "fast")
    for tag in (tag for tag in plain if tag.endswith("/classification")):
        assert fast[tag] == pytest.approx(plain[tag], rel=0.1), tag
