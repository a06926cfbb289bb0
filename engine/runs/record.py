"""What a run writes into its folder, and when: checkpoints, results and the image archive."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cpns.configs.errors import UserError
from cpns.configs.machine_paths import text_without_paths
from cpns.configs.provenance import Provenance, changed_modules, digest
from cpns.configs.schema import Config
from cpns.configs.targets import user_targets
from cpns.configs.user_code import source_digests
from cpns.engine import __version__
from cpns.engine.memory.exemplars import Ids, Memory
from cpns.engine.runs.images import LearntImages, images_digest
from cpns.engine.runs.setup import Setup
from cpns.engine.runs.start import Start
from cpns.engine.storage.checkpoint import Checkpoint, TrainState
from cpns.engine.storage.image_archive import archive_index, count_images, holds_images, write_images
from cpns.engine.storage.migrations import CHECKPOINT_VERSION
from cpns.engine.storage.results import results_from
from cpns.engine.storage.run_folder import RunFolder
from cpns.pipelines.index import name_list
from cpns.pipelines.scan import FileRecords
from cpns.pipelines.scenario import Scenario


@dataclass
class RunRecord:
    setup: Setup
    folder: RunFolder
    inherited_tasks: int
    images_verified: bool  # False for a finished run without a fingerprint
    provenance: Provenance  # with the warnings of earlier starts
    logged: list[str]  # this start's warnings, which go on growing
    learnt: LearntImages

    def checkpoint_of(self, state: TrainState, runtime: dict[str, Any] | None = None) -> Checkpoint:
        """Add the run's settings and classes to `state`. `runtime` says what computed it, if not this run."""
        scenario = self.setup.scenario
        seen = scenario.tasks[len(state["history"]) - (0 if state["progress"] else 1)].num_seen
        counts = scenario.counts()[0, :seen].tolist()
        return Checkpoint(
            **state,
            version=CHECKPOINT_VERSION,
            config=asdict(self.setup.config),
            runtime=runtime or self._runtime(),
            classes=scenario.class_names[:seen],
            image_counts=[count + len(scenario.removed.get(label, ())) for label, count in enumerate(counts)],
            inherited_tasks=self.inherited_tasks,
            edited=False,
            evaluated_on=scenario.evaluated_on,
            partial_benchmark=scenario.partial_benchmark,
            provenance=self.provenance | {"warnings": self._warnings()},
            learnt_digests=None if state["features"] else self.learnt.digests(seen),
        )

    def _runtime(self) -> dict[str, Any]:
        summary = self.setup.summary()
        return summary | {
            "given_up": {key: text_without_paths(why) for key, why in summary["given_up"].items()}
        }

    def _warnings(self) -> list[str]:
        config = self.setup.config
        paths = config.data.root, config.run.dir, config.run.source, config.run.start_from
        logged = [text_without_paths(message, paths) for message in (*config.warnings, *self.logged)]
        return list(dict.fromkeys([*self.provenance["warnings"], *logged]))

    def write(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint and, if it ends a task, the results so far."""
        self.keep_task(checkpoint)  # first, so that a run which dies in between learns the task again
        self.folder.write_checkpoint(checkpoint)
        if not checkpoint["progress"]:
            self.folder.write_results(results_from(checkpoint, self.setup.method.rule, finished=False))

    def keep_task(self, checkpoint: Checkpoint) -> None:
        """Under `run.keep_tasks`, store a checkpoint that ends a task for good."""
        if self.setup.config.run.keep_tasks and not checkpoint["progress"]:
            self.folder.write_task(checkpoint)

    def finish(self, checkpoint: Checkpoint, newly_learnt: bool) -> dict[str, Any]:
        """Write the final results and what `cpns add` needs, drop old checkpoints, and return the results."""
        config = self.setup.config
        results = results_from(checkpoint, self.setup.method.rule, finished=True)
        results |= {"name": config.run.name, "dataset": config.data.name}  # these may be given late
        if self.setup.runtime.ranks.is_main:
            if self.images_verified and not newly_learnt:  # the data may have moved, or a name be new
                self.folder.write_config(config)
            self._archive_images(checkpoint, newly_learnt)
            results["kept_images"] = count_images(self.folder.image_archive)
            self.folder.write_results(results)
            self.folder.drop_checkpoints_before(len(checkpoint["history"]))
        return results

    def _archive_images(self, checkpoint: Checkpoint, newly_learnt: bool) -> None:
        """Write `images.zip` on request. Unasked, one that is there stays, and follows the model."""
        config, scenario, path = self.setup.config, self.setup.scenario, self.folder.image_archive
        needs_images = not checkpoint["features"] and config.method.name != "joint"  # for `cpns add`
        if config.run.keep_images is False or (newly_learnt and not needs_images):
            path.unlink(missing_ok=True)
            return
        if not (needs_images and (config.run.keep_images or (newly_learnt and path.exists()))):
            return
        ids = images_for_add(checkpoint, scenario, config)
        # An intact archive stays if it has these images, or if these may not be the ones that were learnt.
        wanted = archive_index(scenario, ids) if self.images_verified else {"classes": scenario.class_names}
        if newly_learnt or not holds_images(path, wanted):  # at ImageNet-1000, writing takes minutes
            write_images(path, scenario, ids, config)


def images_for_add(checkpoint: Checkpoint, scenario: Scenario, config: Config) -> dict[str, dict[int, Ids]]:
    """Return the rows of the exemplars, the reserved images and a few test images, by kind and by label."""
    memory = Memory(config.memory, 0, scenario, config.seed)
    if checkpoint["memory"]:
        memory.load(checkpoint["memory"])
    # Evenly over each class, since neighbouring files are often near copies.
    held_out, most = {}, config.run.held_out_per_class or (5 if config.data.is_user_data else 20)
    for label, rows in scenario.test.rows_by_label().items():
        count = min(most, len(rows))
        held_out[label] = rows[np.arange(count) * len(rows) // count]
    ids = {"exemplars": dict(enumerate(memory.exemplars)), "reserved": dict(enumerate(memory.reserved))}
    return ids | {"held_out": held_out}


def describe_kept_images(results: dict[str, Any]) -> str:
    """Return the sentence that tells of the pictures in a run's folder, or "" if it holds none."""
    if not (count := results.get("kept_images")):
        return ""
    return (
        f"The run holds {count:,} pictures for `cpns add`, in images.zip. run.keep_images=false deletes them."
    )


def new_provenance(setup: Setup, start: Start, records: dict[str, FileRecords]) -> Provenance:
    """Return what this run is of. It keeps the warnings of the checkpoint that it starts from."""
    code = source_digests(asdict(setup.config))
    for other in setup.runtime.ranks.gather(code) if user_targets(asdict(setup.config)) else ():
        if modules := changed_modules(code, other):
            raise UserError(f"The nodes have different versions of {name_list(modules)}. Give all the same.")
    if start.origin and start.origin["code_digest"]:  # which may have been edited since
        code["(the run that was added to)"] = start.origin["code_digest"]
    images = images_digest(records, setup.scenario)
    return Provenance(
        cpns_version=__version__,
        images_digest=digest(start.origin["images_digest"], images) if start.origin else images,
        code_digest=digest(code) if code else "",
        code=code,
        warnings=start.checkpoint["provenance"]["warnings"] if start.checkpoint else [],
    )
