"""`cpns train`: find where the run starts, set it up, loop over its tasks, and finish."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from cpns.configs.errors import UserError, is_out_of_memory
from cpns.configs.fields import flatten
from cpns.configs.identity import ANY_NUMBER, make_paths_absolute
from cpns.configs.methods import METHODS
from cpns.configs.schema import Config
from cpns.configs.warning_log import collecting_warnings
from cpns.engine.closed_form.evidence import describe_score
from cpns.engine.closed_form.learner import ClosedFormLearner
from cpns.engine.runs.changes import changed_settings
from cpns.engine.runs.data import convert_for_model, log_classes
from cpns.engine.runs.images import LearntImages, reporting_unreadable, restore_split, verify_images
from cpns.engine.runs.lookup import choose_folder
from cpns.engine.runs.preprocessing import settle_bit_depth
from cpns.engine.runs.record import RunRecord, describe_kept_images, new_provenance
from cpns.engine.runs.setup import Setup, set_up
from cpns.engine.runs.start import Start, find_start, require_same_run
from cpns.engine.runs.start_from import require_shareable, shared_state
from cpns.engine.runtime.launcher import read_placement
from cpns.engine.runtime.ranks import Ranks, join_ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import Checkpoint, TrainState
from cpns.engine.storage.run_folder import RunFolder
from cpns.engine.training.flops import count_run
from cpns.engine.training.forecast import planned_work
from cpns.engine.training.gradient import GradientLearner
from cpns.engine.training.learner import Learner, TrainContext
from cpns.engine.training.loggers import Loggers
from cpns.engine.training.monitor import Monitor
from cpns.engine.training.progress import ProgressLog, log_time
from cpns.engine.training.saver import Saver
from cpns.engine.training.trainer import Trainer
from cpns.engine.training.workload import check_workload
from cpns.pipelines.decode import UnreadableImages, pillow_limits
from cpns.pipelines.scan import scan_images

log = logging.getLogger("cpns")
OnSave = Callable[[Checkpoint], None]


def start_run(config: Config) -> dict[str, Any]:
    """Join the other ranks, train the run, and return what `results.json` then holds."""
    make_paths_absolute(config)
    with join_ranks(config.runtime.device) as ranks, ExitStack() as stack:
        require_same_settings(config, ranks)
        if str(config.run.dir).endswith(ANY_NUMBER):
            config.run.dir = ranks.on_main(partial(choose_folder, config, stack))
        results = run(config, ranks)
    for line in describe_score(results):
        log.info("%s", line)
    summary = "Last %.2f, Avg %.2f, forgetting %.2f. The run is in %s"
    log.info(summary, results["last"], results["avg"], results["forgetting"], config.run.dir)
    log_time(results)
    if kept := describe_kept_images(results):
        log.info("%s", kept)
    return results


def run(
    config: Config, ranks: Ranks, added: Start | None = None, on_save: OnSave = lambda checkpoint: None
) -> dict[str, Any]:
    """Train what the folder `run.dir` still lacks, and return what `results.json` then holds."""
    folder, signals = RunFolder(str(config.run.dir)), StopSignals()
    with _explaining_exhaustion(config, folder), pillow_limits(), signals.listening(), ExitStack() as stack:
        logged = stack.enter_context(collecting_warnings())
        start = find_start(config, folder, ranks, stack, added)

        setup = set_up(config, ranks, start, fetch_weights=start.kind == "new")
        _check_start(setup, start, folder)
        record = _open_record(
            setup, start, folder, logged, stack
        )  # a refusal before this has written nothing
        stack.enter_context(reporting_unreadable(folder.path, setup.scenario))
        stack.callback(setattr, signals, "deferred", False)  # that search can take minutes
        checkpoint, tasks = _first_checkpoint(record, start), setup.scenario.tasks
        if checkpoint and len(checkpoint["history"]) == len(tasks):
            return record.finish(checkpoint, newly_learnt=False)
        trainer = _make_trainer(record, checkpoint, signals, on_save, stack)
        del start, checkpoint  # they hold a copy of the model

        for task in tasks[len(trainer.history) :]:
            trainer.learn(task)

        trainer.context.saver.wait()
        results = record.finish(record.checkpoint_of(trainer.state()), newly_learnt=True)
        trainer.context.monitor.results(results)
        return results


def require_same_settings(config: Config, ranks: Ranks) -> None:
    """Refuse tasks of srun that were meant as separate runs, and would otherwise train one model."""
    first, *others = ranks.gather(asdict(config))
    keys = {key for other in others for key in changed_settings(first, other)}
    # The ranks take the same collectives only if the first two agree. torchrun's nodes may name any folder.
    folders = ["run.dir", "data.root"] if read_placement().by_srun else []
    shared = ["scenario.max_tasks", "eval.every", *folders]
    keys |= {key for other in others for key in shared if flatten(other)[key] != flatten(first)[key]}
    if keys:
        raise UserError(
            f"The {ranks.world_size} processes train one run together, but their settings differ in "
            f"{', '.join(sorted(keys))}. To give each task of srun a run of its own, set WORLD_SIZE=1."
        )


def _check_start(setup: Setup, start: Start, folder: RunFolder) -> None:
    """Refuse settings that do not fit this machine, or the checkpoint that the run starts from."""
    finished = len(start.checkpoint["history"]) if start.checkpoint else 0
    check_workload(setup.config, setup.method, setup.scenario, setup.runtime, finished)
    if start.checkpoint and start.kind == "resumed":
        require_same_run(folder.path, start.checkpoint, setup.config, setup.scenario)
    elif start.checkpoint and start.kind == "shared":
        setup.runtime.ranks.on_main(partial(require_shareable, start.checkpoint, setup))


def _open_record(
    setup: Setup, start: Start, folder: RunFolder, logged: list[str], stack: ExitStack
) -> RunRecord:
    """Check the image files, lock the folder, and give `setup` the images as the run first saw them."""
    config, ranks, earlier = setup.config, setup.runtime.ranks, start.on_same_data
    scan = ranks.on_main(partial(scan_images, setup.scenario, config.data.is_user_data))
    if scan.faults and start.kind != "resumed":
        raise UnreadableImages(scan.faults)
    settle_bit_depth(config, scan, has_begun=bool(earlier))
    scenario = convert_for_model(setup.scenario, config)
    if start.kind != "resumed":  # which `find_start` has locked
        ranks.on_main(lambda: stack.enter_context(folder.claim(empty=True)))
    fingerprint_in = RunFolder(str(config.run.start_from)) if start.kind == "shared" else folder
    match = ranks.on_main(partial(verify_images, folder.path, scenario, scan, earlier, fingerprint_in.path))
    setup.scenario = restore_split(scenario, match) if match else scenario
    records = match.records if match else scan.records
    learnt = LearntImages(records["train"], start.checkpoint["learnt_digests"] if start.checkpoint else None)
    provenance = new_provenance(setup, start, records)
    return RunRecord(setup, folder, start.inherited_tasks, match is not None, provenance, logged, learnt)


def _first_checkpoint(record: RunRecord, start: Start) -> Checkpoint | None:
    """Return the state to go on from. Shared tasks are written at once, as if this run had trained them."""
    checkpoint, is_main = start.checkpoint, record.setup.runtime.ranks.is_main
    if checkpoint and start.kind == "shared":
        checkpoint = record.checkpoint_of(shared_state(checkpoint, record.setup), checkpoint["runtime"])
        if is_main:
            record.folder.write_config(record.setup.config)
            record.write(checkpoint)
    elif checkpoint and start.kind == "resumed" and is_main:
        record.keep_task(checkpoint)  # `run.keep_tasks` may be new
    return checkpoint


def _make_trainer(
    record: RunRecord, state: TrainState | None, signals: StopSignals, on_save: OnSave, stack: ExitStack
) -> Trainer:
    """Open the loader, the logs and the writer of checkpoints, and restore the model from `state`."""
    setup, config, scenario, runtime = (
        record.setup,
        record.setup.config,
        record.setup.scenario,
        record.setup.runtime,
    )
    ranks, history = runtime.ranks, state["history"] if state else []

    def write(state: TrainState) -> None:
        record.write(checkpoint := record.checkpoint_of(state))
        on_save(checkpoint)

    loader = setup.open_loader(scenario.train, stack)
    setup.log_choices()
    steps = sum(part["steps"] for part in [*history, state and state["progress"]] if part)
    progress = ProgressLog(partial(planned_work, config, scenario), runtime.clock)
    loggers = stack.enter_context(Loggers(config, record.folder.path, ranks.is_main))
    monitor = Monitor(config.run, record.folder.path, ranks, steps, progress, loggers)
    stack.callback(monitor.close)
    flops = ranks.on_main(partial(count_run, config, scenario, len(history)))
    saver = stack.enter_context(closing(Saver(write, config.run.save_every, ranks, signals)))
    learners: list[type[Learner]] = [GradientLearner]
    if setup.method.keeps_features:
        learners.append(ClosedFormLearner)
    context = TrainContext(config, scenario, setup.method, runtime, loader, monitor, saver, flops)
    trainer = Trainer(context, learners, state)
    setup.new_extractor.fetch_weights = True  # for the backbones that later tasks add
    log_classes(scenario, trainer.learners[-1].image_counts(), setup.method.can_cross_validate())
    if ranks.is_main:
        record.folder.write_config(config)
    return trainer


@contextmanager
def _explaining_exhaustion(config: Config, folder: RunFolder) -> Iterator[None]:
    """Turn running out of memory or of disk space into a message that says what to do."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise
        advice = "Use more ranks, or lower train.batch_size, eval.batch_size or data.image_size."
        if config.method.name in METHODS and "train" in METHODS[config.method.name].ignores:
            advice = "Lower method.columns, if the method has it, or choose a smaller model.backbone."
        raise UserError(f"Out of memory. {advice}\n" + str(error).partition("\n")[0]) from error
    except (OSError, UserError) as error:
        if getattr(error.__cause__ or error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"No space is left for {folder.path}, so the work since its last checkpoint is lost. "
            "Free some, and the same command goes on from there."
        ) from error
