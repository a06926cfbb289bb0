"""The methods on a frozen ViT: their mathematics by hand, and what the engine gives each of them."""

import math
from copy import deepcopy
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn import functional as F

from cpns.configs.errors import UserError
from cpns.configs.schema import Schedule
from cpns.engine import load
from cpns.engine.methods.base import TaskData
from cpns.engine.methods.build import make_method
from cpns.engine.models.vit import frozen_weights
from cpns.engine.runs.check import SMALL_RUN, check_method
from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training.optimizers import learning_rate
from cpns.pipelines.scenario import split_into_tasks
from support import (
    GPU,
    ON_A_VIT,
    ON_CPU,
    ROOT,
    TINY,
    Recording,
    assert_same_run,
    assert_step_matches,
    checkpoint_of,
    finish,
    grown_method,
    logged,
    make_step,
    pooled,
    results_of,
    start_python,
    start_torchrun,
    tiny_config,
    train,
)

timm = pytest.importorskip("timm")

VIT = ("model.backbone=timm/test_vit", "model.pretrained=false", "data.image_size=32", "augment.crop=resized")
SMALL = {"ranpac_adapter": ["method.columns=40"]}
PAIRS = [*((method, "none") for method in ON_A_VIT), ("der_adapter", "cpns")]
every_pair = pytest.mark.parametrize(("method", "plugin"), PAIRS)
IMAGES = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
NEW_LABELS = torch.tensor([5, 6, 7, 7, 6, 5])  # of the last task of `make_step`


def choose(method, plugin="none", *more):
    gentle = ("train.first.lr=0.01", "train.later.lr=0.01", "scenario.classes=[0,1,2,3,4,5]")
    return *VIT, *gentle, f"method={method}", f"plugin={plugin}", *SMALL.get(method, []), *more


def step_and_twin(name, *more):
    method, step = make_step(*choose(name, "none", *more), double=True)
    return method, step, deepcopy(method)


def test_l2p_pulls_the_nearest_keys_and_classifies_by_their_prompts():
    method, step, twin = step_and_twin("l2p", "method.top_k=2", "method.key_weight=0.3")
    vit, features, distances, choices = twin.pool.vit, [], [], set()
    for image in IMAGES.split(1):
        cosines = F.cosine_similarity(vit.model(image), twin.pool.keys)
        nearest = cosines.argsort()[-2:]
        tokens = torch.cat([vit.embed(image), *twin.pool.prompts[nearest].split(1)], dim=1)
        features.append(vit.model.norm(vit.model.blocks(tokens))[0, -10:].mean(0))
        distances.append((1 - cosines[nearest]).sum())
        choices.add(frozenset(nearest.tolist()))
    assert len(choices) > 1
    logits = twin.head(torch.stack(features)).masked_fill(torch.arange(8) < 5, -math.inf)
    terms = {"classification": F.cross_entropy(logits, NEW_LABELS), "key_distance": sum(distances) / 6}
    total = terms["classification"] + 0.3 * terms["key_distance"]
    assert_step_matches(method, step, IMAGES, NEW_LABELS, twin, terms, total)


def test_coda_prompt_weighs_all_components_and_trains_the_newest():
    more = ("method.components=2", "method.blocks=2", "method.length=4", "method.orthogonality_weight=0.3")
    method, step, twin = step_and_twin("coda_prompt", *more)
    vit, (keys, attention, prompts) = twin.components.vit, (rows() for rows in twin.components.matrices())
    queries, prefixes = vit.model(IMAGES), torch.zeros(2, 6, 4 * 64, dtype=torch.float64)
    for block, component in product(range(2), range(6)):
        weights = F.cosine_similarity(queries * attention[block, component], keys[block, component])
        prefixes[block] += weights[:, None] * prompts[block, component]
    logits = twin.head(vit(vit.embed(IMAGES), prefixes=list(prefixes.view(2, 6, 2, 2, 64))))
    terms = {
        "classification": F.cross_entropy(logits[:, 5:], NEW_LABELS - 5),
        "orthogonality": sum(
            F.mse_loss(m @ m.T, torch.eye(6).double()) for m in (*keys, *attention, *prompts)
        ),
    }
    total = terms["classification"] + 0.3 * terms["orthogonality"]
    assert_step_matches(method, step, IMAGES, NEW_LABELS, twin, terms, total)
    for trained, before in zip(method.components.matrices(), twin.components.matrices(), strict=True):
        assert (trained() != before()).any(2).tolist() == [[False] * 4 + [True] * 2] * 2


def test_coda_prompts_new_components_are_orthonormal_also_beyond_the_width():
    tasks = split_into_tasks(6, None, 2)
    method = grown_method(tiny_config(*choose("coda_prompt", "none", "method.components=30")), tasks[:1])
    for task in tasks[1:]:
        before = method.components.keys().detach()
        method.grow(task)
        old, new = method.components.keys().split([30 * task.index, 30], dim=1)
        assert torch.equal(old, before)
        torch.testing.assert_close(new @ new.mT, torch.eye(30).expand(5, -1, -1))
        assert (new @ old[:, -34:].mT).abs().max() < 1e-5


def test_coda_prompts_rate_falls_to_a_sixtieth_an_epoch_late():
    schedule = Schedule(epochs=3, lr=2, weight_decay=0, decay="quarter_cosine")
    assert [learning_rate(schedule, epoch) for epoch in (0, 1.5, 2)] == pytest.approx(
        [2, 2, 1.42528], abs=1e-5
    )
    assert learning_rate(schedule.resized(1), 0.5) == 2


def test_ease_trains_its_newest_adapters_alone_and_runs_no_others():
    method, step, twin = step_and_twin("ease", "method.dropout=0")
    for old in method.extractors[:-1]:
        old.top.register_forward_hook(lambda *_: pytest.fail("an old adapter ran"))
    cosines = F.cosine_similarity(pooled(twin.extractors[-1], IMAGES)[:, None], twin.proxy.new, dim=2)
    loss = F.cross_entropy(twin.proxy.scale * cosines, NEW_LABELS - 5)
    assert_step_matches(method, step, IMAGES, NEW_LABELS, twin, {"classification": loss}, loss)
    assert not step.fixed.width


@torch.no_grad()
def test_ease_estimates_old_means_in_later_subspaces_and_favours_a_classs_own():
    torch.manual_seed(0)
    method, task_of = (
        make_method(tiny_config(*choose("ease", "none", "method.alpha=0.4"))),
        [0, 0, 1, 1, 1, 2],
    )
    features = torch.randn(6, 4, 3, 64)  # [classes, images, subspaces, width]
    for task in split_into_tasks(6, None, [2, 3, 1]):
        method.grow(task)
        new, labels = features[task.num_old : task.num_seen], torch.arange(task.num_old, task.num_seen)

        def read(*extractors, new=new):
            return new[:, :, : len(extractors)].flatten(0, 1).flatten(1)

        method.stages(task)[0].conclude(TaskData(None, labels.repeat_interleave(4), read))
    measured, image, expected = features.mean(1), torch.randn(3, 64), torch.zeros(6)
    for (label, own), subspace in product(enumerate(task_of), range(3)):
        mean = measured[label, subspace]
        if subspace > own:
            known = measured[task_of.index(subspace) :]
            mean = F.cosine_similarity(measured[label, own], known[:, own]).softmax(0) @ known[:, subspace]
        share = 1 if subspace == own else 0.4 / 2
        expected[label] += share * F.cosine_similarity(image[subspace], mean, dim=0)
    torch.testing.assert_close(method.head(image.view(1, -1))[0], 16 * expected)


def test_der_starts_a_tasks_adapters_from_the_last_ones():
    first, second = split_into_tasks(4, None, 2)
    method = grown_method(tiny_config(*choose("der_adapter")), [first]).eval()
    method.grow(second)
    old, new = method.extractors
    assert torch.equal(old(IMAGES.float()), new(IMAGES.float()))
    assert set(old.parameters()).isdisjoint(new.parameters()) and frozen_weights(old) == frozen_weights(new)


@pytest.mark.parametrize(
    ("method", "setting", "message"),
    [
        ("ease", "model.backbone=resnet32", "needs a ViT"),
        ("aper", "model.backbone=resnet32", "needs a ViT"),
        ("l2p", "method.top_k=11", "method.pool_size only 10"),
        ("coda_prompt", "method.length=5", "must be even"),
        ("coda_prompt", "method.blocks=7", "at most 6"),
        ("coda_prompt", "method.components=65", "at most 64"),
    ],
)
def test_what_cannot_work_is_refused_before_training(method, setting, message):
    with pytest.raises(UserError, match=message):
        make_method(tiny_config(*choose(method, "none", setting)))


@every_pair
def test_a_step_reads_nothing_on_the_host_and_embeds_its_images_once(method, plugin):
    sizes = (3,) if method in ("aper", "ranpac_adapter") else (3, 2, 3)
    _, step = make_step(*choose(method, plugin), sizes=sizes)
    with Recording() as recording:
        step(IMAGES.float(), NEW_LABELS - 8 + sum(sizes))
    assert not recording.host_reads()
    assert [op for op, *_ in recording.calls].count(torch.ops.aten.convolution.default) == 1


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("vit")

    def run(method, plugin="none"):
        if not (folder := root / f"{method}-{plugin}").exists():
            train(folder, *choose(method, plugin))
        return folder

    return run


def stored_bytes(tensors):
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()
    )


@every_pair
def test_a_run_stores_the_vit_once_and_unchanged(run_of, method, plugin):
    folder, fresh = run_of(method, plugin), make_method(tiny_config(*choose(method, plugin)))
    stored, model = checkpoint_of(folder)["model"], load(folder)
    vit = {name: each for name, each in stored.items() if ".vit.model." in name}
    size = sum(each.numel() for each in timm.create_model("test_vit", num_classes=0).parameters())
    assert stored_bytes(vit.values()) == stored_bytes(frozen_weights(model)) == 4 * size
    assert all(torch.equal(each, vit[name]) for name, each in fresh.state_dict().items() if name in vit)
    weights = sum(each.numel() for each in (*model.parameters(), *model.buffers()))
    assert checkpoint_of(folder)["history"][-1]["parameters"] == weights
    assert results_of(folder)["finished"]


def test_aper_joins_the_pretrained_features_to_those_of_the_first_tasks_adapters(run_of):
    checkpoint, model = checkpoint_of(run_of("aper")), load(run_of("aper"))
    assert [task["steps"] for task in checkpoint["history"]] == [3, 0, 0]
    plain, adapted = model.features(IMAGES.float()).chunk(2, dim=1)
    torch.testing.assert_close(plain, model.extractors[0].trunk.vit.model(IMAGES.float()))
    assert not torch.equal(plain, adapted)
    features, labels, held_out = (checkpoint["features"][name] for name in ("values", "labels", "held_out"))
    means = torch.stack([features[(labels == label) & ~held_out].mean(0) for label in range(6)])
    torch.testing.assert_close(model.head.weight, F.normalize(means))


@pytest.mark.slow
@every_pair
def test_check_finds_no_problem(method, plugin):
    assert check_method(tiny_config(*choose(method, plugin), *SMALL_RUN)) == []


@pytest.mark.slow
@every_pair
def test_an_export_holds_the_vit_once(run_of, tmp_path, method, plugin):
    pytest.importorskip("onnxscript")
    from cpns.engine.inference.export import export

    export(run_of(method, plugin), tmp_path / "model.onnx", None, False)  # which compares it with PyTorch
    import onnx

    exported = sum(math.prod(each.dims) for each in onnx.load(tmp_path / "model.onnx").graph.initializer)
    # The exporter stores the transpose of a matrix as small as this ViT's 64 × 64 once for each use.
    assert exported < 1.15 * load(run_of(method, plugin)).size()


def command(folder, *overrides):
    return *TINY, *ON_CPU, *overrides, f"run.dir={folder}", "run.save_every=0"


@pytest.mark.slow
@every_pair
def test_a_killed_run_ends_as_an_unbroken_one(run_of, tmp_path, method, plugin):
    stage = "train" if plugin == "none" else "joint"
    settings = command(tmp_path, *choose(method, plugin))
    killed = start_python(ROOT / "tests/killed.py", "SIGKILL", 0, f"{stage}:2", 0, *settings)
    assert "sending SIGKILL" in killed.communicate()[0]
    assert len(RunFolder(tmp_path).read_checkpoint()["history"]) < 3
    train(tmp_path, *choose(method, plugin))
    assert_same_run(tmp_path, run_of(method, plugin))


@pytest.mark.slow
@every_pair
def test_two_ranks_learn_what_one_does(tmp_path, method, plugin):
    settings = choose(method, plugin, *([] if method in ("l2p", "coda_prompt") else ["method.dropout=0"]))
    finish(start_torchrun("-m", "cpns.engine.train", *command(tmp_path / "two", *settings), processes=2))
    train(tmp_path / "one", *settings)
    with torch.no_grad():
        one, two = (load(tmp_path / name)(IMAGES.float()).softmax(1) for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["l2p", "coda_prompt", "der_adapter"])
def test_prompts_and_adapters_compile_and_run_in_bf16(tmp_path, monkeypatch, method):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    fast = ("runtime.compile=true", "runtime.precision=bf16", "scenario.max_tasks=2")
    used = train(tmp_path, *choose(method), *fast)["runtime"]
    assert (used["compile"], used["given_up"]) == (True, {})


@pytest.mark.gpu
@every_pair
def test_a_run_on_a_gpu_is_captured(tmp_path, method, plugin):
    fast = ("runtime.device=cuda", "runtime.precision=bf16", "runtime.cuda_graph=true", "train.max_steps=6")
    train(tmp_path, *choose(method, plugin), *fast, "scenario.max_tasks=2", ranks=GPU)
    assert results_of(tmp_path)["finished"] and results_of(tmp_path)["runtime"]["cuda_graph"]


@pytest.mark.parametrize("name", ["l2p", "coda_prompt"])
def test_weight_decay_does_not_erase_the_old_classes_of_a_prompt_method(name):
    method, step, twin = step_and_twin(name, "train.later.optimizer=adam", "train.later.weight_decay=1e-4")
    step(IMAGES, NEW_LABELS)
    assert torch.equal(method.head.weight[:5], twin.head.weight[:5])
    assert not torch.equal(method.head.weight[5:], twin.head.weight[5:])


@pytest.mark.parametrize("name", ["l2p", "coda_prompt"])
def test_a_prompt_method_refuses_a_task_of_one_class(tmp_path, name):
    with pytest.raises(UserError, match="Task 2 has one class"):
        train(tmp_path, *choose(name, "none", "scenario.base=5"))


@pytest.mark.parametrize("name", ["aper", "ease"])
def test_a_head_that_is_solved_after_the_stage_is_not_scored_during_it(tmp_path, name):
    train(tmp_path, *choose(name, "none", "eval.every=1", "scenario.max_tasks=1", "train.batch_size=2000"))
    assert "accuracy/head" in logged(tmp_path) and "accuracy/during_training" not in logged(tmp_path)
