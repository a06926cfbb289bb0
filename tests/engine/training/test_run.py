"""Whole small runs in one process."""

import gc
import math
import os

import numpy as np
import psutil
import pytest
import torch

from cpns.configs.errors import UserError
from cpns.engine.methods import tagfex
from cpns.engine.methods.build import make_method
from cpns.engine.runs.data import make_scenario
from cpns.engine.training.trainer import Trainer
from support import (
    assert_same_run,
    checkpoint_of,
    exemplars_of,
    logged,
    results_of,
    same_weights,
    tiny_config,
    train,
    write_class_folders,
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return folder


def test_a_run_leaves_its_results_settings_events_and_one_checkpoint(unbroken):
    results = results_of(unbroken)
    assert (results["version"], results["finished"], results["rule"]) == (1, True, "head")
    assert results["classes"] == [str(digit) for digit in np.random.RandomState(1993).permutation(10)[:6]]
    assert list(map(len, results["matrix"])) == [1, 2, 3]
    assert results["runtime"].items() >= {"device": "cpu", "loader": "resident", "kernel": "torch"}.items()
    assert results["runtime"]["versions"]["torch"] in torch.__version__
    assert logged(unbroken)["accuracy/head"] == pytest.approx(results["accuracy"])
    assert "batch_size: 16" in (unbroken / "config.yaml").read_text()
    assert sorted(os.listdir(unbroken / "checkpoints")) == ["task-0003.pt"]


def test_the_reported_accuracies_are_those_of_the_saved_model(tmp_path):
    results, config = train(tmp_path, "train.max_steps=25"), tiny_config()
    checkpoint, scenario, method = (
        checkpoint_of(tmp_path),
        make_scenario(config),
        make_method(config),
    )
    for task in scenario.tasks:
        method.grow(task)
    method.load_state_dict(checkpoint["model"])
    model = method.classifier().eval().requires_grad_(False)

    def features(pixels):
        images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.3) / 0.38
        return torch.cat([extractor(images).mean((2, 3)) for extractor in model.extractors], 1)

    def accuracy(predicted):
        return 100 * (predicted.numpy() == scenario.test.labels).mean()

    unit, test = torch.nn.functional.normalize, features(scenario.test.pixels)
    kept = [
        scenario.train.pixels[scenario.train.labels == c][at] for c, at in enumerate(exemplars_of(tmp_path))
    ]
    means = unit(torch.stack([unit(features(pixels)).mean(0) for pixels in kept]))
    assert results["last"] == pytest.approx(accuracy(model.head(test).argmax(1)))
    assert results["nme"]["last"] == pytest.approx(accuracy(torch.cdist(unit(test), means).argmin(1)))
    assert results["nme"]["last"] > 50
    lengths = model.head.weight.norm(dim=1)
    assert lengths[4:].mean() == pytest.approx(lengths[:4].mean())


def test_watching_a_run_changes_nothing_in_it(tmp_path):
    train(tmp_path / "quiet", "train.batch_size=200")
    train(
        tmp_path / "watched", "train.batch_size=200", "eval.every=1", "run.log_every=1", "run.profile_steps=2"
    )
    assert len(logged(tmp_path / "watched")["accuracy/during_training"]) == 7
    assert "aten::convolution" in (tmp_path / "watched/traces/task3-joint.json").read_text()
    assert_same_run(tmp_path / "quiet", tmp_path / "watched")


def test_the_training_seed_changes_the_weights_and_not_the_classes(unbroken, tmp_path):
    assert train(tmp_path, "seed=2")["classes"] == results_of(unbroken)["classes"]
    assert not same_weights(checkpoint_of(tmp_path)["model"], checkpoint_of(unbroken)["model"])


def test_the_order_seed_changes_the_classes_and_nothing_else(unbroken, tmp_path):
    classes = train(tmp_path / "seeded", "scenario.order_seed=7")["classes"]
    assert classes != results_of(unbroken)["classes"]
    train(tmp_path / "named", f"scenario.classes=[{','.join(classes)}]")
    assert_same_run(tmp_path / "seeded", tmp_path / "named")


@pytest.mark.parametrize("loader", ["torchvision", "dali"])
def test_every_loader_gives_the_same_run(unbroken, tmp_path, loader):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    assert train(tmp_path, f"data.loader={loader}")["runtime"]["loader"] == loader
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("override", "tolerance"),
    [("runtime=plain", 1e-3), ("runtime.precision=bf16", 0.1), ("runtime.precision=fp16", 0.05)],
)
def test_the_runtime_changes_rounding_only(unbroken, tmp_path, override, tolerance):
    train(tmp_path, override)
    for tag in ("train/classification", "joint/classification", "joint/contrastive", "joint/cpns"):
        assert logged(tmp_path)[tag] == pytest.approx(logged(unbroken)[tag], rel=tolerance), tag


def test_small_classes_small_tasks_and_one_class_a_task(tmp_path):
    """129 images at batch 128, then tasks of one class with 1 and 3 images: below a batch and the quota."""
    data = write_class_folders(tmp_path / "data", [64, 65, 1, 3])
    split = ("scenario.base=2", "scenario.increment=1", "train.batch_size=128", "memory.total=20")
    results = train(tmp_path / "run", *data, *split)
    assert list(map(len, exemplars_of(tmp_path / "run"))) == [5, 5, 1, 3]
    assert results["top5"] == results["nme"]["top5"] == [100, 100, 100]
    assert all(math.isfinite(value) for values in logged(tmp_path / "run").values() for value in values)


@pytest.mark.parametrize("loader", ["torchvision", "dali"])
def test_loaders_take_a_batch_that_a_long_tail_has_joined(tmp_path, loader):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    sizes = ("train.batch_size=150", "train.min_tail=150", "scenario.max_tasks=1", "run.log_every=1")
    train(tmp_path, f"data.loader={loader}", "eval.every=1", *sizes)
    assert len(logged(tmp_path)["accuracy/during_training"]) == 3  # about 290 images in one step an epoch


def test_a_stage_with_few_images_gets_more_epochs(tmp_path):
    """About 290 images make 2 full batches and a tail: 2 epochs are raised to 4, and 5 stay."""
    for epochs, steps in ((2, 12), (5, 15)):
        settings = (
            "train.batch_size=100",
            "train.max_steps=null",
            "scenario.max_tasks=1",
            "train.min_steps=7",
        )
        train(tmp_path / str(epochs), *settings, f"train.first.epochs={epochs}")
        assert checkpoint_of(tmp_path / str(epochs))["history"][0]["steps"] == steps


def test_old_classes_keep_the_front_of_their_lists(tmp_path):
    train(tmp_path, "scenario.max_tasks=1")
    first = exemplars_of(tmp_path)
    train(tmp_path)
    later = exemplars_of(tmp_path)
    assert (list(map(len, first)), list(map(len, later))) == ([15] * 2, [5] * 6)
    assert [ids[:5] for ids in first] == later[:2]


def test_a_non_finite_loss_stops_the_run_names_the_term_and_keeps_the_checkpoint(
    unbroken, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(tagfex, "distillation", lambda logits, *_: logits.sum(1) * torch.nan)
        with pytest.raises(
            UserError, match=r"task 2, stage intra, epoch 1, starting with the term transfer\."
        ):
            train(tmp_path)
    assert (results_of(tmp_path)["finished"], len(checkpoint_of(tmp_path)["history"])) == (False, 1)
    train(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_weights_spoilt_by_the_last_step_are_not_saved(tmp_path):
    with pytest.raises(UserError, match="is not finite in task 1"):
        train(tmp_path, "train.max_steps=1", "train.first.lr=1e38", "train.first.weight_decay=1e10")
    assert checkpoint_of(tmp_path) is None


@pytest.mark.slow
def test_fifty_tasks_leak_nothing_and_compile_nothing_after_the_second(tmp_path, monkeypatch):
    from torch._dynamo.utils import counters

    process, readings, learn = psutil.Process(), [], Trainer.learn

    def learn_and_measure(trainer, task):
        learn(trainer, task)
        trainer.context.saver.wait()
        trainer.context.saver._thread.submit(
            int
        ).result()  # until its next job, the writer may still hold its copy
        gc.collect()
        storages = [
            o.untyped_storage() for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)
        ]
        readings.append(
            {
                "threads": process.num_threads(),
                "files": process.num_fds(),
                "graphs": counters["stats"]["unique_graphs"],
                "resident": process.memory_info().rss,
                "tensors": len(storages) - len(trainer.context.method.state_dict()),
            }
        )

    monkeypatch.setattr(Trainer, "learn", learn_and_measure)
    data = write_class_folders(tmp_path / "data", [4] * 100, test_count=1)
    sizes = ("scenario.max_tasks=50", "memory.total=200", "train.batch_size=4", "train.max_steps=2")
    graphs_before = counters["stats"]["unique_graphs"]
    train(tmp_path / "run", *data, *sizes, "runtime.compile=true")
    early, last = readings[4], readings[49]
    assert last["graphs"] == readings[1]["graphs"] == graphs_before + 2
    assert (last["threads"], last["files"]) == (early["threads"], early["files"])
    # Beyond its weights, a task adds a block in each of the two feature caches.
    assert last["tensors"] - early["tensors"] <= 45 * 2
    assert last["resident"] - early["resident"] < 150e6


def test_a_dry_run_leaves_features_of_ordinary_size(tmp_path):
    """With its running statistics, a ResNet after two steps gives features in the thousands."""
    dry = ("model.backbone=resnet32", "train.max_steps=2", "train.first.lr=1", "scenario.max_tasks=2")
    train(tmp_path, "method=der", "plugin=none", *dry)
    assert logged(tmp_path)["train/classification"][-1] < 1000
