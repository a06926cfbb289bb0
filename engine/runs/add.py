"""`cpns add`: a new run that starts from a finished one, and needs none of its data."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from cpns.engine.closed_form.comparison import compare_by_class
from cpns.engine.closed_form.store import StoredFeatures
from cpns.engine.memory.exemplars import StoredMemory
from cpns.engine.runs.train import run
from cpns.engine.runtime.ranks import join_ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import Checkpoint, finished_tasks, past_the_stages
from cpns.engine.storage.image_archive import unpack_images
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.engine.training.progress import log_time
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.index import ImageSet, name_list, nfc
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")
# The rest describes the model that exists, or a dataset that is no longer read.
_CHANGEABLE = (
    *("seed", "train.", "memory.", "bank.", "eval.", "runtime", "scenario.increment", "data.loader"),
    *("data.workers", "data.transparency", "data.bit_depth", "data.name", "run.log_every", "run.save_every"),
    *("run.profile_steps", "run.held_out_per_class", "run.keep_images", "run.keep_tasks", "run.name"),
    *("augment.flip", "augment.brightness", "augment.strong", "method.lam"),
)


def extension_config(
    source: Path, data: Path, out: Path, overrides: Sequence[str]
) -> tuple[Config, Checkpoint]:
    """The settings of `source`, for the classes in `data`, and its checkpoint.

    How it was computed is left behind.
    """
    for untouched in (source, data):
        require_outside(out, untouched, "--out")
    for setting in overrides:
        if not setting.startswith(_CHANGEABLE):
            raise UserError(f"cpns add cannot set {setting!r}. It can set {', '.join(_CHANGEABLE)}")
    afresh = (
        "runtime=fast",
        "data.loader=auto",
        "data.workers=null",
        "run.start_from=null",
        "run.name=null",
        "data.name=null",
    )
    checkpoint = finished_checkpoint(source)
    config = restore_config(checkpoint["config"], [*afresh, *overrides])
    if not config.data.is_user_data:  # a benchmark has shown the model neither kind of picture
        given = split_overrides(overrides)
        config.data.transparency = config.data.transparency if "data.transparency" in given else "auto"
        config.data.bit_depth = config.data.bit_depth if "data.bit_depth" in given else None
    if config.method.name == "joint":
        raise UserError("method=joint needs all the old images, which a run does not keep. Use `cpns train`.")
    config.data._target_, config.data.options = None, {}
    config.data.dataset, config.data.validation, config.run.dir = "folder", 0.0, str(out.expanduser())
    config.data.root, config.run.source = (str(path.expanduser().absolute()) for path in (data, source))
    increment = config.scenario.increment if "scenario.increment" in split_overrides(overrides) else None
    config.scenario = ScenarioSettings(
        increment=increment, order="native", order_seed=config.scenario.order_seed
    )
    return config, checkpoint


def extend(config: Config, source: Checkpoint | None = None) -> dict[str, Any]:
    """Returns the results, and under `held_out` each task's number of test images.

    The first rank of a run that keeps features also gets `by_class`, as `compare_by_class` gives it.
    """
    source, saved = source or finished_checkpoint(str(config.run.source)), deque[Checkpoint](maxlen=1)
    with (
        StopSignals().listening(),
        extended_scenario(config, source) as (scenario, inherited),
        join_ranks(config.runtime.device) as ranks,
    ):
        results = run(config, ranks, scenario, inherited, on_save=saved.append)
    log_time(results)
    per_class = scenario.counts()[1]
    if source["features"] and ranks.is_main:
        now = saved.pop() if saved else finished_checkpoint(str(config.run.dir))
        results["by_class"] = compare_by_class(source, now, dict(enumerate(range(len(source["classes"])))))
        per_class = np.array([row["held_out"] for row in results["by_class"]])
    return results | {
        "held_out": [int(per_class[task.num_old : task.num_seen].sum()) for task in scenario.tasks]
    }


@contextmanager
def extended_scenario(config: Config, source: Checkpoint) -> Iterator[tuple[Scenario, Checkpoint]]:
    """With the state that it goes on from. No increment makes one task."""
    dataset = load_folder(
        Path(str(config.data.root)).expanduser().absolute(),
        min_classes=1,
        resuming=RunFolder(str(config.run.dir)).has_begun(),
    )
    known = set(map(nfc, source["classes"]))
    new_names = [name for name in dataset.class_names if name not in known]
    config.scenario.increment = config.scenario.increment or max(1, len(new_names))
    names, tasks = source["classes"] + new_names, _tasks(source, len(new_names), config.scenario.increment)
    label_of = {nfc(name): label for label, name in enumerate(names)}
    labels = np.array([label_of[name] for name in dataset.class_names])
    train, test = (replace(images, labels=labels[images.labels]) for images in (dataset.train, dataset.test))
    scenario = Scenario(names, tasks, train, test, has_test_split=dataset.has_test_split)
    if source["features"]:
        RunFolder(str(config.run.source)).require_finished()
        yield _with_features(scenario, source, source["features"])
        return
    if repeated := [name for name in dataset.class_names if name in known]:
        log.warning("Leaving out the folders of classes that the run knows already: %s", name_list(repeated))
    if not new_names:
        raise UserError(
            "The folder has no new class. To retrain a known one, use `cpns train` on all the images."
        )
    with TemporaryDirectory() as scratch:
        kept = unpack_images(RunFolder(str(config.run.source)).kept_images, source["classes"], Path(scratch))
        yield _with_kept_images(scenario, kept), source | {"memory": _memory_of(kept)}


def _tasks(source: Checkpoint, new_classes: int, increment: int | list[int]) -> list[Task]:
    tasks, classes = finished_tasks(source), len(source["classes"]) + new_classes
    if isinstance(increment, list) and sum(increment) != new_classes:
        raise UserError(f"scenario.increment must add up to the {new_classes} new classes.")
    for size in increment if isinstance(increment, list) else [increment] * -(-new_classes // increment):
        tasks.append(Task(len(tasks), tasks[-1].num_seen, min(tasks[-1].num_seen + size, classes)))
    return tasks


def _with_features(
    scenario: Scenario, source: Checkpoint, kept: StoredFeatures
) -> tuple[Scenario, Checkpoint]:
    """A task is scored on held-out images of its own classes. Without any, the last one is taken up again."""
    old, history = len(source["classes"]), source["history"]
    scenario = replace(scenario, featured_classes=old)
    inherited = source | {"features": kept | {"inherited": len(kept["labels"])}}
    if (scenario.test.labels >= old).any():
        scenario.require_test_images()
        return scenario, inherited
    *earlier, last = scenario.tasks[: len(history)]
    return (
        replace(scenario, tasks=[*earlier, replace(last, num_seen=len(scenario.class_names))]),
        inherited | {"history": history[:-1], "progress": past_the_stages(0, history[-1])},
    )


def _with_kept_images(scenario: Scenario, kept: dict[str, list[list[str]]]) -> Scenario:
    """The old classes have only the images that the run kept."""

    def joined(old: list[list[str]], new: ImageSet) -> ImageSet:
        new = new.select(np.flatnonzero(new.labels >= len(old)))
        assert new.paths is not None
        labels = np.concatenate([np.repeat(np.arange(len(old)), list(map(len, old))), new.labels])
        keys = np.concatenate([*(np.arange(len(paths), dtype=np.uint64) for paths in old), new.keys()])
        return ImageSet(labels, [*(path for paths in old for path in paths), *new.paths], given_keys=keys)

    old_train = [first + second for first, second in zip(kept["exemplars"], kept["reserved"], strict=True)]
    train, test = joined(old_train, scenario.train), joined(kept["held_out"], scenario.test)
    scenario = replace(scenario, train=train, test=test, unpacked_classes=len(old_train))
    scenario.require_test_images()
    return scenario


def _memory_of(kept: dict[str, list[list[str]]]) -> StoredMemory:
    """An old class's images are its exemplars in their order, then those that were reserved."""
    sizes = [
        (len(first), len(second)) for first, second in zip(kept["exemplars"], kept["reserved"], strict=True)
    ]
    return StoredMemory(
        exemplars=[torch.arange(exemplars) for exemplars, _ in sizes],
        reserved=[exemplars + torch.arange(reserved) for exemplars, reserved in sizes],
    )
