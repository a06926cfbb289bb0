"""Work on a second CUDA stream. Without one, the same calls just run in order."""

from collections.abc import Callable

import torch
from torch import Tensor


def fork(stream: torch.cuda.Stream | None, work: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    """Start `work` beside the current stream. The function returned joins the two and gives the result.

    The caller keeps the inputs of `work` alive until it has joined.
    """
    if stream is None:
        results = work()
        return lambda: results
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results = work()

    def join() -> list[Tensor]:
        torch.cuda.current_stream().wait_stream(stream)
        for result in results:
            result.record_stream(torch.cuda.current_stream())
        return results

    return join
