"""The processes of a run, and the few things that they say to each other."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from cpns.pipelines.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def min_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return tensor

    def largest(self, number: int) -> int:
        """Passed between the hosts, so no GPU has to catch up for it."""
        if self.count == 1:
            return number
        tensor = torch.tensor(number)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def differentiable_sum(self, tensor: Tensor) -> Tensor:
        return _Sum.apply(tensor) if self.count > 1 else tensor

    def copy_from_main_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def from_main(self, value: T) -> T:
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]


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


@contextmanager
def join_ranks(device_type: str) -> Iterator[Ranks]:
    """Join the job that torchrun describes in the environment. Without one, this process is alone."""
    device = choose_device(device_type, int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    if device.type == "cuda":
        dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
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
