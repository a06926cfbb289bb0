"""Work whose outcome must not depend on the number of ranks.

`test_ranks.py` runs `on_ranks.py FOLDER`, which does the work on 1, 2 and 3 ranks, in FOLDER/1 and so on.
"""

import gc
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from cpu_graphs import capture_on_cpu, record_on_cpu
from torch.distributed.launcher import LaunchConfig, elastic_launch

from cpns.configs.errors import UserError
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.memory.exemplars import Memory
from cpns.engine.methods.build import make_method
from cpns.engine.models import frozen
from cpns.engine.runs import data
from cpns.engine.runs.data import make_loader, make_scenario
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import join_ranks
from cpns.engine.runtime.replay_check import replay_mismatch
from cpns.engine.training import saver
from cpns.engine.training.gradient import GradientLearner
from cpns.engine.training.learner import TrainContext
from cpns.engine.training.meter import Meter
from cpns.engine.training.monitor import Monitor
from cpns.engine.training.passes import Passes
from cpns.engine.training.step import TrainStep
from cpns.engine.training.trainer import Trainer
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.sampler import rank_slice
from support import PAIRS, Recording, free_port, gradients, make_step, random_images, tiny_config, train

BATCHES = {
    "mixed": [0, 6, 3, 7, 5, 4, 6],
    "first rank has no new row": [0, 1, 2, 3, 4, 6, 7],
    "no new row at all": [0, 1, 2, 3, 4, 0, 1],
}


def one_step(ranks, labels, name="tagfex", plugin="cpns"):
    sizes = (8,) if plugin == "cwd" else (3, 2, 3)  # CwD acts in the first task alone
    method, step = make_step(f"method={name}", f"plugin={plugin}", sizes=sizes, ranks=ranks, double=True)
    if not method.keeps_exemplars:
        labels = [max(label, 5) for label in labels]
    method.eval()  # BatchNorm's batch statistics are per rank by design
    images = random_images(1 + name.startswith("tagfex"), len(labels), dtype=torch.float64)
    step(images[:, rank_slice(len(labels), ranks.rank, ranks.world_size)].flatten(0, 1), torch.tensor(labels))
    return {"terms": step.meter.read(1, ""), "gradients": gradients(method)}


def herd_and_evaluate(ranks, folder):
    """Untrained and so equal weights; 101 test images at batch 8; one new class in the second task."""
    config = tiny_config("eval.batch_size=8", "scenario.increment=[3,1]")
    scenario, method = make_scenario(config), make_method(config)
    scenario = replace(scenario, test=scenario.test.select(np.arange(101)))
    method.stages = lambda task: []
    monitor = Monitor(config.run, folder, ranks, 0)
    loader = make_loader("resident", config, ranks)
    runtime = resolve_runtime(config, ranks, lambda: 0)
    context = TrainContext(config, scenario, method, runtime, loader, monitor, Mock(), {})
    trainer = Trainer(context, [GradientLearner])
    for task in scenario.tasks:
        trainer.learn(task)
    monitor.close()
    scores = [record["scores"] for record in trainer.history]
    return {"scores": scores, "exemplars": [ids.tolist() for ids in trainer.learners[0].memory.exemplars]}


def fisher_information(ranks, batch_size):
    """EWC's pass, on untrained and so equal weights."""
    config = tiny_config(
        "method=ewc", "plugin=none", f"train.batch_size={batch_size}", "method.max_importance=1"
    )
    config.eval.batch_size = 8
    scenario, method, loader = (
        make_scenario(config),
        make_method(config),
        make_loader("resident", config, ranks),
    )
    runtime, task = resolve_runtime(config, ranks, lambda: 0), scenario.tasks[0]
    method.grow(task)
    runtime.place(torch.nn.SyncBatchNorm.convert_sync_batchnorm(method))  # which must not wait here
    passes = Passes(config, method, scenario.train, loader, FeatureReader(loader, runtime, 8))
    with torch.no_grad():
        method.stages(task)[0].conclude(passes.task_data(task, Memory(config.memory, 0, scenario, 1)))
    return method.importance


def between_steps(ranks, folder):
    """What each step of a stage reads on the host, and what happens in the gap that follows it."""
    steps, call, read = [], TrainStep.__call__, Meter.read

    def recorded_call(*arguments):
        start = len(recording.calls)
        call(*arguments)
        steps.append({"start": start, "end": len(recording.calls), "reading": False})

    def recorded_read(*arguments):
        steps[-1]["reading"] = True
        return read(*arguments)

    with (
        patch.object(TrainStep, "__call__", recorded_call),
        patch.object(Meter, "read", recorded_read),
        patch.object(saver, "_SECONDS_BETWEEN_SYNCS", 1e6),
    ):
        settings = (
            "runtime.steps_ahead=4",
            "run.save_every=1e6",
            "run.log_every=15",
            "run.keep_images=false",
        )
        with Recording() as recording:
            train(
                folder,
                *settings,
                "scenario.max_tasks=2",
                "plugin.staged=false",
                "train.max_steps=30",
                ranks=ranks,
            )
    calls = recording.calls
    for step, following in pairwise(steps[30:]):
        recording.calls = calls[step["start"] : following["start"]]
        gap = calls[step["end"] : following["start"]]
        step["host_reads"] = len(recording.host_reads())
        step["collectives_after"] = sum(op.namespace == "c10d" for op, *_ in gap)
    return steps[30:-1]


def replay_wrong_on_the_last_rank(ranks):
    weight = torch.zeros(3)
    replay = partial(weight.add_, 2 if ranks.rank == ranks.world_size - 1 else 1)
    return replay_mismatch(partial(weight.add_, 1), replay, [("weight", weight)], ranks), weight.tolist()


def faults_on_the_last_rank(ranks, folder):
    """What a run says it used, if only that rank cannot fold, compile or capture."""
    is_last, fold = ranks.rank == ranks.world_size - 1, frozen.fold_batchnorm
    settings = ("method=der", "plugin=none", "scenario.max_tasks=1", "train.max_steps=25")

    def compile_or_fail(function, **_):
        return Mock(side_effect=RuntimeError("no C compiler")) if is_last else function

    @contextmanager
    def record_or_fail(graph, pool=None, *rest, **options):
        with record_on_cpu(graph):
            yield
            if is_last and pool:
                raise RuntimeError("capture invalidated")

    with pytest.MonkeyPatch.context() as patches:
        capture_on_cpu(patches)
        with patch("cpns.engine.training.step.CapturedStep", lambda *_, **__: None):
            train(folder / "plain", *settings, "runtime.fold_batchnorm=false", ranks=ranks)
        patches.setattr(torch.cuda, "graph", record_or_fail)
        patches.setattr(
            frozen, "fold_batchnorm", Mock(side_effect=RuntimeError("no fold")) if is_last else fold
        )
        patches.setattr(torch, "compile", compile_or_fail)
        patches.setattr("cpns.engine.runtime.choices._compile", lambda *_: (True, ""))
        return train(folder / "faulty", *settings, ranks=ranks)["runtime"]


def shared_from_main(ranks):
    large = torch.arange(2.0**15).view(8, 4, 32, 32).contiguous(memory_format=torch.channels_last)
    with patch.object(data, "load_dataset", wraps=load_dataset) as load:
        images = len(make_scenario(tiny_config(), ranks).train)
    try:
        ranks.on_main(Mock(side_effect=UserError("no such folder")))
    except UserError as error:
        message = str(error)
    value = ranks.broadcast_object(
        {"large": large, "rest": [torch.ones(2), "text"]} if ranks.is_main else None
    )
    return {"listings": load.call_count, "images": images, "error": message, "value": value}


def work(folder):
    with join_ranks("cpu") as ranks:
        outcome = {name: one_step(ranks, labels) for name, labels in BATCHES.items()}
        outcome |= {"-".join(pair): one_step(ranks, BATCHES["mixed"], *pair) for pair in PAIRS}
        outcome["fisher"] = [fisher_information(ranks, batch_size) for batch_size in (64, 200)]
        outcome["herding"] = herd_and_evaluate(ranks, folder)
        outcome["replay"], outcome["shared"] = replay_wrong_on_the_last_rank(ranks), shared_from_main(ranks)
        if ranks.world_size == 2:
            outcome["between"] = between_steps(ranks, folder / "between")
            outcome["faults"] = faults_on_the_last_rank(ranks, folder)
        torch.save(outcome, folder / f"rank{ranks.rank}.pt")
        settings = ("bank.views=2", "eval.every=1", "train.batch_size=101")
        train(folder / "whole", *settings, ranks=ranks)
        for tasks in (2, 3):
            train(folder / "parts", *settings, f"scenario.max_tasks={tasks}", ranks=ranks)
        train(folder / "ahead", *settings, "runtime.steps_ahead=2", ranks=ranks)
        if ranks.world_size == 2:
            for name, plugin in PAIRS:
                train(folder / f"{name}-{plugin}", f"method={name}", f"plugin={plugin}", ranks=ranks)


def fork_ranks(count, folder):
    """Do the work under torchrun's launcher. Forked ranks inherit the imports and the composed settings."""
    meeting = {
        "rdzv_backend": "static",
        "rdzv_endpoint": f"127.0.0.1:{free_port()}",
        "rdzv_configs": {"rank": 0},
    }
    config = LaunchConfig(
        1, 1, count, run_id="test", max_restarts=0, start_method="fork", local_addr="127.0.0.1", **meeting
    )
    folder.mkdir()
    elastic_launch(config, work)(folder)


if __name__ == "__main__":
    for name, plugin in PAIRS:
        tiny_config(f"method={name}", f"plugin={plugin}")
    make_scenario(tiny_config())  # which imports scikit-learn
    gc.freeze()
    for count in (1, 2, 3):
        fork_ranks(count, Path(sys.argv[1], str(count)))
