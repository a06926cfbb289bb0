"""`cpns add`: a new run that starts from a finished one, and needs none of its data."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from cpns.configs.compose import by_key, require_outside
from cpns.configs.errors import UserError
from cpns.configs.schema import Config, ScenarioSettings
from cpns.configs.stored import restore_config
from cpns.engine.memory.exemplars import StoredMemory
from cpns.engine.runtime.ranks import join_ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import Checkpoint, finished_tasks
from cpns.engine.storage.kept_images import unpack_images
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.engine.training.progress import log_time
from cpns.engine.training.run import run
from cpns.pipelines.datasets.own_images import load_folder
from cpns.pipelines.index import Dataset, ImageSet, name_some, nfc
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")
# The rest describes the model that exists, or a dataset that is no longer read.
_CHANGEABLE = (
    *("seed", "train.", "memory.", "bank.", "eval.", "runtime", "scenario.increment", "data.loader"),
    *("data.workers", "data.transparency", "data.bit_depth", "data.name", "run.log_every", "run.save_every"),
    *("run.profile_steps", "run.held_out_per_class", "run.keep_images", "run.keep_tasks", "run.name"),
    *("augment.flip", "augment.brightness", "augment.strong"),
)


def extension_config(source: Path, data: Path, out: Path, overrides: Sequence[str]) -> Config:
    """The settings of `source`, for the classes in `data`. How it was computed is left behind."""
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
    config = restore_config(finished_checkpoint(source)["config"], [*afresh, *overrides])
    if not config.data.is_own:  # a benchmark has shown the model neither kind of picture
        given = by_key(overrides)
        config.data.transparency = config.data.transparency if "data.transparency" in given else "auto"
        config.data.bit_depth = config.data.bit_depth if "data.bit_depth" in given else None
    if config.method.name == "joint":
        raise UserError("method=joint needs all the old images, which a run does not keep. Use `cpns train`.")
    config.data._target_, config.data.options = None, {}
    config.data.dataset, config.data.validation, config.run.dir = "folder", 0.0, str(out.expanduser())
    config.data.root, config.run.source = (str(path.expanduser().absolute()) for path in (data, source))
    increment = config.scenario.increment if "scenario.increment" in by_key(overrides) else None
    config.scenario = ScenarioSettings(
        increment=increment, order="native", order_seed=config.scenario.order_seed
    )
    return config


def extend(config: Config) -> dict[str, Any]:
    """Returns the results, and under `held_out` each task's number of test images."""
    with (
        StopSignals().listening(),
        extended_scenario(config) as (scenario, checkpoint),
        join_ranks(config.runtime.device) as ranks,
    ):
        results = run(config, ranks, scenario, checkpoint)
    log_time(results)
    per_class = np.bincount(scenario.test.labels)
    return results | {
        "held_out": [int(per_class[task.num_old : task.num_seen].sum()) for task in scenario.tasks]
    }


@contextmanager
def extended_scenario(config: Config) -> Iterator[tuple[Scenario, Checkpoint]]:
    """With the checkpoint that it goes on from. No increment makes one task."""
    source = RunFolder(str(config.run.source))
    checkpoint = finished_checkpoint(source.path)
    dataset = load_folder(
        Path(str(config.data.root)).expanduser().absolute(),
        min_classes=1,
        resuming=RunFolder(str(config.run.dir)).has_begun(),
    )
    new_names = _new_classes(dataset, checkpoint["classes"])
    config.scenario.increment = config.scenario.increment or len(new_names)
    with TemporaryDirectory() as scratch:
        kept = unpack_images(source.kept_images, checkpoint["classes"], Path(scratch))
        checkpoint["memory"] = _memory_of(kept)
        yield _extended_scenario(checkpoint, kept, dataset, new_names, config), checkpoint


def _new_classes(dataset: Dataset, known: list[str]) -> list[str]:
    if repeated := sorted(set(dataset.class_names) & set(map(nfc, known))):
        log.warning("Leaving out the folders of classes that the run knows already: %s", name_some(repeated))
    if len(repeated) == len(dataset.class_names):
        raise UserError(
            "The folder has no new class. To retrain a known one, use `cpns train` on all the images."
        )
    return [name for name in dataset.class_names if name not in repeated]


def _extended_scenario(
    checkpoint: Checkpoint,
    kept: dict[str, list[list[str]]],
    dataset: Dataset,
    new_names: list[str],
    config: Config,
) -> Scenario:
    """The old classes have only the images that the run kept. The new ones take the labels after theirs."""
    names, tasks = checkpoint["classes"] + new_names, finished_tasks(checkpoint)
    increment = config.scenario.increment
    if isinstance(increment, list) and sum(increment) != len(new_names):
        raise UserError(f"scenario.increment must add up to the {len(new_names)} new classes.")
    for size in increment if isinstance(increment, list) else [increment] * -(-len(new_names) // increment):
        tasks.append(Task(len(tasks), tasks[-1].num_seen, min(tasks[-1].num_seen + size, len(names))))
    new_label = {name: label for label, name in enumerate(new_names, len(checkpoint["classes"]))}
    label_of = np.array([new_label.get(name, -1) for name in dataset.class_names])

    def joined(old: list[list[str]], new: ImageSet) -> ImageSet:
        new = new.select(np.flatnonzero(label_of[new.labels] >= 0))
        assert new.paths is not None
        labels = np.concatenate([np.repeat(np.arange(len(old)), list(map(len, old))), label_of[new.labels]])
        keys = np.concatenate([*(np.arange(len(paths), dtype=np.uint64) for paths in old), new.keys()])
        return ImageSet(labels, [*(path for paths in old for path in paths), *new.paths], given_keys=keys)

    old_train = [first + second for first, second in zip(kept["exemplars"], kept["reserved"], strict=True)]
    scenario = Scenario(
        names, tasks, joined(old_train, dataset.train), joined(kept["held_out"], dataset.test)
    )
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
