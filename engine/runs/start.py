"""Where a run starts: from nothing, from its own checkpoint, from another run's task, or added to a run."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from cpns.configs.errors import UserError
from cpns.configs.provenance import Provenance, changed_modules
from cpns.configs.schema import Config
from cpns.configs.stored import stored_settings
from cpns.configs.user_code import source_digests
from cpns.engine.runs.changes import changed_settings, describe_changes
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.storage.checkpoint import Checkpoint, without_confusion
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.pipelines.index import name_list
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


@dataclass(frozen=True)
class Start:
    """Where a run starts. A "shared" start is `run.start_from`, and an "added" one is `cpns add`."""

    kind: Literal["new", "resumed", "shared", "added"] = "new"
    checkpoint: Checkpoint | None = None  # the state to go on from; None only in a new run
    inherited_tasks: int = 0  # the first tasks, which another run has learnt
    scenario: Scenario | None = None  # None: the settings describe it
    origin: Provenance | None = None  # of the run that `cpns add` begins this one from

    @property
    def on_same_data(self) -> Checkpoint | None:
        """The checkpoint, if it was trained on this run's dataset, whose preprocessing and files it fixes."""
        return None if self.kind == "added" else self.checkpoint

    @property
    def precision(self) -> str | None:
        """The precision to go on in. New classes are free to choose, unless they join stored features."""
        if self.checkpoint and (self.on_same_data or self.checkpoint["features"]):
            return self.checkpoint["runtime"]["precision"]
        return None


def find_start(
    config: Config, folder: RunFolder, ranks: Ranks, stack: ExitStack, added: Start | None
) -> Start:
    """Decide where the run starts. A folder with checkpoints is resumed, and locked until `stack` closes.

    `added` is the start that `cpns add` has prepared from another run.
    """
    start = added or Start(inherited_tasks=config.run.start_after if config.run.start_from else 0)

    def lock_and_read() -> Checkpoint | None:
        if not folder.has_checkpoints():
            return None
        stack.enter_context(folder.claim())
        return folder.read_checkpoint()

    if checkpoint := ranks.on_main(lock_and_read):
        require_known_origin(folder.path, checkpoint, config)
        if not _has_started_from(checkpoint, start):
            raise _another_run(folder.path, "did not start from the same model")
        _keep_unset(config, ranks.on_main(lambda: folder.read_config_file() or checkpoint["config"]))
        return replace(start, kind="resumed", checkpoint=checkpoint)
    if config.run.start_from:
        source = ranks.on_main(partial(finished_checkpoint, config.run.start_from, config.run.start_after))
        return replace(start, kind="shared", checkpoint=source)
    return start


def _keep_unset(config: Config, stored: dict[str, Any]) -> None:
    """Keep the names and the number of test pictures that an earlier command gave, unless this one does."""
    config.run.name = config.run.name or stored["run"].get("name")
    config.data.name = config.data.name or stored["data"].get("name")
    config.run.held_out_per_class = config.run.held_out_per_class or stored["run"].get("held_out_per_class")


def was_added(checkpoint: Checkpoint) -> bool:
    """Return whether `cpns add` or `cpns edit` made the run from another one."""
    return bool(checkpoint["inherited_tasks"]) and not checkpoint["config"]["run"].get("start_from")


def require_known_origin(folder: Path, checkpoint: Checkpoint, config: Config) -> None:
    """Refuse a run whose images cannot be found again from these settings."""
    if checkpoint["edited"]:
        raise UserError(
            f"`cpns edit` or `cpns sync` made the run in {folder}, so it has no images to go back to."
        )
    if was_added(checkpoint) and not config.run.source:
        raise UserError(
            f"`cpns add` began {folder} from another run. Name that one with run.source=RUN, "
            "as in `cpns resume` or `cpns eval`. To train anew, use another folder."
        )


def require_source_of(folder: Path, checkpoint: Checkpoint, source: Checkpoint) -> None:
    """Refuse a `run.source` that is not the run which `cpns add` began this one from."""
    tasks = checkpoint["inherited_tasks"]
    inherited, own = without_confusion(checkpoint["history"][:tasks]), without_confusion(source["history"])
    # More photos for a closed-form run reopen its last task.
    if inherited != (own[:tasks] if source["features"] else own):
        raise UserError(f"`cpns add` began {folder} from another run than the one that is now at run.source.")


def require_same_run(folder: Path, checkpoint: Checkpoint, config: Config, scenario: Scenario) -> None:
    """Refuse to resume a checkpoint with other settings, classes or tasks than it was trained with."""
    finished, classes = len(checkpoint["history"]), checkpoint["classes"]
    begun, names = finished + bool(checkpoint["progress"]), scenario.class_names[: len(classes)]
    if changes := changed_settings(stored_settings(checkpoint["config"]), asdict(config)):
        raise _another_run(folder, f"has other settings: {describe_changes(changes)}")
    if change := changed_code(checkpoint, source_digests(asdict(config))):
        raise _another_run(folder, f"was trained with other code: {change}")
    if begun > len(scenario.tasks):
        raise _another_run(folder, f"has begun {begun} tasks, more than are now asked for")
    if classes != names or scenario.tasks[begun - 1].num_seen != len(classes):
        differing = name_list(sorted(set(classes) ^ set(names))) or "the same in other tasks"
        raise _another_run(folder, f"was trained on other classes ({differing})")
    log.info("%s holds %d of %d tasks", folder, finished, len(scenario.tasks))


def changed_code(checkpoint: Checkpoint, digests: dict[str, str]) -> str:
    """Say which of the user's modules were edited since the checkpoint, or return "" if none was."""
    modules = changed_modules(checkpoint["provenance"]["code"], digests)
    return f"the source of {name_list(modules)} has changed" if modules else ""


def _another_run(folder: Path, problem: str) -> UserError:
    return UserError(f"The run in {folder} {problem}. Use another folder, or undo the change.")


def _has_started_from(checkpoint: Checkpoint, start: Start) -> bool:
    if checkpoint["inherited_tasks"] != start.inherited_tasks:
        return False
    if not (source := start.checkpoint):
        return True
    same_tasks = without_confusion(checkpoint["history"][: start.inherited_tasks]) == without_confusion(
        source["history"]
    )
    # Two runs that differ only in more photos of their last task have the same earlier tasks.
    return same_tasks and _origin(checkpoint) == _origin(source)


def _origin(checkpoint: Checkpoint) -> str:
    return checkpoint["features"]["origin"] if checkpoint["features"] else ""
