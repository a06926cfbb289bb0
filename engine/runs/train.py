"""A whole run: set up, restore, and the one loop over tasks."""

import errno
import logging
import platform
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from cpns.configs.errors import UserError, is_out_of_memory
from cpns.configs.schema import TIMM_PREFIX, Config, learning_settings
from cpns.configs.stored import restore_config
from cpns.engine import __version__
from cpns.engine.closed_form.learner import FeatureKeeper
from cpns.engine.methods.build import ExtractorMaker, make_method
from cpns.engine.runs.data import as_the_model_reads, log_classes, make_scenario, open_checked_loader
from cpns.engine.runs.images import reporting_unreadable
from cpns.engine.runs.preprocessing import settle_bit_depth, settle_preprocessing
from cpns.engine.runs.record import RunRecord
from cpns.engine.runs.start_from import require_shareable, shared_state
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import Ranks, join_ranks
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import Checkpoint, TrainState
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.engine.training.flops import count_run
from cpns.engine.training.forecast import estimate_steps, planned_work
from cpns.engine.training.monitor import Monitor
from cpns.engine.training.progress import ProgressLog, log_time
from cpns.engine.training.saver import Saver
from cpns.engine.training.trainer import Trainer
from cpns.engine.training.workload import check_bank_size, check_batches, check_memory
from cpns.kernels.backend import HAS_TRITON
from cpns.pipelines.augment.policy import make_policy
from cpns.pipelines.decode import UnreadableImages, pillow_limits
from cpns.pipelines.loaders.choice import choose_loader
from cpns.pipelines.scan import scan_images
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


def start_run(config: Config) -> dict[str, Any]:
    """Returns what `results.json` then holds."""
    if config.data.root:  # so that the run can be resumed from any working folder
        config.data.root = str(Path(config.data.root).expanduser().absolute())
    with join_ranks(config.runtime.device) as ranks:
        _require_same_settings(config, ranks)
        results = run(config, ranks)
    summary = "Last %.2f, Avg %.2f, forgetting %.2f. The run is in %s"
    log.info(summary, results["last"], results["avg"], results["forgetting"], config.run.dir)
    log_time(results)
    return results


def _require_same_settings(config: Config, ranks: Ranks) -> None:
    """Refuse tasks of srun that were meant as separate runs, and would otherwise train one model."""
    first, *others = ranks.gather(learning_settings(asdict(config)))
    keys = {
        key for other in others for key in first.keys() | other.keys() if first.get(key) != other.get(key)
    }
    if keys:
        raise UserError(
            f"The {ranks.world_size} processes train one run together, but their settings differ in "
            f"{', '.join(sorted(keys))}. To give each task of srun a run of its own, set WORLD_SIZE=1."
        )


def run(
    config: Config,
    ranks: Ranks,
    scenario: Scenario | None = None,
    inherited: Checkpoint | None = None,
    on_save: Callable[[Checkpoint], None] = lambda checkpoint: None,
) -> dict[str, Any]:
    """Train what the run's folder still lacks, and return what `results.json` then holds.

    `cpns add` brings its own `scenario`, whose first tasks are those that `inherited` has learnt.
    """
    try:
        with pillow_limits(), ExitStack() as stack:
            return _run(config, ranks, scenario, inherited, on_save, stack)
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        raise UserError(
            "Out of memory. Use more ranks, or lower train.batch_size, eval.batch_size or data.image_size.\n"
            + str(error).partition("\n")[0]
        ) from error
    except (OSError, UserError) as error:
        if getattr(error.__cause__ or error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"No space is left for {config.run.dir}, so the work since its last checkpoint is lost. "
            "Free some, and the same command goes on from there."
        ) from error


def _run(
    config: Config,
    ranks: Ranks,
    scenario: Scenario | None,
    inherited: Checkpoint | None,
    on_save: Callable[[Checkpoint], None],
    stack: ExitStack,
) -> dict[str, Any]:
    # The model and the data. A mistake in the model should not wait for a million files to be listed.
    folder = RunFolder(str(config.run.dir))
    begun = ranks.on_main(lambda: restore_config(folder.read_config()) if folder.has_begun() else None)
    source = None
    if config.run.start_from and not begun:
        source = ranks.on_main(partial(finished_checkpoint, config.run.start_from, config.run.start_after))
        begun = restore_config(source["config"])
    settle_preprocessing(config, begun)
    policy, new_extractor = make_policy(config), ExtractorMaker(config)
    method = make_method(config, new_extractor)
    listed = scenario or make_scenario(config, ranks, is_new=not begun)
    check_memory(config, method, listed)
    check_batches(config, listed, ranks.world_size)
    old_tasks = len(inherited["history"]) if inherited else 0
    scan = ranks.on_main(partial(scan_images, listed, config.data.is_user_data))
    if scan.faults and (source or not begun):
        raise UnreadableImages(scan.faults)
    settle_bit_depth(config, scan.grey_bits, bool(begun))
    scenario = as_the_model_reads(listed, config)
    if source:
        ranks.on_main(partial(require_shareable, source, config, scenario, method))

    # How this machine computes. Up to here and in this part, a refusal leaves nothing written.
    runtime = resolve_runtime(
        config, ranks, partial(estimate_steps, config, scenario, old_tasks), method.capturable
    )
    check_bank_size(config, scenario, runtime)
    loader_name, why = choose_loader(config.data.loader, policy, scenario.train, ranks.device)
    signals = StopSignals()
    stack.enter_context(signals.listening())

    # What the folder holds already.
    record = RunRecord(config, scenario, method.rule, inherited)
    if ranks.is_main:
        stack.enter_context(record.folder.claim())
    checkpoint = record.newest_checkpoint(ranks)
    known_in = RunFolder(str(config.run.start_from)).path if source else folder.path
    scenario = record.admit_images(scan, source or checkpoint, ranks, known_in)
    stack.enter_context(reporting_unreadable(folder.path, scenario))
    stack.callback(setattr, signals, "deferred", False)  # that search can take minutes
    keeper = None
    if method.keeps_features:
        keeper = FeatureKeeper(config, scenario, source or checkpoint or inherited, ranks)
    log_classes(scenario.class_names, keeper.intake.counts if keeper else scenario.counts())
    if source:  # from here on, the run is as if it had trained those tasks and been stopped
        checkpoint = record.checkpoint_of(shared_state(source, config, scenario, method), source["runtime"])
        if ranks.is_main:
            folder.write_config(config)
            record.write(checkpoint)
    elif checkpoint and ranks.is_main:
        record.keep_if_asked(checkpoint)
    if checkpoint:
        if len(checkpoint["history"]) == len(scenario.tasks):
            return record.conclude(checkpoint, ranks, newly_learnt=False)
        runtime.keep_precision(checkpoint["runtime"]["precision"])
        check_bank_size(config, scenario, runtime)
    elif inherited and method.keeps_features:  # so that new features are rounded as the kept ones were
        runtime.keep_precision(inherited["runtime"]["precision"])
    loader_name, loader = open_checked_loader(loader_name, config, runtime, scenario.train)
    stack.callback(loader.close)
    used = _describe(runtime, loader_name, why)
    state = checkpoint or inherited
    if state is None and config.model.backbone.startswith(TIMM_PREFIX):
        new_extractor.fetch_weights = True
        method = make_method(config, new_extractor)

    def stored(state: TrainState) -> Checkpoint:
        return record.checkpoint_of(state, used | runtime.summary())

    def write(state: TrainState) -> None:
        record.write(checkpoint := stored(state))
        on_save(checkpoint)

    # Training. Each task ends with its evaluation and a checkpoint.
    progress = ProgressLog(partial(planned_work, config, scenario), runtime.clock)
    monitor = stack.enter_context(
        closing(Monitor(config.run, record.folder.path, ranks, _steps(state), progress))
    )
    if ranks.is_main:
        record.folder.write_config(config)
    flops = ranks.on_main(partial(count_run, config, scenario, len(state["history"]) if state else 0))
    saver = stack.enter_context(closing(Saver(write, config.run.save_every, ranks, signals)))
    learner = Trainer(config, scenario, method, runtime, loader, monitor, saver, keeper, flops)
    if state:
        learner.restore(state)
    del state, checkpoint, source, scan  # each can be large
    new_extractor.fetch_weights = True
    for task in scenario.tasks[len(learner.history) :]:
        try:
            learner.learn(task)
        except UserError as error:
            # A changed setting changes the default folder.
            if folder.has_begun() and not inherited and re.search(r"runtime\.\w+=|data\.loader=", str(error)):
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
    final = TrainState(
        model={},
        memory=learner.memory.state(),
        features=keeper.store.state() if keeper else None,
        prototypes=None,
        history=learner.history,
        progress=None,
    )
    return record.conclude(stored(final), ranks, newly_learnt=True)


def _steps(state: TrainState | None) -> int:
    parts = [*state["history"], state["progress"]] if state else []
    return sum(part["steps"] for part in parts if part)


def _describe(runtime: Runtime, loader: str, why_that_loader: str) -> dict[str, Any]:
    """Log what `auto` has picked and why, and return it for the results."""
    used, reasons = {**runtime.summary(), "loader": loader}, {"loader": why_that_loader, **runtime.reasons}
    for name, choice in used.items():
        if name != "given_up":
            log.info("%s: %s%s", name, choice, f" ({reasons[name]})" if name in reasons else "")
    packages = ["torch", "torchvision", "numpy", "pillow", *(["triton"] if HAS_TRITON else [])]
    versions = {"cpns": __version__, "python": platform.python_version(), "cuda": str(torch.version.cuda)}
    versions |= {package: version(package) for package in packages}
    if loader == "dali":
        from nvidia import dali

        versions["dali"] = dali.__version__
    return used | {"versions": versions}
