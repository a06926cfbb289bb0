"""A run that is stopped, killed or damaged ends as an unbroken one does."""

import math
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cpns.configs.errors import UserError
from cpns.engine.storage.run_folder import RunFolder
from support import (
    CPU,
    GPU,
    ON_CPU,
    PAIRS,
    ROOT,
    TINY,
    assert_same_run,
    checkpoint_of,
    finish,
    logged,
    results_of,
    start_torchrun,
    train,
    write_class_folders,
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return folder


def train_keeping_every_step(folder, *overrides, ranks=CPU):
    checkpoints, write = [], RunFolder.write_checkpoint
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "write_checkpoint", lambda *a: (checkpoints.append(a[1]), write(*a)))
        train(folder, "run.save_every=0", *overrides, ranks=ranks)
    return checkpoints


def resume_from(checkpoint, folder, *overrides, ranks=CPU):
    with RunFolder(folder).claim():
        RunFolder(folder).write_checkpoint(checkpoint)
    return train(folder, *overrides, ranks=ranks)


@pytest.mark.parametrize(("method", "plugin"), PAIRS)
@pytest.mark.sampled(4)
def test_every_pair_trains_three_tasks_and_resumes_inside_each_stage(tmp_path, method, plugin):
    overrides = (f"method={method}", f"plugin={plugin}", "run.keep_images=false")
    checkpoints = train_keeping_every_step(tmp_path / "whole", *overrides)
    assert len(results_of(tmp_path / "whole")["accuracy"]) == 3
    inside = [
        c for c in checkpoints if len(c["history"]) == 2 and c["progress"] and c["progress"]["step"] == 2
    ]
    for index, checkpoint in enumerate([*inside, checkpoints[-2]]):  # the last of these dies while herding
        resume_from(checkpoint, tmp_path / str(index), *overrides)
        assert_same_run(tmp_path / str(index), tmp_path / "whole")
    assert inside


@pytest.mark.parametrize(
    "overrides",
    [
        ("bank.views=2", "bank.renew_every=1", "train.batch_size=200", "train.max_steps=4"),
        ("runtime.precision=fp16", "train.clip_norm=5", "train.rebalance=prior"),
        ("method=lucir", "plugin=cafeboost", "runtime=plain"),
        ("runtime.steps_ahead=3", "train.batch_size=200", "train.max_steps=4", "bank.views=2"),
        ("train.first.optimizer=muon", "train.later.optimizer=muon", "runtime.precision=fp16"),
    ],
)
@pytest.mark.sampled(3)
def test_a_run_resumes_from_any_step(tmp_path, overrides):
    overrides = (*overrides, "scenario.max_tasks=2", "run.keep_images=false")
    for index, checkpoint in enumerate(train_keeping_every_step(tmp_path / "whole", *overrides)):
        resume_from(checkpoint, tmp_path / str(index), *overrides)
        assert_same_run(tmp_path / str(index), tmp_path / "whole")
    assert index >= 10


@pytest.mark.gpu
@pytest.mark.parametrize("second", [GPU, CPU], ids=["gpu", "cpu"])
def test_a_gpus_checkpoint_resumes_on_a_gpu_or_a_cpu(tmp_path, second):
    overrides = ("train.max_steps=12", "train.first.lr=0.01", "train.later.lr=0.01", "run.log_every=1")
    checkpoint = train_keeping_every_step(tmp_path / "whole", *overrides, ranks=GPU)[-9]
    resume_from(checkpoint, tmp_path / "resumed", *overrides, ranks=second)
    resumed = logged(tmp_path / "resumed")["joint/cpns"]
    assert resumed == pytest.approx(logged(tmp_path / "whole")["joint/cpns"][-7:], rel=2e-2)


def test_raising_max_tasks_extends_a_run(unbroken, tmp_path):
    for tasks in (1, 2, 3, 3):
        train(tmp_path, f"scenario.max_tasks={tasks}")
    assert_same_run(tmp_path, unbroken)


def test_checkpoints_do_not_pile_up(tmp_path, monkeypatch):
    listings, write = [], RunFolder.write_checkpoint
    monkeypatch.setattr(
        RunFolder,
        "write_checkpoint",
        lambda *a: (write(*a), listings.append(sorted(os.listdir(tmp_path / "checkpoints")))),
    )
    train(tmp_path, "run.save_every=0")
    assert max(map(len, listings)) == 3
    assert listings[-2] == ["task-0002.pt", "task-0002_step-000000008.pt", "task-0002_step-000000009.pt"]


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_a_damaged_checkpoint_costs_the_work_since_the_one_before(unbroken, tmp_path, caplog, damage):
    train(tmp_path / "run", "scenario.max_tasks=2")
    newest = Path(shutil.copy(unbroken / "checkpoints/task-0003.pt", tmp_path / "run/checkpoints"))
    content = bytearray(newest.read_bytes())
    content[content.index(checkpoint_of(unbroken)["model"]["host.head.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(content[:5000] if damage == "cut short" else content)
    train(tmp_path / "run")
    assert "task-0003.pt is damaged" in caplog.text
    assert_same_run(tmp_path / "run", unbroken)


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint ran code",)


def test_a_checkpoint_runs_no_code(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    torch.save({"version": 1, "model": Explosive()}, tmp_path / "checkpoints/task-0001.pt")
    with pytest.raises(UserError, match="No checkpoint"):
        train(tmp_path)


def test_a_full_disk_costs_the_work_since_the_last_checkpoint(unbroken, tmp_path, monkeypatch):
    train(tmp_path, "scenario.max_tasks=1")
    write = RunFolder.write_checkpoint

    def write_to_a_full_disk(folder, checkpoint):
        if not (partial := tmp_path / "checkpoints/task-0002.pt.partial").is_symlink():
            os.symlink("/dev/full", partial)
        write(folder, checkpoint)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="since its last checkpoint is lost"):
        patch.setattr(RunFolder, "write_checkpoint", write_to_a_full_disk)
        train(tmp_path)
    assert checkpoint_of(tmp_path)["progress"]["steps"] == 9
    train(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_another_recipe_or_a_second_process_may_not_use_the_folder(unbroken):
    with pytest.raises(UserError, match=r"plugin.lam was 2.0 and is 0.1; seed was 1 and is 2"):
        train(unbroken, "seed=2", "plugin.lam=0.1")
    with pytest.raises(UserError, match="has begun 3 tasks"):
        train(unbroken, "scenario.max_tasks=2")
    with RunFolder(unbroken).claim(), pytest.raises(UserError, match="Another process"):
        train(unbroken)


def launch(folder, ranks, settings, name="SIGKILL", rank=0, moment="never", delay=0.0):
    arguments = [
        ROOT / "tests/killed.py",
        name,
        rank,
        moment,
        delay,
        *TINY,
        *ON_CPU,
        *settings,
        f"run.dir={folder}",
    ]
    if ranks > 1:
        return start_torchrun(*arguments, processes=ranks)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def interrupted(process):
    """The output of a process that a signal must have ended. The time limit turns a hang into a failure."""
    output, _ = process.communicate(timeout=300)
    assert "sending SIG" in output and process.returncode != 0, output[-3000:]
    return output


def assert_kills_change_nothing(folder, ranks, settings, moments, seed):
    draw, settings = random.Random(seed), (*settings, "train.max_steps=6", "run.save_every=0.02")
    finish(launch(folder / "whole", ranks, settings))
    for moment in moments:
        rank = 0 if moment == "write" else draw.randrange(ranks)
        delay = draw.uniform(0, 0.002 if moment == "herding" else 0.03)
        interrupted(launch(folder / "killed", ranks, settings, "SIGKILL", rank, moment, delay))
    finish(launch(folder / "killed", ranks, settings))
    assert_same_run(folder / "killed", folder / "whole")
    assert len(os.listdir(folder / "killed/checkpoints")) == 1


@pytest.mark.slow
def test_a_run_killed_in_a_stage_and_while_writing(tmp_path):
    assert_kills_change_nothing(tmp_path, 1, ["method=foster"], ["compression", "write"], seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "moment"), [("memo", "herding"), ("podnet", "balanced:2"), ("ewc", "train:5")]
)
def test_a_run_killed_around_a_pass_or_in_a_balanced_stage(tmp_path, method, moment):
    assert_kills_change_nothing(tmp_path, 1, [f"method={method}", "plugin=none"], [moment], seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "ahead", "ranks"),
    [
        *((*way, ranks) for way in [("resident", 0), ("torchvision", 0), ("dali", 4)] for ranks in (1, 2)),
        ("resident", 0, 3),
    ],
)
def test_a_run_killed_again_and_again(tmp_path, loader, ahead, ranks):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    settings = ["method=foster", f"data.loader={loader}", "data.workers=1", "scenario.max_tasks=4"]
    settings.append(f"runtime.steps_ahead={ahead}")
    moments = ["intra", "projector", "write", "joint", "compression", "herding"]
    assert_kills_change_nothing(tmp_path, ranks, settings, moments, seed=f"{loader}{ranks}")


@pytest.mark.parametrize(
    ("name", "ranks"), [("SIGINT", 1), pytest.param("SIGTERM", 2, marks=pytest.mark.slow)]
)
def test_a_signal_saves_the_steps_so_far_and_stops_every_rank(tmp_path, name, ranks):
    settings = (
        "train.max_steps=null",
        "train.first.epochs=1000",
        "data.loader=torchvision",
        "data.workers=1",
    )
    process = launch(tmp_path, ranks, settings, name, rank=ranks - 1, moment="train", delay=0.3)
    assert interrupted(process).count("Stopped. The same command") == ranks
    assert ranks > 1 or process.returncode == 128 + signal.Signals[name]
    progress = checkpoint_of(tmp_path)["progress"]
    assert 0 < progress["step"] < 5000
    assert progress["optimizers"]["momenta"][0][0]["momentum_buffer"].any()


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3)])
def test_a_killed_run_goes_on_with_other_ranks_at_its_rate(tmp_path, before, after):
    """With 44 images a task, an epoch has three steps on one rank and two on three."""
    settings = [*write_class_folders(tmp_path / "data", [22, 22, 18, 18], 1), "memory.total=8", "plugin=none"]
    settings += [
        "train.batch_size=20",
        "train.max_steps=null",
        "train.later.epochs=40",
        "train.first.epochs=2",
    ]
    settings += ["run.save_every=0", "run.log_every=1", "scenario.max_tasks=2"]
    interrupted(launch(tmp_path / "run", before, settings, moment="train:20"))
    (first_task,), stopped = map(checkpoint_of(tmp_path / "run").get, ("history", "progress"))
    finish(launch(tmp_path / "run", after, settings))
    epoch, index = divmod(stopped["step"], stopped["steps_per_epoch"])
    rates = logged(tmp_path / "run")["train/learning_rate"][first_task["steps"] + stopped["steps"] :]
    own = 3 if after == 1 else 2
    places = [e + i / 3 for e in range(40) for i in range(own) if (e, i) >= (epoch, min(index, own - 1))]
    assert epoch > 3 and rates == pytest.approx([0.025 * (1 + math.cos(math.pi * at / 40)) for at in places])


@pytest.mark.slow
def test_ctrl_c_while_the_loaders_workers_start_leaves_none_to_wait_for(tmp_path):
    settings = ("data.loader=torchvision", "data.workers=2")
    output = interrupted(launch(tmp_path, 1, settings, "SIGINT", moment="workers", delay=0.5))
    assert "Stopped. The same command" in output and "Traceback" not in output


def test_a_finished_command_writes_its_images_again_only_if_they_are_damaged_or_others(unbroken, tmp_path):
    kept, keep = shutil.copytree(unbroken, tmp_path / "run") / "images.zip", "run.keep_images=true"
    train(kept.parent, keep)
    content, written = kept.read_bytes(), kept.stat().st_ino
    train(kept.parent, keep)
    assert kept.stat().st_ino == written
    kept.write_bytes(content.replace(b"IDAT", b"IDAX", 1))
    train(kept.parent, keep)
    assert b"IDAX" not in kept.read_bytes()
    train(kept.parent, keep, "run.held_out_per_class=1")
    assert kept.stat().st_size < len(content)
