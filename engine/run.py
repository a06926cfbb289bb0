"""A whole run: set up, restore, and the one loop over tasks."""

import errno
import logging
import platform
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from cpns.configs.schema import TIMM_PREFIX, Config
from cpns.engine import __version__, assembly
from cpns.engine.checkpoint import CHECKPOINT_VERSION, Checkpoint, LearntState
from cpns.engine.exemplars import Memory
from cpns.engine.forecast import planned_work
from cpns.engine.kept_images import keep_images
from cpns.engine.learner import Learner
from cpns.engine.monitor import Monitor
from cpns.engine.progress import ProgressLog
from cpns.engine.ranks import Ranks
from cpns.engine.results import results_from
from cpns.engine.run_folder import RunFolder
from cpns.engine.runtime import Runtime, resolve_runtime
from cpns.engine.saver import Saver
from cpns.engine.self_check import check_fast_paths
from cpns.engine.settings import recipe
from cpns.engine.stopping import StopSignals
from cpns.kernels.backend import HAS_TRITON
from cpns.pipelines.errors import UserError
from cpns.pipelines.loader import choose_loader
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


def run(
    config: Config, ranks: Ranks, scenario: Scenario | None = None, inherited: LearntState | None = None
) -> dict[str, Any]:
    """Train what the run's folder still lacks, and return what `results.json` then holds.

    `cpns add` brings its own `scenario`, whose first tasks are those that `inherited` has learnt.
    """
    try:
        return _Run(config, ranks, scenario, inherited).complete()
    except torch.OutOfMemoryError as error:
        raise UserError(f"Use more GPUs, or lower train.batch_size.\n{error}") from error
    except (OSError, UserError) as error:
        if getattr(error.__cause__ or error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"No space is left for {config.run.dir}, so the work since its last checkpoint is lost. "
            "Free some, and the same command goes on from there."
        ) from error


class _Run:
    def __init__(
        self, config: Config, ranks: Ranks, scenario: Scenario | None, inherited: LearntState | None
    ) -> None:
        """Refuses what cannot work, before anything is written."""
        self.config, self.ranks, self.inherited = config, ranks, inherited
        self.inherited_tasks = len(inherited["history"]) if inherited else 0
        self.method = assembly.make_method(config)
        self.scenario = scenario or assembly.make_scenario(config, ranks)
        assembly.check_memory(config, self.method, self.scenario)
        steps = assembly.estimate_steps(config, self.scenario, self.inherited_tasks)
        self.runtime = resolve_runtime(config, ranks, steps, self.method.capturable)
        assembly.check_bank_size(config, self.scenario, self.runtime)
        policy = assembly.make_policy(config)
        self.loader_choice = choose_loader(config.data.loader, policy, self.scenario.train, ranks.device)
        self.folder, self.signals = RunFolder(str(config.run.dir)), StopSignals()
        self.image_counts: list[int] = np.bincount(self.scenario.train.labels).tolist()

    def complete(self) -> dict[str, Any]:
        config, ranks, tasks = self.config, self.ranks, self.scenario.tasks
        with ExitStack() as stack:
            stack.enter_context(self.signals.listening())
            loader = stack.enter_context(closing(assembly.make_loader(self.loader_choice[0], config, ranks)))
            if ranks.is_main:
                stack.enter_context(self.folder.claim())
            checkpoint = ranks.on_main(self.folder.read_checkpoint)
            if checkpoint:
                self._require_same_run(checkpoint)
                log.info("%s holds %d of %d tasks", self.folder.path, len(checkpoint["history"]), len(tasks))
            if checkpoint and len(checkpoint["history"]) == len(tasks):
                return self._conclude(checkpoint, newly_learnt=False)

            if checkpoint:
                self.runtime.keep_precision(checkpoint["runtime"]["precision"])
                assembly.check_bank_size(config, self.scenario, self.runtime)
            self.used = _describe(config, self.runtime, *self.loader_choice)
            check_fast_paths(config, self.runtime, self.loader_choice[0], loader, self.scenario.train)
            state = checkpoint or self.inherited
            if state is None and config.model.backbone.startswith(TIMM_PREFIX):
                self.method = assembly.make_method(config, fetch_weights=True)
            progress = ProgressLog(partial(planned_work, config, self.scenario), self.runtime.clock)
            monitor = stack.enter_context(
                closing(Monitor(config.run, self.folder.path, ranks, _steps(state), progress))
            )
            if ranks.is_main:
                self.folder.write_config(config)
            saver = stack.enter_context(
                closing(Saver(self._write, config.run.save_every, ranks, self.signals))
            )
            learner = Learner(config, self.scenario, self.method, self.runtime, loader, monitor, saver)
            if state:
                learner.restore(state)
            del state, checkpoint  # as large as the model
            for task in tasks[len(learner.history) :]:
                try:
                    learner.learn(task)
                except UserError as error:
                    if learner.history and not self.inherited:  # a changed setting changes the default folder
                        error.add_note(
                            f"To go on with another runtime or loader, add run.dir={self.folder.path}."
                        )
                    raise
                scores = learner.history[-1]["scores"]
                by_rule = ", ".join(f"{scores[rule]['top1']:.2f} % by {rule}" for rule in scores)
                log.info(
                    "after task %d of %d, %d classes: %s", task.index + 1, len(tasks), task.num_seen, by_rule
                )
            saver.wait()
            memory = learner.memory.state()
            final = LearntState(
                model={}, memory=memory, prototypes=None, history=learner.history, progress=None
            )
            return self._conclude(self._checkpoint(final), newly_learnt=True)

    def _checkpoint(self, state: LearntState) -> Checkpoint:
        seen = self.scenario.tasks[len(state["history"]) - (0 if state["progress"] else 1)].num_seen
        return Checkpoint(
            **state,
            version=CHECKPOINT_VERSION,
            config=asdict(self.config),
            runtime=self.used | {"cuda_graph": self.runtime.cuda_graph},
            classes=self.scenario.class_names[:seen],
            image_counts=self.image_counts[:seen],
            inherited_tasks=self.inherited_tasks,
        )

    def _write(self, state: LearntState) -> None:
        checkpoint = self._checkpoint(state)
        self.folder.write_checkpoint(checkpoint)
        if not state["progress"]:
            self.folder.write_results(results_from(checkpoint, self.method.rule, finished=False))

    def _conclude(self, checkpoint: Checkpoint, newly_learnt: bool) -> dict[str, Any]:
        results = results_from(checkpoint, self.method.rule, finished=True)
        if self.ranks.is_main:
            if self.config.run.keep_images:
                memory = Memory(self.config.memory, 0, self.scenario, self.config.seed)
                memory.load(checkpoint["memory"])
                keep_images(self.folder.kept_images, self.scenario, memory, self.config, newly_learnt)
            else:
                self.folder.kept_images.unlink(missing_ok=True)
            self.folder.write_results(results)
        return results

    def _require_same_run(self, checkpoint: Checkpoint) -> None:
        then, now, seen = (
            recipe(checkpoint["config"]),
            recipe(asdict(self.config)),
            len(checkpoint["classes"]),
        )
        begun = len(checkpoint["history"]) + bool(checkpoint["progress"])
        changes = [
            f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
            for key in sorted(then.keys() | now.keys())
            if then.get(key) != now.get(key)
        ]
        inherited = self.inherited["history"] if self.inherited else []
        if checkpoint["history"][: checkpoint["inherited_tasks"]] != inherited:
            problem = "did not start from the same model"
        elif changes:
            problem = "has another recipe: " + "; ".join(changes)
        elif begun > len(self.scenario.tasks):
            problem = f"has begun {begun} tasks, more than are now asked for"
        elif (
            checkpoint["classes"] != self.scenario.class_names[:seen]
            or checkpoint["image_counts"] != self.image_counts[:seen]
            or self.scenario.tasks[begun - 1].num_seen != seen
        ):
            problem = "was trained on other classes or other numbers of images"
        else:
            return
        raise UserError(f"The run in {self.folder.path} {problem}. Use another folder, or undo the change.")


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
    return used | {"augment_kernel": assembly.augment_backend(config, runtime.device), "versions": versions}
