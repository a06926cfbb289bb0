"""What a run writes to its folder, and whether what it finds there is the same run."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from cpns.configs.errors import UserError
from cpns.configs.schema import Config, learning_settings
from cpns.configs.stored import restore_config
from cpns.engine.memory.exemplars import Memory
from cpns.engine.runs.images import restore_split, verify_images
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.storage.checkpoint import CHECKPOINT_VERSION, Checkpoint, TrainState, without_confusion
from cpns.engine.storage.image_archive import keep_images
from cpns.engine.storage.results import results_from
from cpns.engine.storage.run_folder import RunFolder
from cpns.pipelines.index import name_list
from cpns.pipelines.scan import ScanResult
from cpns.pipelines.scenario import Scenario

log = logging.getLogger("cpns")


class RunRecord:
    def __init__(self, config: Config, scenario: Scenario, rule: str, inherited: TrainState | None) -> None:
        self.config, self.scenario, self.rule = config, scenario, rule
        self.inherited = without_confusion(inherited["history"]) if inherited else []
        self.inherited_tasks = config.run.start_after if config.run.start_from else len(self.inherited)
        self._inherited_images = _inherited_images(inherited)
        self.folder = RunFolder(str(config.run.dir))
        self._vouches_for_images = True

    def newest_checkpoint(self, ranks: Ranks) -> Checkpoint | None:
        if checkpoint := ranks.on_main(self.folder.read_checkpoint):
            self._require_same_run(checkpoint)
            done, tasks = len(checkpoint["history"]), len(self.scenario.tasks)
            log.info("%s holds %d of %d tasks", self.folder.path, done, tasks)
        return checkpoint

    def admit_images(
        self, scan: ScanResult, checkpoint: Checkpoint | None, ranks: Ranks, known_in: Path
    ) -> Scenario:
        match = ranks.on_main(
            lambda: verify_images(self.folder.path, self.scenario, scan, checkpoint, known_in)
        )
        self.scenario = restore_split(self.scenario, match) if match else self.scenario
        self._vouches_for_images = match is not None
        return self.scenario

    def checkpoint_of(self, state: TrainState, used: dict[str, Any]) -> Checkpoint:
        """`used` describes what computed it."""
        seen = self.scenario.tasks[len(state["history"]) - (0 if state["progress"] else 1)].num_seen
        counts, removed = (
            np.bincount(self.scenario.train.labels, minlength=seen)[:seen].tolist(),
            self.scenario.removed,
        )
        return Checkpoint(
            **state,
            version=CHECKPOINT_VERSION,
            config=asdict(self.config),
            runtime=used,
            classes=self.scenario.class_names[:seen],
            image_counts=[count + len(removed.get(label, ())) for label, count in enumerate(counts)],
            inherited_tasks=self.inherited_tasks,
            edited=False,
        )

    def write(self, checkpoint: Checkpoint) -> None:
        self.keep_if_asked(checkpoint)  # first, so that a run which dies in between learns the task again
        self.folder.write_checkpoint(checkpoint)
        if not checkpoint["progress"]:
            self.folder.write_results(results_from(checkpoint, self.rule, finished=False))

    def keep_if_asked(self, checkpoint: Checkpoint) -> None:
        if self.config.run.keep_tasks and not checkpoint["progress"]:
            self.folder.keep_task(checkpoint)

    def conclude(self, checkpoint: Checkpoint, ranks: Ranks, newly_learnt: bool) -> dict[str, Any]:
        results = results_from(checkpoint, self.rule, finished=True)
        results |= {"name": self.config.run.name, "dataset": self.config.data.name}  # these may be given late
        if ranks.is_main:
            if self.config.run.keep_images and not checkpoint["features"]:
                memory = Memory(self.config.memory, 0, self.scenario, self.config.seed)
                memory.load(checkpoint["memory"])
                keep_images(
                    self.folder.kept_images,
                    self.scenario,
                    memory,
                    self.config,
                    newly_learnt,
                    self._vouches_for_images,
                )
            else:
                self.folder.kept_images.unlink(missing_ok=True)
            self.folder.write_results(results)
            self.folder.drop_checkpoints_before(len(checkpoint["history"]))
        return results

    def _require_same_run(self, checkpoint: Checkpoint) -> None:
        then = learning_settings(
            asdict(restore_config(checkpoint["config"]))
        )  # with the newer settings' defaults
        now, seen = learning_settings(asdict(self.config)), len(checkpoint["classes"])
        begun = len(checkpoint["history"]) + bool(checkpoint["progress"])
        changes = [
            f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
            for key in sorted(then.keys() | now.keys())
            if then.get(key) != now.get(key)
        ]
        taken = without_confusion(checkpoint["history"][: checkpoint["inherited_tasks"]])
        if checkpoint["edited"]:
            raise edited_run_error(self.folder.path)
        if (
            checkpoint["inherited_tasks"] != self.inherited_tasks
            or (self.inherited and taken != self.inherited)
            or _inherited_images(checkpoint) != self._inherited_images
        ):
            problem = "did not start from the same model"
        elif changes:
            problem = "has another recipe: " + "; ".join(changes)
        elif begun > len(self.scenario.tasks):
            problem = f"has begun {begun} tasks, more than are now asked for"
        elif (
            checkpoint["classes"] != self.scenario.class_names[:seen]
            or self.scenario.tasks[begun - 1].num_seen != seen
        ):
            lacking = name_list(sorted(set(checkpoint["classes"]) ^ set(self.scenario.class_names[:seen])))
            problem = f"was trained on other classes ({lacking or 'the same in other tasks'})"
        else:
            return
        raise UserError(f"The run in {self.folder.path} {problem}. Use another folder, or undo the change.")


def edited_run_error(folder: Path) -> UserError:
    return UserError(f"`cpns edit` made the run in {folder}, so it has no images of its own to go back to.")


def _inherited_images(state: TrainState | None) -> bytes:
    """Two runs that differ only in more photos of their last task have the same earlier tasks."""
    kept = state["features"] if state else None
    return kept["digests"][: kept["inherited"]].numpy().tobytes() if kept else b""
