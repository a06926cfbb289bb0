"""Counters by which a program learns, without waiting, that it is the last of a group to finish.

A counter is zero before a launch and after it, so no launch is spent on clearing it. In return, two launches
that can overlap must not share one. Launches on one stream cannot overlap, so each stream has its counters. A
CUDA graph may be replayed on any stream, so each captured launch has its own.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl
from torch import Tensor

_RESERVE_SIZE = 2**16  # A captured launch on 256 rows takes 36 of these.
_ALIGNMENT = 4  # Triton compiles anew for an address that 16 bytes do not divide.

_of_stream: dict[torch.cuda.Stream, Tensor] = {}
_reserves: dict[torch.device, Tensor] = {}  # Zeros that no launch has been given yet.
_in_graphs: list[Tensor] = []  # A graph holds only addresses, and does not tell when it is gone.


@triton.jit
def finishes_last(counter_ptr: tl.tensor, group_size: tl.tensor) -> tl.tensor:
    """Count this program as finished. If it is its group's last, it can now read all that the group wrote.

    One thread performs the atomic. The barrier before it puts the other threads' stores before its release,
    and the barrier after it puts their loads after its acquire. This is the ordering of CUDA's grid-wide
    synchronisation, without the waiting.
    """
    tl.debug_barrier()
    is_last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == group_size - 1
    tl.debug_barrier()
    tl.store(counter_ptr, 0, mask=is_last)
    return is_last


def zeroed_counters(count: int, device: torch.device) -> Tensor:
    """Return at least `count` counters for one launch on the current stream of the current `device`."""
    if device.type != "cuda":
        return torch.zeros(count, dtype=torch.int32, device=device)
    if torch.cuda.is_current_stream_capturing():
        return _take_from_reserve(count, device)
    stream = torch.cuda.current_stream(device)
    if stream not in _of_stream or len(_of_stream[stream]) < count:
        _of_stream[stream] = _lasting_zeros(count, stream)
    # A capture cannot make zeros that outlast it, so the calls that warm up for one make them.
    if device not in _reserves or len(_reserves[device]) < _RESERVE_SIZE // 2:
        _reserves[device] = _lasting_zeros(_RESERVE_SIZE, stream)
    return _of_stream[stream]


def _take_from_reserve(count: int, device: torch.device) -> Tensor:
    """`torch.cuda.graph` synchronises the device first, so the reserve is zero before any replay."""
    count = triton.cdiv(count, _ALIGNMENT) * _ALIGNMENT
    if device not in _reserves or len(_reserves[device]) < count:
        # These belong to the graph, which clears them in every replay at the cost of one more launch.
        return torch.zeros(count, dtype=torch.int32, device=device)
    counters, _reserves[device] = _reserves[device][:count], _reserves[device][count:]
    _in_graphs.append(counters)
    return counters


def _lasting_zeros(count: int, stream: torch.cuda.Stream) -> Tensor:
    """Allocate zeros in another thread. torch.compile's CUDA graphs claim what the calling one allocates."""

    def allocate() -> Tensor:
        with torch.cuda.stream(stream):
            return torch.zeros(count, dtype=torch.int32, device=stream.device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(allocate).result()
