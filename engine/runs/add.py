"""`cpns add`: trains a new run that starts from a finished one, and needs none of its data."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from cpns.configs.compose import require_outside
from cpns.configs.errors import UserError
from cpns.configs.overrides import split_overrides
from cpns.configs.schema import Config, ScenarioSettings
from cpns.configs.stored import restore_config
from cpns.configs.targets import MODEL_SECTIONS
from cpns.engine.closed_form.comparison import compare_by_class
from cpns.engine.closed_form.store import StoredFeatures
from cpns.engine.memory.exemplars import StoredMemory
from cpns.engine.runs.changes import require_changeable
from cpns.engine.runs.start import Start
from cpns.engine.runs.train import require_same_settings, run
from cpns.engine.runtime.ranks import join_ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import Checkpoint, after_the_stages, finished_tasks
from cpns.engine.storage.image_archive import unpack_images
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.engine.training.progress import log_time
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.index import ImageSet, name_list, nfc
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")


def add(source: Path, data: Path, out: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Learn the images in `data` on top of the run `source`, as a new run in `out`."""
    for untouched in (source, data):
        require_outside(out, untouched, "--out")
    require_changeable("add", split_overrides(overrides))
    checkpoint = finished_checkpoint(source)
    config = _added_config(checkpoint, overrides)
    config.run.dir = str(out.expanduser())
    config.data.root, config.run.source = (str(path.expanduser().absolute()) for path in (data, source))
    return run_added(config, checkpoint)


def _added_config(source: Checkpoint, overrides: Sequence[str]) -> Config:
    """Return the source's settings for a folder of new classes, without how its machine computed."""
    defaults = ["runtime=fast", "data.loader=auto", "data.workers=null", "data.name=null", "run.name=null"]
    config = restore_config(
        source["config"], [*defaults, "run.start_from=null", *overrides], builds=MODEL_SECTIONS
    )
    given = split_overrides(overrides)
    if not config.data.is_user_data:  # a benchmark has shown the model neither kind of picture
        config.data.transparency = config.data.transparency if "data.transparency" in given else "auto"
        config.data.bit_depth = config.data.bit_depth if "data.bit_depth" in given else None
    if config.method.name == "joint":
        raise UserError("method=joint needs all the old images, which a run does not keep. Use `cpns train`.")
    config.data._target_, config.data.options = None, {}
    config.data.dataset, config.data.validation = "folder", 0.0
    increment = config.scenario.increment if "scenario.increment" in given else None
    config.scenario = ScenarioSettings(
        increment=increment, order="native", order_seed=config.scenario.order_seed
    )
    return config


def run_added(config: Config, source: Checkpoint) -> dict[str, Any]:
    """Train or resume an added run. Return its results, and under `held_out` each task's test images.

    The first rank of a closed-form run also gets `by_class`, as `compare_by_class` gives it.
    """
    saved = deque[Checkpoint](maxlen=1)  # which spares reading a large file again
    with StopSignals().listening(), ExitStack() as stack:
        scenario, state = extend_scenario(config, source, stack)
        ranks = stack.enter_context(join_ranks(config.runtime.device))
        require_same_settings(config, ranks)
        start = Start("added", state, len(state["history"]), scenario, source["provenance"])
        results = run(config, ranks, start, saved.append)
    log_time(results)
    per_class = scenario.counts()[1]
    if source["features"] and ranks.is_main:
        now = saved.pop() if saved else finished_checkpoint(str(config.run.dir))
        results["by_class"] = compare_by_class(source, now, range(len(source["classes"])))
        per_class = np.array([row["held_out"] for row in results["by_class"]])
    results["held_out"] = [int(per_class[task.num_old : task.num_seen].sum()) for task in scenario.tasks]
    return results


def extend_scenario(config: Config, source: Checkpoint, stack: ExitStack) -> tuple[Scenario, Checkpoint]:
    """Return the source's scenario extended by the new classes, and the state to go on from.

    Without `scenario.increment` the new classes form one task. Old images are unpacked until `stack` closes.
    """
    root = Path(str(config.data.root)).expanduser().absolute()
    source_folder = RunFolder(str(config.run.source))
    dataset = load_folder(root, min_classes=1, resuming=RunFolder(str(config.run.dir)).has_checkpoints())
    known = set(map(nfc, source["classes"]))
    new_names = [name for name in dataset.class_names if name not in known]
    config.scenario.increment = config.scenario.increment or max(1, len(new_names))
    names, tasks = source["classes"] + new_names, _tasks(source, len(new_names), config.scenario.increment)
    label_of = {nfc(name): label for label, name in enumerate(names)}
    labels = np.array([label_of[name] for name in dataset.class_names])
    train, test = (replace(images, labels=labels[images.labels]) for images in (dataset.train, dataset.test))
    scenario = Scenario(names, tasks, train, test, has_test_split=dataset.has_test_split)
    if source["features"]:
        source_folder.require_finished()
        return _with_features(scenario, source, source["features"])
    if repeated := [name for name in dataset.class_names if name in known]:
        log.warning("Leaving out the folders of classes that the run knows already: %s", name_list(repeated))
    if not new_names:
        raise UserError(
            "The folder has no new class. To retrain a known one, use `cpns train` on all the images."
        )
    scratch = Path(stack.enter_context(TemporaryDirectory()))
    files = unpack_images(source_folder.image_archive, source["classes"], scratch)
    return _with_old_images(scenario, files), source | {"memory": _memory_of(files)}


def _tasks(source: Checkpoint, new_classes: int, increment: int | list[int]) -> list[Task]:
    tasks, classes = finished_tasks(source), len(source["classes"]) + new_classes
    if isinstance(increment, list) and sum(increment) != new_classes:
        raise UserError(f"scenario.increment must add up to the {new_classes} new classes.")
    for size in increment if isinstance(increment, list) else [increment] * -(-new_classes // increment):
        tasks.append(Task(len(tasks), tasks[-1].num_seen, min(tasks[-1].num_seen + size, classes)))
    return tasks


def _with_features(
    scenario: Scenario, source: Checkpoint, features: StoredFeatures
) -> tuple[Scenario, Checkpoint]:
    """Go on from stored features. Without a held-out image of a new class, the last task is reopened."""
    old, history = len(source["classes"]), source["history"]
    scenario = replace(scenario, featured_classes=old)
    inherited = source | {"features": features | {"inherited": len(features["labels"])}}
    if (scenario.test.labels >= old).any():
        scenario.require_test_images()
        return scenario, inherited
    *earlier, last = scenario.tasks[: len(history)]
    return (
        replace(scenario, tasks=[*earlier, replace(last, num_seen=len(scenario.class_names))]),
        inherited | {"history": history[:-1], "progress": after_the_stages(history[-1])},
    )


def _with_old_images(scenario: Scenario, files: dict[str, list[list[str]]]) -> Scenario:
    """Return the scenario with the source's archived images as all that the old classes have."""

    def joined(old: list[list[str]], new: ImageSet) -> ImageSet:
        new = new.select(np.flatnonzero(new.labels >= len(old)))
        assert new.paths is not None
        labels = np.concatenate([np.repeat(np.arange(len(old)), list(map(len, old))), new.labels])
        keys = np.concatenate([*(np.arange(len(paths), dtype=np.uint64) for paths in old), new.keys()])
        return ImageSet(labels, [*(path for paths in old for path in paths), *new.paths], given_keys=keys)

    old_train = [first + second for first, second in zip(files["exemplars"], files["reserved"], strict=True)]
    train, test = joined(old_train, scenario.train), joined(files["held_out"], scenario.test)
    scenario = replace(scenario, train=train, test=test, unpacked_classes=len(old_train))
    scenario.require_test_images()
    return scenario


def _memory_of(files: dict[str, list[list[str]]]) -> StoredMemory:
    """Return the memory in that scenario, where a class has its exemplars and then its reserved images."""
    sizes = [
        (len(first), len(second)) for first, second in zip(files["exemplars"], files["reserved"], strict=True)
    ]
    return StoredMemory(
        exemplars=[torch.arange(exemplars) for exemplars, _ in sizes],
        reserved=[exemplars + torch.arange(reserved) for exemplars, reserved in sizes],
    )
