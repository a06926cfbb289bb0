"""Reading many files in threads. On a busy shared file system, opening one can take tens of milliseconds."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from threading import BoundedSemaphore
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

READERS = 64  # at 20 ms a file that is 3,200 files a second, twice what one rank of eight trains on
# A reader holds this while it has a picture decoded: a phone's photo takes 100 MB, and needs a core.
decoding = BoundedSemaphore(min(8, os.cpu_count() or 1))


def thread_map(read: Callable[[Item], Result], items: Iterable[Item], each: int = 1) -> Iterator[Result]:
    """Map `read` over `items` in threads, in order, with a bounded queue. A job takes `each` items."""
    remaining, pool = iter(items), ThreadPoolExecutor(READERS, "cpns-read")
    ahead: deque[Future[list[Result]]] = deque()
    try:
        while group := list(islice(remaining, each)):
            ahead.append(pool.submit(list, map(read, group)))
            if len(ahead) > 2 * READERS:
                yield from ahead.popleft().result()
        while ahead:
            yield from ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
