"""The processes of a run, and the collectives between them."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.utils._pytree import tree_map_only

from cpns.configs.errors import UserError
from cpns.engine.runtime.launcher import (
    Placement,
    read_placement,
    require_rendezvous_variables,
    srun_address,
    srun_step,
)
from cpns.engine.runtime.stopping import Stopped

log = logging.getLogger("cpns")
T = TypeVar("T")
_LARGE_TENSOR = 2**16  # bytes
_TIME_TO_JOIN, _TIME_TO_SAVE = timedelta(minutes=10), timedelta(minutes=1)
_joins = itertools.count()


@dataclass(frozen=True)
class Ranks:
    """This process's device and rank. With one process, every collective returns its input."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def min_(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor

    def all_max(self, *numbers: int) -> list[int]:
        """Return each number's maximum over the ranks. It runs on the CPUs, so it waits for no GPU."""
        if self.world_size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def first_failure(self, failure: str | None) -> str | None:
        """Return, on every rank, the failure of the first rank that has one."""
        (from_last,) = self.all_max(self.world_size - self.rank if failure else 0)
        if self.world_size == 1 or not from_last:
            return failure
        box = [f"on rank {self.rank}, {failure}"]
        dist.broadcast_object_list(box, self.world_size - from_last)
        return box[0]

    def differentiable_sum(self, tensor: Tensor) -> Tensor:
        return _Sum.apply(tensor) if self.world_size > 1 else tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def broadcast_object(self, value: T) -> T:
        """Return the first rank's `value` on every rank.

        Large tensors go one by one between the devices, because pickling a checkpoint would hold it thrice.
        """
        if self.world_size == 1:
            return value
        large: list[Tensor] = []

        def set_aside(tensor: Tensor) -> Tensor:
            if tensor.nbytes < _LARGE_TENSOR:
                return tensor
            large.append(tensor)
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        def receive(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:
                return tensor
            return self.broadcast_(torch.empty_like(tensor, device=self.device)).cpu()

        box = [tree_map_only(Tensor, set_aside, value)]
        dist.broadcast_object_list(box, 0)
        if not self.is_main:
            return tree_map_only(Tensor, receive, box[0])
        for tensor in large:
            self.broadcast_(tensor.to(self.device).contiguous())
        return value

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, which should be small, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work on the first rank. All ranks get its result, or raise its UserError."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except UserError as error:
                outcome = error
        if isinstance(outcome := self.broadcast_object(outcome), UserError):
            raise outcome
        return outcome


class _Sum(torch.autograd.Function):
    """An all-reduce with a gradient. Every rank's loss depends on the sum, so gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradients[0])


def average_in_rank_order(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average gradients in a fixed order, as a DDP hook, so a resumed CPU run equals an unbroken one.

    A ring adds each part of a bucket in another order, and DDP lays its buckets out anew after a process's
    first step. With more than two summands, that changes the rounding.
    """
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(dist.get_world_size())]
    gathered = dist.all_gather(parts, gradients, async_op=True).get_future()
    return gathered.then(
        lambda done: (done.wait(), gradients.copy_(sum(parts[1:], parts[0]) / len(parts)))[1]
    )


@contextmanager
def join_ranks(device_type: str) -> Iterator[Ranks]:
    """Join the job that torchrun or srun describes in the environment. Without one, this process is alone."""
    placement = read_placement()
    device = _local_device(device_type, placement)
    if placement.world_size == 1:
        yield Ranks(device)
        return
    store = _connect(placement, device)
    try:
        yield Ranks(device, placement.rank, placement.world_size)
    except Stopped:
        # SLURM may kill every task when one exits, and the first rank may still be writing its checkpoint.
        with suppress(RuntimeError):  # it has gone already, or does not answer
            if store and placement.rank == 0:
                store.set("saved", "")
            elif store:
                store.wait(["saved"], _TIME_TO_SAVE)
        raise
    # Not after an error: the other ranks are then inside a collective, and the launcher stops them.
    dist.destroy_process_group()


def _local_device(device_type: str, placement: Placement) -> torch.device:
    gpus = torch.cuda.device_count()
    # srun may show a task only the GPUs that are bound to it.
    bound = placement.by_srun and gpus > 0
    device = choose_device(device_type, placement.local_rank % gpus if bound else placement.local_rank)
    if device.type == "cuda" and placement.local_world_size < gpus:
        log.warning(
            "This run uses %d of the node's %d GPUs. To use them all, start it with `%s`.",
            placement.local_world_size,
            gpus,
            f"srun --ntasks-per-node {gpus}" if placement.by_srun else "torchrun --nproc-per-node gpu",
        )
    return device


def _connect(placement: Placement, device: torch.device) -> dist.Store | None:
    """Make the process group. Return the store through which srun's tasks met; torchrun brings one."""
    on_gpu, store = device.type == "cuda", None
    try:
        if placement.by_srun:
            # The prefix keeps apart the runs of one program, and jobs that were given the same port.
            store = dist.PrefixStore(f"{srun_step()}/{next(_joins)}", _srun_store(placement))
        else:
            require_rendezvous_variables(placement.world_size)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=store,
            rank=placement.rank,
            world_size=placement.world_size,
            device_id=device if on_gpu else None,
        )
    except RuntimeError as error:
        if "NCCL" in str(error):  # which gives its cause last
            raise UserError(f"{error}\nNCCL cannot start. Does each rank have a GPU of its own?") from error
        raise UserError(
            f"The ranks cannot reach each other: {str(error).splitlines()[0]}\nIf a node's own name resolves "
            "to its loopback address, set GLOO_SOCKET_IFNAME to its network interface, such as eth0. "
            "If the port is in use, choose another with MASTER_PORT."
        ) from error
    return store


@cache
def _srun_store(placement: Placement) -> dist.Store:
    """Connect to the tasks' store. It is cached, or a next run could meet one that is about to close."""
    host, port = srun_address()
    log.info("Waiting at %s:%d for the %d tasks of srun.", host, port, placement.world_size)
    return dist.TCPStore(host, port, placement.world_size, placement.rank == 0, _TIME_TO_JOIN)


def choose_device(device_type: str, local_rank: int = 0) -> torch.device:
    if device_type == "cpu" or (device_type == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"Process {local_rank + 1} of this node needs a GPU, and PyTorch sees "
            f"{torch.cuda.device_count()}. Start fewer processes, or use the device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
