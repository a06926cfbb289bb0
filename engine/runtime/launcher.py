"""This process's place in a job, read from the environment that torchrun or SLURM's srun gives it."""

import os
import re
from dataclasses import dataclass

from cpns.configs.errors import UserError

# Below the ports that Linux hands out by itself. Their number is prime, so nearby jobs never share one.
_FIRST_PORT, _PORTS, _PORTS_A_JOB = 10_000, 19_001, 101


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    by_srun: bool = False


def read_placement() -> Placement:
    """Return this process's ranks. torchrun's variables come first, since srun may have started torchrun."""
    if _is_srun_task():
        return Placement(
            rank=_integer("SLURM_PROCID"),
            world_size=_integer("SLURM_STEP_NUM_TASKS"),
            local_rank=_integer("SLURM_LOCALID"),
            local_world_size=_tasks_on_this_node(),
            by_srun=True,
        )
    world_size = _integer("WORLD_SIZE", 1)
    return Placement(
        rank=_integer("RANK"),
        world_size=world_size,
        local_rank=_integer("LOCAL_RANK"),
        local_world_size=_integer("LOCAL_WORLD_SIZE", world_size),
    )


def require_rendezvous_variables(world_size: int) -> None:
    """Raise a UserError if a job that srun did not start lacks a variable that torchrun would have set."""
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise UserError(
                f"WORLD_SIZE is {world_size}, but {name} is not set. Start the command with torchrun or "
                "srun, or unset WORLD_SIZE to train in one process."
            )


def srun_step() -> tuple[int, int]:
    """Return the numbers of the job and of this call of srun within it."""
    return _integer("SLURM_JOB_ID"), _integer("SLURM_STEP_ID")


def srun_address() -> tuple[str, int]:
    """Return the host and the port at which the first task awaits the others."""
    job, step = srun_step()
    port = _integer("MASTER_PORT", _FIRST_PORT + (job * _PORTS_A_JOB + step) % _PORTS)
    if not 0 < port < 2**16:
        raise UserError(f"MASTER_PORT is {port}. It must be from 1 to 65535.")
    return os.environ.get("MASTER_ADDR") or _first_host(os.environ["SLURM_STEP_NODELIST"]), port


def _is_srun_task() -> bool:
    # Not SLURM_NTASKS: the one process of a batch script has that too, and only srun sets the step's.
    tasks = _integer("SLURM_STEP_NUM_TASKS", 1)
    # Batch scripts often export WORLD_SIZE, and leave the rank to SLURM.
    if os.environ.get("WORLD_SIZE") and (os.environ.get("RANK") or _integer("WORLD_SIZE") != tasks):
        return False
    return tasks > 1 and not _in_interactive_shell()


def _in_interactive_shell() -> bool:
    """Return whether the command was typed into `srun --pty bash`, whose other tasks never run it."""
    if "SLURM_PTY_PORT" not in os.environ or _integer("SLURM_TASK_PID") == os.getpid():
        return False
    # The tasks of an srun that was typed into such a shell inherit the variable, but have no terminal.
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _first_host(node_list: str) -> str:
    """Return `gpu07` for `gpu[07-09,12],big3`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _tasks_on_this_node() -> int:
    """Return this node's number of tasks. SLURM writes `8(x2),4` for two nodes of 8 and one of 4."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = dict(enumerate(int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))))
    return by_node.get(_integer("SLURM_NODEID"), 1)


def _integer(name: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise UserError(f"{name} is {os.environ[name]!r}. It must be a whole number.") from None
