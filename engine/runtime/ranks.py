"""The processes of a run, and the few things that they say to each other."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.utils._pytree import tree_map_only

from cpns.configs.errors import UserError

log = logging.getLogger("cpns")
T = TypeVar("T")
_LARGE_TENSOR = 2**16  # bytes


@dataclass(frozen=True)
class Ranks:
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

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks. It passes between the CPUs, so no GPU has to catch up."""
        if self.world_size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def first_failure(self, own: str | None) -> str | None:
        """The failure of the first rank that has one, on every rank."""
        (from_last,) = self.largest(self.world_size - self.rank if own else 0)
        if self.world_size == 1 or not from_last:
            return own
        box = [f"on rank {self.rank}, {own}"]
        dist.broadcast_object_list(box, self.world_size - from_last)
        return box[0]

    def differentiable_sum(self, tensor: Tensor) -> Tensor:
        return _Sum.apply(tensor) if self.world_size > 1 else tensor

    def copy_from_main_(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def from_main(self, value: T) -> T:
        """Large tensors go one by one between the devices: pickling a checkpoint would hold it thrice."""
        if self.world_size == 1:
            return value
        large: list[Tensor] = []

        def set_aside(tensor: Tensor) -> Tensor:
            if tensor.nbytes < _LARGE_TENSOR:
                return tensor
            large.append(tensor)
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        def receive(tensor: Tensor) -> Tensor:
            return (
                self.copy_from_main_(torch.empty_like(tensor, device=self.device)).cpu()
                if tensor.is_meta
                else tensor
            )

        box = [tree_map_only(Tensor, set_aside, value)]
        dist.broadcast_object_list(box, 0)
        if not self.is_main:
            return tree_map_only(Tensor, receive, box[0])
        for tensor in large:
            self.copy_from_main_(tensor.to(self.device).contiguous())
        return value

    def on_main(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and all get its result, or raise its UserError."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except UserError as error:
                outcome = error
        if isinstance(outcome := self.from_main(outcome), UserError):
            raise outcome
        return outcome


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so each summand's gradient is the sum of all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _Sum.forward(ctx, gradients[0])


def average_in_rank_order(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook that keeps a resumed run on CPUs equal to an unbroken one.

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
    """Join the job that torchrun describes in the environment. Without one, this process is alone."""
    device = choose_device(device_type, int(os.environ.get("LOCAL_RANK", 0)))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    on_this_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    if device.type == "cuda" and on_this_node < torch.cuda.device_count():
        log.warning(
            "This run uses %d of the node's %d GPUs. To use them all, start it with "
            "`torchrun --nproc-per-node gpu`.",
            on_this_node,
            torch.cuda.device_count(),
        )
    if world_size == 1:
        yield Ranks(device)
        return
    try:
        if device.type == "cuda":
            dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
        else:
            dist.init_process_group("gloo")
    except RuntimeError as error:
        raise UserError(
            f"The ranks cannot reach each other: {str(error).splitlines()[0]}\nIf a node's own name resolves "
            "to its loopback address, set GLOO_SOCKET_IFNAME to its network interface, such as eth0."
        ) from error
    yield Ranks(device, dist.get_rank(), dist.get_world_size())
    # Not after an error: the other ranks are then inside a collective, and torchrun stops them.
    dist.destroy_process_group()


def choose_device(device_type: str, local_rank: int = 0) -> torch.device:
    if device_type == "cpu" or (device_type == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise UserError(
            f"Process {local_rank + 1} of this node needs a GPU, and PyTorch sees "
            f"{torch.cuda.device_count()}. Lower --nproc-per-node, or use the device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
