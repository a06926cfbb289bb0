"""Small runs and single steps, for the engine's tests."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import nullcontext
from copy import deepcopy
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from cpns.configs.compose import load_config
from cpns.configs.methods import METHODS, PLUGINS
from cpns.engine import load
from cpns.engine.methods.build import make_method
from cpns.engine.runs.train import run
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training.step import TrainStep
from cpns.pipelines.scenario import split_into_tasks

ROOT = Path(__file__).parent.parent
CPU, GPU = Ranks(torch.device("cpu")), Ranks(torch.device("cuda", 0))
FROM_SCRATCH = [name for name, entry in METHODS.items() if entry.weights == "random"]
SOLVED = ["ncm", "ranpac", "ridge", "simplecil"]
ON_A_VIT = [name for name in METHODS if name not in (*FROM_SCRATCH, *SOLVED)]
PAIRS = [(method, "none") for method in FROM_SCRATCH]
PAIRS += [(method, each) for each in PLUGINS for method in FROM_SCRATCH if each in METHODS[method].plugins]
TINY = (
    *("+exp=demo", "model.widths=[8,16]", "model.strides=[2,2]", "train.batch_size=16", "train.max_steps=3"),
    *("scenario.max_tasks=3", "memory.total=30", "data.workers=0"),
)
SMALLEST = ("model.widths=[4,8]", "scenario.max_tasks=2", "memory.total=8", "run.held_out_per_class=2")
ON_CPU = ("runtime.device=cpu", "runtime.precision=fp32")


@cache
def _composed(overrides):
    """Hydra takes longer to compose the settings than a tiny run takes to train."""
    return load_config([*TINY, *ON_CPU, *overrides])


def tiny_config(*overrides):
    return deepcopy(_composed(overrides))


def train(folder, *overrides, ranks=CPU, flops=False):
    """Train a tiny run. Counting its FLOPs takes as long as its training, so a test has to ask for that."""
    config = tiny_config(*overrides)
    config.run.dir = str(folder)
    with nullcontext() if flops else patch("cpns.engine.runs.train.count_run", return_value={}):
        return run(config, ranks)


def checkpoint_of(folder):
    return RunFolder(Path(folder)).read_checkpoint()


def results_of(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def probe(run):
    """The logits of a run's model for one fixed image."""
    with torch.no_grad():
        return load(run)(torch.linspace(-1, 1, 192).view(1, 3, 8, 8))[0].tolist()


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def exemplars_of(folder):
    memory = checkpoint_of(folder)["memory"]
    return [positions.tolist() for positions in memory["exemplars"]] if memory else []


def assert_same_run(folder, other):
    first, second = checkpoint_of(folder), checkpoint_of(other)
    assert same_weights(first["model"], second["model"])
    assert exemplars_of(folder) == exemplars_of(other)
    learnt = ("finished", "accuracy", "matrix", "nme", "student", "classes")
    assert [results_of(folder).get(key) for key in learnt] == [results_of(other).get(key) for key in learnt]
    assert [task["steps"] for task in first["history"]] == [task["steps"] for task in second["history"]]


def logged(folder):
    """TensorBoard's scalars, by tag."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(folder) / "tensorboard")).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def grown_method(config, tasks):
    """A method at the start of its last task. Noise stands in for training, so no two modules are alike."""
    method = make_method(config)
    for task in tasks:
        if task.index:
            method.finish(tasks[task.index - 1])
        method.grow(task)
        with torch.no_grad():
            for name, tensor in method.state_dict().items():
                if tensor.is_floating_point() and not name.endswith(".mask"):
                    tensor += 0.1 * torch.rand_like(tensor) - 0.03
    return method


def make_step(*overrides, sizes=(3, 2, 3), stage=-1, ranks=CPU, double=False, banked=False):
    """The method, and the step of one stage of its last task."""
    config = tiny_config(*overrides)
    tasks = split_into_tasks(sum(sizes), None, sizes)
    method = grown_method(config, tasks)
    runtime = resolve_runtime(config, ranks, planned_steps=lambda: 0)
    if double:
        method.double()
        runtime.dtype = torch.float64
    runtime.place(method)
    settings = {"batch_size": config.train.batch_size, "clip_norm": config.train.clip_norm, "banked": banked}
    return method, TrainStep(method, method.stages(tasks[-1])[stage], tasks[-1], runtime, **settings)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def host_reads(self):
        """The operators whose result, or its shape, a GPU would have to send back."""
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return [op for op, *_ in self.calls if tags & set(op.tags)]


def random_images(*leading, seed=0, dtype=torch.float32):
    return torch.randn(*leading, 3, 8, 8, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def gradients(method):
    return {name: p.grad.clone() for name, p in method.named_parameters() if p.grad is not None}


def pooled(extractor, images):
    return extractor(images).mean((2, 3))


def assert_step_matches(method, step, images, labels, twin, terms, total):
    """`terms` and `total` were computed by hand on `twin`, a copy of the method."""
    step(images, labels)
    assert step.meter.read(1, "") == pytest.approx(
        {name: term.item() for name, term in terms.items()}, rel=1e-6, abs=1e-8
    )
    total.backward()
    expected, found = gradients(twin), gradients(method)
    assert expected.keys() <= found.keys()
    for name, gradient in found.items():
        torch.testing.assert_close(gradient, expected.get(name, torch.zeros_like(gradient)), msg=name)


def write_class_folders(root, train_counts, test_count=2):
    """8 × 8 PNGs in CIFAR-100's folder layout. Returns the overrides that train on them."""
    random = np.random.default_rng(0)
    for label in range(100):
        train_count = train_counts[label] if label < len(train_counts) else 1
        for split, count in (("train", train_count), ("test", test_count)):
            folder = root / split / f"c{label:03d}"
            folder.mkdir(parents=True)
            for index in range(count):
                Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                    folder / f"{index}.png"
                )
    return "data.dataset=cifar100", f"data.root={root}", "scenario.order=native"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_python(*arguments, **variables):
    """Start Python with one thread, the tests' helpers on its path, and these environment variables."""
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=os.environ | environment | variables, **output
    )


def start_torchrun(*arguments, processes, nodes=1, node=0, port=None):
    layout = f"--nproc-per-node={processes}", f"--nnodes={nodes}", f"--node-rank={node}"
    address = "--master-addr=127.0.0.1", f"--master-port={port or free_port()}"
    # NCCL lets two ranks share a GPU if it takes them for two hosts.
    nccl = {"NCCL_HOSTID": f"node{node}", "NCCL_SOCKET_IFNAME": "lo"}
    return start_python("-m", "torch.distributed.run", *layout, *address, *arguments, **nccl)


def start_two_nodes(*arguments):
    """One rank each. With a GPU they share it, and talk through NCCL."""
    port = free_port()
    return [start_torchrun(*arguments, processes=1, nodes=2, node=node, port=port) for node in range(2)]


def finish_together(processes, timeout=600):
    """The first one's output. Each is read meanwhile, or a full pipe would hold up the others."""
    with ThreadPoolExecutor(len(processes)) as threads:
        outputs = [threads.submit(finish, process, timeout) for process in processes]
        if any(output.exception() for output in wait(outputs, return_when=FIRST_EXCEPTION).done):
            for process in processes:
                process.terminate()
    assert not any(output.exception() for output in outputs), [output.exception() for output in outputs]
    return outputs[0].result()


def finish(process, timeout=600):
    """The output of a process that must succeed. The time limit turns a hang into a failure."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    assert process.returncode == 0, output[-5000:]
    return output
