import math
from copy import deepcopy

import pytest
import torch

from cpns.configs.errors import UserError
from cpns.kernels import cpns_loss
from cpns.pipelines.scenario import split_into_tasks
from support import grown_method, logged, make_step, random_images, tiny_config, train

LABELS = torch.tensor([0, 6, 3, 7, 5, 4])
HOST = {"host.extractors.2", "host.head", "host.aux_head"}


def modules_changed_by_a_step(*overrides, **where):
    method, step = make_step("method=der", *overrides, **where)
    before = deepcopy(method.state_dict())
    step(random_images(6), LABELS % method.host.head.out_features)
    changed = [key for key, value in method.state_dict().items() if not torch.equal(value, before[key])]
    return {key.partition(".layers")[0] if ".layers" in key else key.rpartition(".")[0] for key in changed}


@pytest.mark.parametrize(("stage", "modules"), [(0, HOST), (1, {"projector"}), (2, HOST | {"projector"})])
def test_each_stage_changes_only_its_own_weights_and_statistics(stage, modules):
    assert modules_changed_by_a_step(stage=stage) == modules


def test_the_first_task_has_an_intra_head_of_its_own():
    assert modules_changed_by_a_step(sizes=[4]) == {"host.extractors.0", "host.head", "first_head"}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=1", [("intra", 3, True), ("projector", 1, True), ("joint", 20, True)]),
        ("plugin.intra_replay=false", [("intra", 3, False), ("projector", 1, True), ("joint", 20, True)]),
        ("plugin.intra=false", [("intra", 3, True), ("projector", 1, True), ("joint", 20, True)]),
        ("plugin.inter=false", [("intra", 3, True), ("joint", 20, True)]),
        ("plugin.staged=false", [("joint", 20, True)]),
    ],
)
def test_stages(override, expected):
    tasks = split_into_tasks(4, None, 2)
    stages = grown_method(tiny_config(override), tasks).stages(tasks[1])
    assert [(stage.name, stage.epochs, stage.data == "all") for stage in stages] == expected


def test_the_joint_stage_hands_the_hosts_tensors_to_the_loss():
    method, step = make_step("method=der", "plugin.lam=0.7", "plugin.gamma=2", "plugin.beta=0.1", double=True)
    twin, images = deepcopy(method), random_images(6, dtype=torch.float64)
    *frozen, new = (extractor(images).mean((2, 3)) for extractor in twin.host.extractors)
    expected = cpns_loss(
        new,
        twin.host.aux_head.weight,
        twin.host.aux_head.bias,
        torch.tensor([-1, 2, -1, 3, 1, -1]),
        logits=twin.host.head(torch.cat([*frozen, new], 1)),
        new_weight=twin.host.head.weight[:, 32:],
        projected=twin.projector(torch.cat(frozen, 1)),
        num_old=5,
        lam=0.7,
        gamma=2,
        beta=0.1,
    )._asdict()
    step(images, LABELS)
    found = step.meter.read(1, "")
    assert found["cpns"] == pytest.approx(expected.pop("loss").item(), rel=1e-6)
    for name, value in expected.items():
        assert found[f"cpns_{name}"] == pytest.approx(value.item(), rel=1e-6)


def test_epsilon_fixes_both_distances_and_needs_the_kl(caplog):
    _, step = make_step("method=der", "plugin.epsilon=0.002", "plugin.beta=0.3", double=True)
    step(random_images(6, dtype=torch.float64), LABELS)
    found = step.meter.read(1, "")
    assert [found[f"cpns_{part}_distance"] for part in ("intra", "inter")] == pytest.approx(
        [0.002] * 2, rel=1e-3
    )
    assert "plugin.beta has no effect: plugin.epsilon is set" in caplog.text
    with pytest.raises(UserError, match="bounds a KL divergence"):
        tiny_config("plugin.epsilon=0.002", "plugin.distance=mse")


def test_a_batch_without_new_rows_has_no_masked_terms():
    method, step = make_step()
    step(random_images(8), torch.tensor([0, 1, 4, 2]))
    terms = step.meter.read(1, "")
    assert [terms[name] for name in ("merge", "transfer", "cpns_intra_risk", "cpns_intra_distance")] == [
        0
    ] * 4
    assert all(parameter.isfinite().all() for parameter in method.parameters())


@pytest.mark.slow
def test_every_ablation_trains_and_changes_the_loss(tmp_path):
    ablations = ["seed=1", "plugin.intra=false", "plugin.inter=false", "plugin.staged=false", "plugin.beta=0"]
    ablations += [
        "plugin.objective=literal",
        "plugin.surrogate=log",
        "plugin.hold_delta=false",
        "plugin.epsilon=0.001",
    ]
    ablations += [f"plugin.distance={name}" for name in ("mse", "cross_entropy", "wasserstein")]
    losses = set()
    for index, ablation in enumerate(ablations):
        results = train(tmp_path / str(index), "method=der", "scenario.max_tasks=2", ablation)
        assert results["objective"] == ("literal" if "literal" in ablation else "default")
        losses.add(logged(tmp_path / str(index))["joint/cpns"][-1])
    assert len(losses) == len(ablations)
    assert all(map(math.isfinite, losses))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is on only where there is no GPU")
@pytest.mark.slow
def test_a_run_on_the_interpreted_kernel_follows_the_reference(tmp_path):
    for backend in ("torch", "triton"):
        results = train(
            tmp_path / backend, f"runtime.kernels={backend}", "run.log_every=1", "train.max_steps=5"
        )
        assert results["runtime"]["kernel"] == backend
    reference, kernel = logged(tmp_path / "torch"), logged(tmp_path / "triton")
    assert len(reference["joint/cpns"]) == 10
    assert kernel["joint/cpns"] != reference["joint/cpns"]  # two implementations, so not to the bit
    for tag in reference:
        assert kernel[tag] == pytest.approx(reference[tag], rel=1e-3, abs=1e-5), tag
