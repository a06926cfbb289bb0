"""A stand-in for CUDA graphs on a CPU."""

from contextlib import contextmanager
from unittest.mock import Mock

import torch
from torch.utils._pytree import tree_leaves

from cpns.engine.runtime import choices
from support import Recording


class CpuGraph:
    """As a CUDA graph does, it repeats the recorded operators on the same memory and runs no Python."""

    replays = 0
    pool = reset = Mock()

    def replay(self):
        CpuGraph.replays += 1
        with torch.no_grad():
            for op, args, kwargs, recorded in self.calls:
                if op.namespace == "profiler" or op.is_view:
                    continue
                fresh = op(*args, **kwargs)
                for target, value in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                    if isinstance(target, torch.Tensor) and target is not value:
                        target.copy_(value)


class UndoneRecording(Recording):
    """A real recording runs nothing. This one has to, so it puts back what its operators have overwritten."""

    def __init__(self):
        super().__init__()
        self.overwritten = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        formals = zip(op._schema.arguments, args, strict=False)
        written = [
            value for formal, value in formals if formal.is_write or formal.name.startswith("running_")
        ]
        self.overwritten += [(each, each.clone()) for each in tree_leaves(written) if each is not None]
        return super().__torch_dispatch__(op, types, args, kwargs)

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, value in reversed(self.overwritten):
            if tensor.shape == value.shape:
                tensor.data.copy_(value.data)


@contextmanager
def record_on_cpu(graph, *_, **__):
    with UndoneRecording() as recording:
        yield
    graph.calls = recording.calls


def is_recording():
    return torch._C._len_torch_dispatch_stack() > 0


def capture_on_cpu(monkeypatch):
    for name in (
        "Stream",
        "current_stream",
        "current_device",
        "synchronize",
        "empty_cache",
        "graph_pool_handle",
    ):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", Mock(side_effect=RuntimeError), raising=False)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: torch.enable_grad())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", CpuGraph)
    monkeypatch.setattr(torch.cuda, "graph", record_on_cpu)
    monkeypatch.setattr(choices, "_cuda_graph", lambda *_: (True, ""))
    monkeypatch.setattr(torch.optim.Adam, "_accelerator_graph_capture_health_check", Mock(), raising=False)
    monkeypatch.setattr(CpuGraph, "replays", 0)
