"""Work on some ranks that may take longer than a collective waits, such as indexing an archive."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, TypeVar

from torch import distributed as dist

from cpns.configs.errors import UserError
from cpns.engine.runtime.ranks import Ranks

T = TypeVar("T")
_HEARTBEAT_SECONDS = 1.0


def run_long_work(ranks: Ranks, work: Callable[[], T], on_this_rank: bool) -> T | None:
    """Run `work` where `on_this_rank` holds, and wait for all ranks. If one raises a UserError, all raise it.

    Meanwhile a thread of each rank tells the others whether it is still busy, so no collective times out.
    `work` itself must therefore use none.
    """
    if ranks.world_size == 1:
        return work() if on_this_rank else None
    done, crashed = Event(), Event()

    def heartbeat() -> None:
        any_busy, any_crashed = 1, 0
        while any_busy and not any_crashed:
            is_busy = not done.wait(_HEARTBEAT_SECONDS)
            any_busy, any_crashed = ranks.all_max(int(is_busy), int(crashed.is_set()))

    result, failure = None, None
    with ThreadPoolExecutor(1, "cpns-heartbeat") as thread:
        beating = thread.submit(heartbeat)
        try:
            try:
                result = work() if on_this_rank else None
            except UserError as error:
                failure = error
            done.set()
            beating.result()
        except BaseException:  # Ctrl-C too: this process must not wait for the others' work before it ends
            crashed.set()
            raise
    (failed_rank,) = ranks.all_max(ranks.rank if failure else -1)
    if failed_rank < 0:
        return result
    box: list[Any] = [failure]
    dist.broadcast_object_list(box, failed_rank)
    if failed_rank:
        box[0].add_note(f"That is on the node of rank {failed_rank}.")
    raise box[0]
