"""A whole run: set up, restore, and the one loop over tasks."""

import logging
import platform
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpns.configs.schema import Config
from cpns.engine import __version__, assembly
from cpns.engine.evaluation import summarise
from cpns.engine.learner import Learner
from cpns.engine.monitor import Monitor
from cpns.engine.ranks import Ranks
from cpns.engine.run_folder import CHECKPOINT_VERSION, RESULTS_VERSION, Checkpoint, RunFolder, TaskRecord
from cpns.engine.runtime import resolve_runtime
from cpns.engine.self_check import check_fast_paths
from cpns.engine.settings import recipe
from cpns.kernels.backend import HAS_TRITON
from cpns.pipelines.errors import UserError
from cpns.pipelines.loader import choose_loader
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


def run(config: Config, ranks: Ranks) -> dict[str, Any]:
    """Train the tasks that the run's folder still lacks, and return what `results.json` then holds."""
    method = assembly.make_method(config)
    scenario = assembly.make_scenario(config)
    runtime = resolve_runtime(config, ranks, assembly.estimate_steps(config, scenario))
    assembly.check_bank_size(config, scenario, runtime)
    policy = assembly.make_policy(config)
    loader_name, loader_reason = choose_loader(config.data.loader, policy, scenario.train, ranks.device)
    folder = RunFolder(Path(str(config.run.dir)).expanduser())

    with ExitStack() as stack:
        loader = stack.enter_context(closing(assembly.make_loader(loader_name, config, ranks)))
        if ranks.is_main:
            stack.enter_context(folder.claim())
        checkpoint = ranks.from_main(folder.read_checkpoint() if ranks.is_main else None)
        history: list[TaskRecord] = []
        if checkpoint:
            _require_same_run(checkpoint, config, scenario)
            history = checkpoint["history"]
            log.info("%s holds %d of %d tasks already", folder.path, len(history), len(scenario.tasks))
        if checkpoint and len(history) == len(scenario.tasks):
            return _publish(checkpoint, folder, ranks, method.rule, len(scenario.tasks))

        used = {**runtime.summary(), "loader": loader_name}
        reasons = {**runtime.reasons, "loader": loader_reason}
        for name, choice in used.items():
            log.info("%s: %s%s", name, choice, f" ({reasons[name]})" if name in reasons else "")
        used |= {
            "augment_kernel": assembly.augment_backend(config, ranks.device),
            "versions": _versions(loader_name),
        }
        check_fast_paths(config, runtime, loader_name, loader, scenario.train)
        if ranks.is_main:
            folder.write_config(config)
        steps_done = sum(record["steps"] for record in history)
        monitor = stack.enter_context(closing(Monitor(config.run, folder.path, ranks, steps_done)))
        learner = Learner(config, scenario, method, runtime, loader, monitor)
        if checkpoint:
            learner.restore(checkpoint)

        for task in scenario.tasks[len(history) :]:
            try:
                history.append(learner.learn(task))
            except UserError as error:
                if history:  # a changed setting changes the default folder
                    error.add_note(f"To go on with another runtime or loader, add run.dir={folder.path}.")
                raise
            checkpoint = Checkpoint(
                version=CHECKPOINT_VERSION,
                recipe=recipe(config),
                runtime=used,
                classes=scenario.class_names[: task.num_seen],
                image_counts=np.bincount(scenario.train.labels)[: task.num_seen].tolist(),
                model=method.state_dict(),
                exemplars=learner.exemplar_positions(),
                history=history,
            )
            if ranks.is_main:
                folder.write_checkpoint(checkpoint)
            results = _publish(checkpoint, folder, ranks, method.rule, len(scenario.tasks))
        return results


def _require_same_run(checkpoint: Checkpoint, config: Config, scenario: Scenario) -> None:
    then, now, seen = checkpoint["recipe"], recipe(config), len(checkpoint["classes"])
    changes = [
        f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
        for key in sorted(then.keys() | now.keys())
        if then.get(key) != now.get(key)
    ]
    if changes:
        problem = "has another recipe: " + "; ".join(changes)
    elif len(checkpoint["history"]) > len(scenario.tasks):
        problem = f"has learnt {len(checkpoint['history'])} tasks, more than are now asked for"
    elif (
        checkpoint["classes"] != scenario.class_names[:seen]
        or checkpoint["image_counts"] != np.bincount(scenario.train.labels)[:seen].tolist()
        or scenario.tasks[len(checkpoint["history"]) - 1].num_seen != seen
    ):
        problem = "was trained on other classes or other numbers of images"
    else:
        return
    raise UserError(f"The run in {config.run.dir} {problem}. Set another run.dir, or undo the change.")


def _publish(
    checkpoint: Checkpoint, folder: RunFolder, ranks: Ranks, rule: str, tasks: int
) -> dict[str, Any]:
    """The results follow from the checkpoint alone, so dying between the two files loses nothing."""
    history, settings = checkpoint["history"], checkpoint["recipe"]
    rules = {name: summarise([record["scores"][name] for record in history]) for name in history[0]["scores"]}
    results = {
        "version": RESULTS_VERSION,
        "finished": len(history) == tasks,
        "method": settings["method.name"],
        "plugin": settings["plugin.name"],
        "objective": settings.get("plugin.objective"),
        "evaluated_on": "validation" if settings["data.validation"] else "test",
        "classes": checkpoint["classes"],
        "rule": rule,
        **rules[rule],
        **rules,
        "seconds": sum(record["seconds"] for record in history),
        "task_seconds": [record["seconds"] for record in history],
        "runtime": checkpoint["runtime"],
        "recipe": settings,
    }
    if ranks.is_main:
        folder.write_results(results)
    by_rule = ", ".join(f"{summary['last']:.2f} % by {name}" for name, summary in rules.items())
    log.info("after task %d of %d, %d classes: %s", len(history), tasks, len(results["classes"]), by_rule)
    return results


def _versions(loader: str) -> dict[str, str]:
    packages = ["torch", "torchvision", "numpy", "pillow", *(["triton"] if HAS_TRITON else [])]
    versions = {"cpns": __version__, "python": platform.python_version(), "cuda": str(torch.version.cuda)}
    versions |= {package: version(package) for package in packages}
    if loader == "dali":
        from nvidia import dali

        versions["dali"] = dali.__version__
    return versions
