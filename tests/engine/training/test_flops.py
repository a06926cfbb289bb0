"""`pflop` against PyTorch's counter round a whole plain run, and against counts by hand."""

import re
import shutil

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cpns.configs.compose import load_config
from cpns.engine import api
from cpns.engine.analysis.report.published import published_table
from cpns.engine.closed_form.ridge import Ridge
from cpns.engine.methods.single import Finetune
from cpns.engine.models.backbones import Extractor
from cpns.engine.runs.data import make_scenario
from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training.flop_counter import PartCounter, count_flops
from cpns.engine.training.flops import count_run
from cpns.pipelines.index import ImageSet
from cpns.pipelines.scenario import Scenario, split_into_tasks
from folders import command
from frozen import HEADS, HERE, train_on, write_photos
from support import (
    ON_CPU,
    PAIRS,
    TINY,
    assert_same_run,
    checkpoint_of,
    finish,
    results_of,
    start_torchrun,
    tiny_config,
    train,
)

# The count leaves out the padding of an evaluation batch, and the extra pass after a stage under 20 steps.
PLAIN = ("runtime=plain", "eval.batch_size=1", "train.max_steps=21", "data.validation=0.1")
BANK = ("bank.views=2", "bank.renew_every=1", "train.first.optimizer=muon", "train.later.optimizer=muon")
QUICK = [("der", "none"), ("lwf", "none")]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Six classes of one size, which herding does not pad."""
    root = tmp_path_factory.mktemp("pictures")
    write_photos(root / "train", "ant bee cat dog elk fly", range(19), size=(8, 8))
    write_photos(root / "test", "ant bee cat dog elk fly", range(50, 52), size=(8, 8))
    return "data.dataset=folder", f"data.root={root}"


@pytest.mark.parametrize(
    ("method", "plugin"),
    [pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow) for pair in PAIRS],
)
def test_the_count_is_what_pytorch_counts_in_a_whole_plain_run(tmp_path, pictures, method, plugin):
    settings = (f"method={method}", f"plugin={plugin}", *(BANK if method == "der" else ()), *pictures, *PLAIN)
    config = tiny_config(*settings, "train.min_steps=21")
    counted = sum(sum(task.parts.values()) for task in count_run(config, make_scenario(config)).values())
    with FlopCounterMode(display=False) as counter:
        train(tmp_path, *settings, "train.min_steps=21")
    # A stage's preparation counts only with its pass through the extractor, and GeoDL is no parabola.
    tolerance = 0.02 if plugin in ("cafeboost", "geodl") else 1e-9
    assert counted == pytest.approx(counter.get_total_flops(), rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("views", [0, 2])
def test_a_frozen_trunk_is_counted_once(tmp_path, pictures, views):
    settings = ("method=memo", "method.train_trunk=false", f"bank.views={views}", "train.min_steps=21")
    config = tiny_config(*settings, *pictures, *PLAIN)
    counted = sum(sum(task.parts.values()) for task in count_run(config, make_scenario(config)).values())
    with FlopCounterMode(display=False) as counter:
        train(tmp_path, *settings, *pictures, *PLAIN)
    assert counted == pytest.approx(counter.get_total_flops(), rel=1e-9)


def count_on_cifar100(arguments):
    config = load_config(f"+exp={arguments}".split())
    train_set, test_set = (
        ImageSet(np.arange(100).repeat(each), pixels=np.zeros((100 * each, 1, 1, 3), np.uint8))
        for each in (500, 100)
    )
    tasks = split_into_tasks(100, config.scenario.base, config.scenario.increment)
    return count_run(config, Scenario(list(map(str, range(100))), tasks, train_set, test_set))


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "pflop"), published_table()["pflop"].items())
def test_the_report_has_the_published_recipes_true_counts(arguments, pflop):
    counted = sum(sum(task.parts.values()) for task in count_on_cifar100(arguments).values())
    assert counted / 1e15 == pytest.approx(pflop, rel=1e-3)


def test_ders_published_run_by_hand():
    """ResNet-18 at 32 pixels. Training takes three passes, less the first layer's gradient of the image."""
    stem = 2 * 32**2 * 3 * 64 * 9
    layer = 2 * 32**2 * 64 * 64 * 9  # the same in every stage, and half of it where the stride is 2
    image = stem + layer * (4 + 3 * (3.5 + 1 / 18))
    steps = 200 * 5000 * (3 * image - stem)
    for old in range(1, 10):
        steps += 170 * (5000 + 2000 // (10 * old) * 10 * old) * (3 * image - stem + old * image)
    counted = count_on_cifar100("cifar100_der")
    assert counted[9].image == pytest.approx(10 * image)
    assert sum(task.parts["steps"] for task in counted.values()) == pytest.approx(steps, rel=5e-4)  # heads


def test_attention_is_counted_on_a_cpu():
    width, tokens = 16, 12  # the 3 × 4 rows of an image

    class Attending(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Linear(4, width)
            self.attention = torch.nn.MultiheadAttention(width, 2, batch_first=True)

        def forward(self, images):
            x = self.embed(images.flatten(1, 2))
            return self.attention(x, x, x, need_weights=False)[0].mT[..., None]

    by_hand = 2 * tokens * width * (4 + 4 * width + 2 * tokens)
    assert PartCounter(4).image(Extractor([Attending()], width).requires_grad_(False)) == by_hand


def test_a_ridge_regression_by_hand():
    rows, columns, classes = 300, 200, 3
    features, labels = torch.randn(rows, columns), torch.arange(classes).repeat_interleave(100)
    by_hand = 2 * rows * columns**2 + columns**3 // 3 + 2 * columns**2 * classes
    assert count_flops(lambda: Ridge(features, labels, lambda x: x).weights(1.0)) == by_hand


def test_a_closed_form_run_counts_each_image_once_and_its_solving(tmp_path):
    data = write_photos(tmp_path / "data", "ant bee cat")
    shutil.copy(data / "ant/0.png", data / "ant/copy.png")
    first = train_on(data, tmp_path / "run", "scenario.increment=2", *HEADS["primal"])
    api.add(tmp_path / "run", write_photos(data, "ant dog", range(20, 40)), tmp_path / "more", *HERE)
    image = 2 * 9 * (8**2 * 3 * 8 + 4**2 * 8 * 32)
    counts = [task["flops"] for task in checkpoint_of(tmp_path / "more")["history"]]
    assert [task["features"] for task in counts] == [60 * image, 30 * image, 30 * image]
    assert all(task["solving"] > 40**3 / 3 for task in counts)
    assert first["pflop"] * 1e15 == pytest.approx(sum(sum(task.values()) for task in counts[:2]))


@pytest.mark.parametrize("settings", [("method=tagfex", "plugin=cpns"), ("method=ranpac", "plugin=none")])
def test_counting_changes_no_result_and_no_random_state(tmp_path, monkeypatch, settings):
    config = tiny_config(*settings)
    scenario, state = make_scenario(config), torch.get_rng_state()
    assert count_run(config, scenario) and torch.equal(state, torch.get_rng_state())
    train(tmp_path / "counted", *settings, flops=True)
    monkeypatch.setattr(FlopCounterMode, "__enter__", lambda counter: counter)
    monkeypatch.setattr(FlopCounterMode, "__exit__", lambda *_: None)
    assert train(tmp_path / "uncounted", *settings)["pflop"] is None
    assert_same_run(tmp_path / "counted", tmp_path / "uncounted")


def test_the_count_is_the_plans_with_any_runtime_and_after_a_resume(tmp_path, monkeypatch, capsys):
    whole = train(tmp_path / "whole", "runtime=plain", flops=True)["pflop"]
    write = RunFolder.write_checkpoint

    def stop_inside_the_second_task(folder, checkpoint):
        write(folder, checkpoint)
        if checkpoint["history"] and checkpoint["progress"]:
            raise KeyboardInterrupt

    other = ("runtime.steps_ahead=2", "eval.batch_size=50", "run.save_every=0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "write_checkpoint", stop_inside_the_second_task)
        train(tmp_path / "stopped", *other, flops=True)
    assert 0 < results_of(tmp_path / "stopped")["pflop"] < whole
    assert train(tmp_path / "stopped", *other, flops=True)["pflop"] == whole
    assert command("train", *TINY, *ON_CPU, "--plan") == 0
    assert float(re.search(r"(\S+) PFLOP", capsys.readouterr().out)[1]) == pytest.approx(whole, rel=1e-3)


@pytest.mark.slow
def test_two_ranks_count_as_one_does(tmp_path):
    finish(start_torchrun("-m", "cpns.engine.train", *TINY, *ON_CPU, f"run.dir={tmp_path}/two", processes=2))
    assert results_of(tmp_path / "two")["pflop"] == train(tmp_path / "one", flops=True)["pflop"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["der", "ranpac"])
def test_a_gpu_counts_as_a_cpu_does(tmp_path, method):
    settings = (
        f"method={method}",
        "plugin=none",
        *["method.columns=400", "method.lam=1"] * (method != "der"),
    )
    cpu, gpu = (
        api.train(*TINY, *settings, f"runtime.device={device}", f"run.dir={tmp_path / device}")["pflop"]
        for device in ("cpu", "cuda")
    )
    assert cpu == gpu > 0


class NeedsRealImages(Finetune):
    def losses(self, task, batch, features):
        assert batch.images.std() > 0
        return super().losses(task, batch, features)


def test_a_method_that_cannot_be_counted_still_trains(tmp_path, caplog):
    settings = ("method=custom", f"method._target_={__name__}.NeedsRealImages", "plugin=none")
    results = train(tmp_path, *settings, flops=True)
    assert results["finished"] and results["pflop"] is None
    assert "arithmetic cannot be counted" in caplog.text
