"""Work whose outcome must not depend on the number of ranks. `test_ranks.py` runs it under torchrun."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import torch

from cpns.engine import assembly
from cpns.engine.learner import Learner
from cpns.engine.monitor import Monitor
from cpns.engine.ranks import join_ranks
from cpns.engine.runtime import resolve_runtime
from cpns.pipelines.plan import rank_slice
from support import PAIRS, gradients, make_step, random_images, tiny_config, train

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
    step(images[:, rank_slice(len(labels), ranks.rank, ranks.count)].flatten(0, 1), torch.tensor(labels))
    return {"terms": step.meter.read(1, ""), "gradients": gradients(method)}


def herd_and_evaluate(ranks, folder):
    """Untrained and so equal weights; 101 test images at batch 8; one new class in the second task."""
    config = tiny_config("eval.batch_size=8", "scenario.increment=[3,1]")
    scenario, method = assembly.make_scenario(config), assembly.make_method(config)
    scenario = replace(scenario, test=scenario.test.select(np.arange(101)))
    method.stages = lambda task: []
    monitor = Monitor(config.run, folder, ranks, 0)
    loader = assembly.make_loader("resident", config, ranks)
    learner = Learner(config, scenario, method, resolve_runtime(config, ranks, 0), loader, monitor, Mock())
    for task in scenario.tasks:
        learner.learn(task)
    monitor.close()
    scores = [record["scores"] for record in learner.history]
    return {"scores": scores, "exemplars": [ids.tolist() for ids in learner.memory.exemplars]}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with join_ranks("cpu") as ranks:
        outcome = {name: one_step(ranks, labels) for name, labels in BATCHES.items()}
        outcome |= {"-".join(pair): one_step(ranks, BATCHES["mixed"], *pair) for pair in PAIRS}
        outcome["herding"] = herd_and_evaluate(ranks, folder)
        torch.save(outcome, folder / f"rank{ranks.rank}.pt")
        settings = ("bank.views=2", "eval.every=1", "train.batch_size=101")
        train(folder / "whole", *settings, ranks=ranks)
        for tasks in (2, 3):
            train(folder / "parts", *settings, f"scenario.max_tasks={tasks}", ranks=ranks)
        if ranks.count == 2:
            for name, plugin in PAIRS:
                train(folder / f"{name}-{plugin}", f"method={name}", f"plugin={plugin}", ranks=ranks)
