import os
import pty
import subprocess
import sys

import pytest
import torch

from cpns.configs.errors import UserError
from cpns.engine import cli
from cpns.engine.runtime import ranks
from cpns.engine.runtime.launcher import Placement, read_placement, srun_address

# The second task on the third node of `srun --ntasks 19`.
SRUN = {
    "SLURM_JOB_ID": 4711,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 19,
    "SLURM_STEP_NODELIST": "gpu[07-09]",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),3",
    "SLURM_NODEID": 2,
    "SLURM_PROCID": 17,
    "SLURM_LOCALID": 1,
}
TASK = Placement(17, 19, 1, 3, by_srun=True)


@pytest.fixture
def under_srun(monkeypatch):
    def set_variables(**changes):
        for name, value in (SRUN | changes).items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, TASK),
        ({"SLURM_NODEID": 1}, Placement(17, 19, 1, 8, by_srun=True)),
        ({"WORLD_SIZE": 19}, TASK),
        ({"WORLD_SIZE": 1}, Placement()),
        ({"WORLD_SIZE": 19, "RANK": 5, "LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 4}, Placement(5, 19, 2, 4)),
        ({"SLURM_STEP_NUM_TASKS": 1, "SLURM_NTASKS": 19}, Placement()),
    ],
    ids=[
        "srun",
        "a full node",
        "exported size",
        "separate runs",
        "srun torchrun",
        "one task, as in submitit",
    ],
)
def test_placement(under_srun, changes, expected):
    under_srun(**changes)
    assert read_placement() == expected


@pytest.mark.parametrize(("terminal", "expected"), [(True, "1"), (False, "19")])
def test_a_command_typed_into_srun_pty_is_alone_but_an_srun_typed_there_is_not(
    under_srun, terminal, expected
):
    under_srun(SLURM_PTY_PORT=1, SLURM_TASK_PID=os.getpid())
    assert read_placement() == TASK  # `srun --pty cpns`, with no shell between
    program = "os.login_tty(os.dup(0)); os.dup2(saved, 1)\n" if terminal else "os.setsid()\n"
    program = f"import os; saved = os.dup(1)\n{program}from cpns.engine.runtime import launcher\n"
    program += "print(launcher.read_placement().world_size)"
    master, slave = pty.openpty()
    with open(master), open(slave):
        assert (
            subprocess.check_output([sys.executable, "-c", program], stdin=slave, text=True).strip()
            == expected
        )


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu-a-1", "gpu-a-1"),
        ("big3,gpu[07-09]", "big3"),
        ("gpu[007-009,012],big3", "gpu007"),
        ("gpu[12,14-15]", "gpu12"),
        ("rack[1-2]-n[03,05].ib,rack9-n01.ib", "rack1-n03.ib"),
    ],
)
def test_the_tasks_meet_on_the_first_node(under_srun, nodes, first):
    under_srun(SLURM_STEP_NODELIST=nodes)
    assert srun_address()[0] == first


def test_nearby_jobs_and_their_steps_have_ports_of_their_own(under_srun):
    ports = set()
    for job in range(9_999_950, 10_000_050):
        for step in range(8):
            under_srun(SLURM_JOB_ID=job, SLURM_STEP_ID=step)
            ports.add(srun_address()[1])
    assert len(ports) == 800 and min(ports) > 1024 and max(ports) < 32768


def test_master_addr_and_master_port_are_honoured(under_srun):
    under_srun(MASTER_PORT=29500)
    assert srun_address() == ("gpu07", 29500)
    under_srun(MASTER_ADDR="127.0.0.2")
    assert srun_address() == ("127.0.0.2", 29500)
    for port in ("http", 70000):
        under_srun(MASTER_PORT=port)
        with pytest.raises(UserError, match="MASTER_PORT is"):
            srun_address()


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (3, 1)], ids=["bound", "all visible"])
def test_a_task_takes_its_own_gpu(under_srun, monkeypatch, visible, index):
    under_srun()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(ranks, "_connect", lambda *_: None)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    with ranks.join_ranks("cuda") as joined:
        assert joined == ranks.Ranks(torch.device("cuda", index), 17, 19)


def test_a_sweep_is_refused_on_several_tasks(under_srun, capsys):
    under_srun(MASTER_ADDR="127.0.0.1", SLURM_PROCID=0)  # another rank would leave the log silenced
    assert cli.main(["train", "--multirun", "+exp=demo", "seed=1,2"]) == 1
    assert "without torchrun or srun" in capsys.readouterr().err
