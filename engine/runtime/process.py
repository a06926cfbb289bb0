"""Restoring the process-wide state that a run changes, for a program that goes on afterwards."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from cpns.engine.runtime.runtime import keep_freed_memory
from cpns.pipelines.decode import pillow_limits


@contextmanager
def preserve_global_state() -> Iterator[None]:
    from torch._dynamo import config as dynamo

    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    exporter = logging.getLogger("torch.onnx")
    with ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(setattr, dynamo, "optimize_ddp", dynamo.optimize_ddp)
        stack.callback(exporter.setLevel, exporter.level)
        stack.callback(keep_freed_memory, False)
        if gpus:
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.enable_grad())  # a notebook may have turned gradients off
        stack.enter_context(pillow_limits())
        yield
