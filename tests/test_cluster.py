"""The command on an ordinary cluster. Environment variables stand in for SLURM, and loopback for nodes."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import torch

from cpns.engine import cli
from folders import SMALL, write_classes
from support import (
    ON_CPU,
    ROOT,
    TINY,
    assert_same_run,
    checkpoint_of,
    finish,
    finish_together,
    free_port,
    results_of,
    start_torchrun,
    train,
)

TRAIN = ("-m", "cpns.engine.train", *TINY, *ON_CPU)
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@contextmanager
def running(commands):
    """Start each (arguments, environment), and leave none of them or their children behind."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    shared = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([*map(str, arguments)], env=shared | own, start_new_session=True, **output)
        for arguments, own in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def srun(*arguments, nodes=1, job=None, **variables):
    """The commands of two tasks. `{task}` in an argument or a variable is the task's number."""
    step = {
        "SLURM_JOB_ID": str(job or os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.1" if nodes == 1 else "127.0.0.[1-2]",
        "SLURM_STEP_TASKS_PER_NODE": "2" if nodes == 1 else "1(x2)",
        "SLURM_PROCID": "{task}",
        "SLURM_LOCALID": "{task}" if nodes == 1 else "0",
        "SLURM_NODEID": "0" if nodes == 1 else "{task}",
    }
    return [
        (
            [sys.executable, *(str(argument).replace("{task}", task) for argument in arguments)],
            {name: str(value).replace("{task}", task) for name, value in (step | variables).items()},
        )
        for task in "01"
    ]


def outputs(processes):
    return [process.communicate(timeout=300)[0] for process in processes]


def test_the_tasks_of_srun_are_the_ranks(tmp_path):
    with running(srun(*TRAIN, f"run.dir={tmp_path}", nodes=2)) as tasks:
        first, second = outputs(tasks)
    assert [task.returncode for task in tasks] == [0, 0], first + second
    assert results_of(tmp_path)["runtime"]["ranks"] == 2
    assert "after task 3" in first and "after task" not in second


@pytest.mark.slow
def test_two_jobs_on_one_node_each_equal_srun_torchrun(tmp_path):
    jobs = [srun(*TRAIN, f"run.dir={tmp_path / str(job)}", job=os.getpid() + job) for job in (1, 2)]
    with running([*jobs[0], *jobs[1]]) as tasks:
        finish_together(tasks)
    torchrun = ("-m", "torch.distributed.run", "--nnodes=2", "--node-rank={task}", "--master-addr=127.0.0.1")
    command = (*torchrun, f"--master-port={free_port()}", *TRAIN, f"run.dir={tmp_path / 'torchrun'}")
    with running(srun(*command, nodes=2)) as tasks:
        finish_together(tasks)
    assert results_of(tmp_path / "torchrun")["runtime"]["ranks"] == 2
    for job in "12":
        assert_same_run(tmp_path / job, tmp_path / "torchrun")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["seed", "scenario.max_tasks", "run.dir", "data.root"])
def test_tasks_with_different_settings_are_refused(tmp_path, key):
    value = f"{tmp_path}/{{task}}" if key in ("run.dir", "data.root") else "1{task}"
    command = (*TRAIN, f"run.dir={tmp_path}/run", f"{key}={value}")
    with running(srun(*command, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())) as tasks:
        assert all(f"differ in {key}" in output and "WORLD_SIZE=1" in output for output in outputs(tasks))
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_tasks_that_add_into_different_folders_are_refused(tmp_path):
    source, more = ROOT / "tests/fixtures/v4/tagfex-cpns", write_classes(tmp_path / "more")
    command = ("-m", "cpns.engine.cli", "add", source, "--data", more, "--out", tmp_path / "{task}")
    with running(srun(*command, *ON_CPU, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())) as tasks:
        assert all("differ in run.dir" in output for output in outputs(tasks))
    assert os.listdir(tmp_path) == ["more"]


@pytest.mark.slow
def test_a_program_trains_twice_under_one_srun(tmp_path):
    program = "import sys; from cpns.engine import api\n"
    program += f"for seed in 1, 2: api.train(*sys.argv[1:], f'seed={{seed}}', f'run.dir={tmp_path}/{{seed}}')"
    with running(srun("-c", program, *TINY, *ON_CPU)) as tasks:
        finish_together(tasks)
    assert [results_of(tmp_path / seed)["runtime"]["ranks"] for seed in "12"] == [2, 2]


@pytest.mark.slow
def test_no_stopped_task_exits_before_the_checkpoint_is_written(tmp_path):
    """SLURM may kill all tasks when the first one exits."""
    program = "import os, runpy, time; os.fsync = lambda _: time.sleep(5)\n"
    program += f"runpy.run_path({str(ROOT / 'tests/killed.py')!r})"
    settings = (*TINY, *ON_CPU, "train.max_steps=null", "train.first.epochs=1000", f"run.dir={tmp_path}")
    with running(srun("-c", program, "SIGTERM", 0, "train", 0.3, *settings)) as tasks:
        outputs(tasks[1:])
    assert tasks[1].returncode == 128 + signal.SIGTERM
    assert checkpoint_of(tmp_path)["progress"]["step"] > 0


@pytest.mark.gpu
def test_srun_with_a_gpu_bound_to_each_task(tmp_path):
    """NCCL lets two ranks share a GPU if it takes them for two hosts. Otherwise it must refuse them."""
    command = (*TRAIN, "runtime.device=cuda", f"run.dir={tmp_path}")
    bound = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with running(srun(*command, **bound)) as tasks:
        assert all("a GPU of its own" in output for output in outputs(tasks))
    with running(srun(*command, NCCL_HOSTID="node{task}", **bound)) as tasks:
        finish_together(tasks)
    runtime = results_of(tmp_path)["runtime"]
    assert (runtime["ranks"], runtime["device"]) == (2, torch.cuda.get_device_name(0))


def test_one_process_of_a_batch_script_trains_alone(tmp_path, monkeypatch):
    for name, value in SBATCH.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["train", *TINY, *ON_CPU, f"run.dir={tmp_path}"]) == 0
    assert results_of(tmp_path)["runtime"]["ranks"] == 1


def test_world_size_without_rank_is_a_clear_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert cli.main(["train", *TINY, *ON_CPU, f"run.dir={tmp_path}"]) == 1
    assert "WORLD_SIZE is 2, but RANK is not set" in capsys.readouterr().err


def test_a_container_with_64_mb_of_shared_memory_trains(tmp_path):
    container = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    data = write_classes(tmp_path / "data", ("ant", "bee"), count=16)
    settings = (*SMALL, "data.image_size=224", "data.workers=8", "data.loader=torchvision", "plugin=none")
    settings += ("model.widths=[4,4]", "model.strides=[8,8]", "train.first.epochs=100", "train.max_steps=48")
    settings += ("runtime.steps_ahead=16", f"data.root={data}", f"run.dir={tmp_path / 'run'}")
    with running([([*container, sys.executable, "-m", "cpns.engine.train", *settings], {})]) as (process,):
        finish(process, timeout=200)
    assert results_of(tmp_path / "run")["finished"]


def test_a_file_system_without_locks_trains(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    train(tmp_path, "scenario.max_tasks=1")
    assert len(train(tmp_path)["accuracy"]) == 3


def last_lines(process):
    """Those above the rule that closes torchrun's report."""
    (output,) = outputs([process])
    assert process.returncode == 1
    return "\n".join([line for line in output.splitlines() if line.strip("= ")][-2:])


def test_a_mistake_is_the_last_thing_that_torchrun_prints(tmp_path):
    settings = ("+exp=imagenet1k_tagfex_cpns", *ON_CPU, f"data.root={tmp_path / 'none'}")
    command = (ROOT / "engine/train.py", *settings, f"run.dir={tmp_path / 'run'}")
    ending = last_lines(start_torchrun(*command, processes=2))
    assert str(tmp_path / "none") in ending and 'File "' not in ending


@pytest.mark.slow
def test_the_crash_of_one_rank_is_printed_after_the_broken_connection_of_the_other(tmp_path):
    (script := tmp_path / "crash.py").write_text(
        "import os, sys\n"
        "from cpns.engine import cli\n"
        "from cpns.engine.memory.exemplars import Memory\n"
        "if os.environ['RANK'] == '1': Memory.update = lambda *_: 1 / 0\n"
        "sys.exit(cli.main(sys.argv[1:]))"
    )
    process = start_torchrun(script, "train", *TINY, *ON_CPU, f"run.dir={tmp_path / 'run'}", processes=2)
    assert "ZeroDivisionError" in last_lines(process)
