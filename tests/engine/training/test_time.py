"""Where a run says that its time went, how long it says is left, and how soon it can stop."""

import logging
import re
import time
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest

from cpns.configs.compose import load_config
from cpns.engine import cli
from cpns.engine.evaluation.evaluator import Evaluator
from cpns.engine.memory import exemplars
from cpns.engine.runs.data import make_scenario
from cpns.engine.runtime.clock import PARTS
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training import progress, saver
from cpns.engine.training.forecast import StageWork, planned_work
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders import resident
from cpns.pipelines.scenario import Scenario, split_into_tasks
from support import CPU, GPU, ON_CPU, TINY, checkpoint_of, tiny_config, train


@pytest.mark.parametrize("ranks", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_the_parts_add_up_also_over_a_resumed_run(tmp_path, monkeypatch, ranks):
    settings, write = ("bank.views=2", "eval.every=1", "train.max_steps=20"), RunFolder.write_checkpoint

    def die_inside_the_second_task(folder, checkpoint):
        write(folder, checkpoint)
        if checkpoint["history"] and checkpoint["progress"]:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "write_checkpoint", die_inside_the_second_task)
        train(tmp_path, *settings, ranks=ranks)
    results = train(tmp_path, *settings, ranks=ranks)
    assert sum(results["time"].values()) == pytest.approx(results["seconds"], rel=0.05)
    unused = {"features", "solving", *(["compile"] if ranks is CPU else [])}
    assert {part for part, seconds in results["time"].items() if seconds > 0} == set(PARTS) - unused


def test_a_delay_counts_for_the_part_in_which_it_falls(tmp_path, monkeypatch):
    now = [0.0]
    for clock in ("cpns.engine.runtime.clock.perf_counter", "time.perf_counter"):
        monkeypatch.setattr(clock, lambda: now[0])

    def delay(owner, name, seconds):
        original = getattr(owner, name)

        def delayed(*arguments, **keywords):
            now[0] += seconds
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, delayed)

    delay(resident, "draw_params", 1)  # which only training views need
    delay(exemplars.Memory, "update", 100)
    delay(Evaluator, "scores", 1000)
    delay(saver.Saver, "save", 10_000)
    results = train(tmp_path, "method=der", "plugin=none", "scenario.max_tasks=2", "train.max_steps=20")
    expected = {"data": 40, "herding": 200, "evaluation": 2000, "saving": 30_000}  # the last save comes after
    assert {part: seconds for part, seconds in results["time"].items() if seconds} == expected
    assert results["seconds"] == sum(expected.values())


def test_without_a_terminal_the_log_has_progress_lines_and_ends_with_the_time(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("cpns.pipelines.progress.SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "cpns"):
        assert cli.main(["train", *TINY, *ON_CPU, f"run.dir={tmp_path}"]) == 0
    line = (
        r"task 2, stage joint, epoch 1 of 1: classification [\d.]+, .*; [\d,]+ images/s; about [\d.]+ s left"
    )
    assert any(re.fullmatch(line, message) for message in caplog.messages)
    assert re.fullmatch(r"Time, .* in all: steps .*, data .*, herding .*, saving .*", caplog.messages[-1])


@pytest.mark.parametrize(("first_step_at", "rate"), [(0, 100), (210, 30)])
def test_the_time_left_weighs_later_stages_by_their_work_and_leaves_out_compiling_and_the_start(
    monkeypatch, caplog, first_step_at, rate
):
    now, parts = [0], {"compile": first_step_at / 10}
    monkeypatch.setattr("cpns.pipelines.progress.monotonic", lambda: now[0])
    work = [
        [StageWork("train", 0, 100, 0, 3)],
        [StageWork("intra", 0, 100, 0, 4), StageWork("joint", 0, 200, 0, 4)],
    ]
    log = progress.ProgressLog(lambda: work, Mock(read=lambda: parts))
    now[0] = first_step_at
    log.after_step(0, 0, 0, 0.0)
    now[0] += 90
    parts["compile"] += 30
    log.after_step(9000, 0, 0, 0.5)
    with caplog.at_level(logging.INFO, "cpns"):
        log.print("here", "loss 1")
    # 150 passes took 60 s, and 1,350 are left.
    assert caplog.messages == [f"here: loss 1; {rate} images/s; about 9 min left"]


@pytest.mark.parametrize("pair", ["tagfex-cpns", "foster-none", "lwf-none", "lucir-cafeboost"])
def test_the_forecast_has_the_steps_that_a_run_takes(tmp_path, pair):
    method, plugin = pair.split("-")
    settings = (f"method={method}", f"plugin={plugin}", "scenario.max_tasks=4", "train.max_steps=null")
    settings += ("train.epoch_scale=0.1", "train.batch_size=200", "run.keep_images=false")
    train(tmp_path, *settings)
    config = tiny_config(*settings)
    forecast = [sum(stage.steps for stage in task) for task in planned_work(config, make_scenario(config))]
    assert forecast == [task["steps"] for task in checkpoint_of(tmp_path)["history"]]


def test_the_forecast_of_the_imagenet_command():
    """200 epochs of 1,001 steps; then nine times 100 of those, and 3 + 170 of 1,158.

    20,000 exemplars do not divide among 300, 600, 700 or 900 classes, which takes 2, 2, 3 and 2 steps off.
    """
    config = load_config(["+exp=imagenet1k_tagfex_cpns", "model.backbone=convnet"])
    images = ImageSet(np.arange(1_281_167) * 1000 // 1_281_167, range(1_281_167))
    work = planned_work(config, Scenario([], split_into_tasks(1000, None, 100), images, images))
    assert sum(stage.steps for task in work for stage in task) == 200 * 1001 + 9 * 100 * 1001 + 173 * (
        9 * 1158 - 9
    )
    # Two views, through two trained extractors, nine frozen ones and a teacher.
    assert [stage.passes for stage in work[9]] == [2 * 16, 2 * 10, 2 * 16]


@pytest.mark.parametrize("paces", [[0.005], [0.07], [3.0], [0.05] * 7 + [2.0]], ids=str)
def test_several_ranks_meet_seldom_and_yet_within_ten_seconds(monkeypatch, paces):
    """In the last case every eighth step prepares the next eight."""
    now, meetings = [0.0], [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    ranks = Mock(world_size=2, is_main=True, all_max=lambda *numbers: numbers)
    keeper = saver.Saver(Mock(), 1e9, ranks, StopSignals())
    keeper.begin_stage()
    for step in range(4000):
        now[0] += paces[step % len(paces)]
        assert not keeper.is_due(lambda: meetings.append(now[0]), last=False)
    assert keeper.is_due(lambda: meetings.append(now[0]), last=True)
    assert max(later - earlier for earlier, later in pairwise(meetings)) < 7  # the rest is for writing
    assert len(meetings) < now[0] + 10
