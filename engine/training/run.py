"""A whole run: set up, restore, and the one loop over tasks."""

import errno
import logging
import platform
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version
from typing import Any

import torch

from cpns.configs.errors import UserError
from cpns.configs.schema import TIMM_PREFIX, Config
from cpns.engine import __version__
from cpns.engine.methods.build import make_method
from cpns.engine.runtime.choices import augment_backend, resolve_runtime
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.runtime.self_check import check_fast_paths
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import Checkpoint, LearntState
from cpns.engine.storage.record import RunRecord
from cpns.engine.storage.saver import Saver
from cpns.engine.training.data import make_loader, make_scenario
from cpns.engine.training.forecast import planned_work
from cpns.engine.training.learner import Learner
from cpns.engine.training.monitor import Monitor
from cpns.engine.training.progress import ProgressLog
from cpns.engine.training.workload import check_bank_size, check_memory, estimate_steps
from cpns.kernels.backend import HAS_TRITON
from cpns.pipelines.augment.policy import make_policy
from cpns.pipelines.loaders.choice import choose_loader
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


def run(
    config: Config, ranks: Ranks, scenario: Scenario | None = None, inherited: LearntState | None = None
) -> dict[str, Any]:
    """Train what the run's folder still lacks, and return what `results.json` then holds.

    `cpns add` brings its own `scenario`, whose first tasks are those that `inherited` has learnt.
    """
    try:
        with ExitStack() as stack:
            return _run(config, ranks, scenario, inherited, stack)
    except torch.OutOfMemoryError as error:
        raise UserError(f"Use more GPUs, or lower train.batch_size.\n{error}") from error
    except (OSError, UserError) as error:
        if getattr(error.__cause__ or error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"No space is left for {config.run.dir}, so the work since its last checkpoint is lost. "
            "Free some, and the same command goes on from there."
        ) from error


def _run(
    config: Config, ranks: Ranks, scenario: Scenario | None, inherited: LearntState | None, stack: ExitStack
) -> dict[str, Any]:
    # The model and the data. A mistake in the model should not wait for a million files to be listed.
    method = make_method(config)
    scenario = scenario or make_scenario(config, ranks)
    check_memory(config, method, scenario)

    # How this machine computes. Up to here and in this part, a refusal leaves nothing written.
    steps = estimate_steps(config, scenario, len(inherited["history"]) if inherited else 0)
    runtime = resolve_runtime(config, ranks, steps, method.capturable)
    check_bank_size(config, scenario, runtime)
    loader_name, why = choose_loader(config.data.loader, make_policy(config), scenario.train, ranks.device)
    signals = StopSignals()
    stack.enter_context(signals.listening())
    loader = stack.enter_context(closing(make_loader(loader_name, config, ranks)))

    # What the folder holds already.
    record = RunRecord(config, scenario, method.rule, inherited)
    if ranks.is_main:
        stack.enter_context(record.folder.claim())
    if checkpoint := record.newest_checkpoint(ranks):
        if len(checkpoint["history"]) == len(scenario.tasks):
            return record.conclude(checkpoint, ranks, newly_learnt=False)
        runtime.keep_precision(checkpoint["runtime"]["precision"])
        check_bank_size(config, scenario, runtime)
    used = _describe(config, runtime, loader_name, why)
    check_fast_paths(config, runtime, loader_name, loader, scenario.train)
    state = checkpoint or inherited
    if state is None and config.model.backbone.startswith(TIMM_PREFIX):
        method = make_method(config, fetch_weights=True)

    def stored(state: LearntState) -> Checkpoint:
        return record.checkpoint_of(state, used | {"cuda_graph": runtime.cuda_graph})

    # Training. Each task ends with its evaluation and a checkpoint.
    progress = ProgressLog(partial(planned_work, config, scenario), runtime.clock)
    monitor = stack.enter_context(
        closing(Monitor(config.run, record.folder.path, ranks, _steps(state), progress))
    )
    if ranks.is_main:
        record.folder.write_config(config)
    saver = Saver(lambda state: record.write(stored(state)), config.run.save_every, ranks, signals)
    learner = Learner(config, scenario, method, runtime, loader, monitor, stack.enter_context(closing(saver)))
    if state:
        learner.restore(state)
    del state, checkpoint  # as large as the model
    for task in scenario.tasks[len(learner.history) :]:
        try:
            learner.learn(task)
        except UserError as error:
            if learner.history and not inherited:  # a changed setting changes the default folder
                error.add_note(f"To go on with another runtime or loader, add run.dir={record.folder.path}.")
            raise
        by_rule = ", ".join(
            f"{score['top1']:.2f} % by {rule}" for rule, score in learner.history[-1]["scores"].items()
        )
        log.info(
            "after task %d of %d, %d classes: %s", task.index + 1, len(scenario.tasks), task.num_seen, by_rule
        )

    # The results, and what `cpns add` needs.
    saver.wait()
    final = LearntState(
        model={}, memory=learner.memory.state(), prototypes=None, history=learner.history, progress=None
    )
    return record.conclude(stored(final), ranks, newly_learnt=True)


def _steps(state: LearntState | None) -> int:
    parts = [*state["history"], state["progress"]] if state else []
    return sum(part["steps"] for part in parts if part)


def _describe(config: Config, runtime: Runtime, loader: str, why_that_loader: str) -> dict[str, Any]:
    """Log what `auto` has picked and why, and return it for the results."""
    used, reasons = {**runtime.summary(), "loader": loader}, {**runtime.reasons, "loader": why_that_loader}
    for name, choice in used.items():
        log.info("%s: %s%s", name, choice, f" ({reasons[name]})" if name in reasons else "")
    packages = ["torch", "torchvision", "numpy", "pillow", *(["triton"] if HAS_TRITON else [])]
    versions = {"cpns": __version__, "python": platform.python_version(), "cuda": str(torch.version.cuda)}
    versions |= {package: version(package) for package in packages}
    if loader == "dali":
        from nvidia import dali

        versions["dali"] = dali.__version__
    return used | {"augment_kernel": augment_backend(config, runtime.device), "versions": versions}
