"""Work on a second CUDA stream. Without one, the same calls just run in order."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[Any]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def fork(
    stream: torch.cuda.Stream | None, work: Callable[[], list[Tensor]], wait: bool = True
) -> Callable[[], list[Tensor]]:
    """Start `work` beside the current stream. The function returned joins the two and gives the result.

    The caller keeps the inputs of `work` alive until it has joined. Unless it is to `wait`, `work` may read
    nothing that the current stream has yet to write.
    """
    if stream is None:
        results = work()
        return lambda: results
    if wait:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results = work()
    done = stream.record_event()  # the stream may have taken on more by the time of the join

    def join() -> list[Tensor]:
        torch.cuda.current_stream().wait_event(done)
        for result in results:
            result.record_stream(torch.cuda.current_stream())
        return results

    return join
