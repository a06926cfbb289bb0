"""`cpns add`: trains a new run that starts from a finished one, and from a few of its images."""

import logging
import os
from collections import Counter, deque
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
from cpns.configs.provenance import digest
from cpns.configs.schema import Config, ScenarioSettings
from cpns.configs.stored import restore_config
from cpns.configs.targets import MODEL_SECTIONS
from cpns.configs.warning_log import collecting_warnings
from cpns.engine.closed_form.aliases import classes_to_add
from cpns.engine.closed_form.comparison import compare_by_class
from cpns.engine.closed_form.listing import paths_after_add
from cpns.engine.closed_form.store import StoredFeatures
from cpns.engine.memory.exemplars import StoredMemory
from cpns.engine.runs.changes import READING, require_changeable
from cpns.engine.runs.data import convert_for_model, make_scenario, require_listed_files
from cpns.engine.runs.images import compare_images, restore_split
from cpns.engine.runs.learnt import learnt_digests, were_given
from cpns.engine.runs.record import images_for_add
from cpns.engine.runs.start import Start, require_known_origin, require_source_of
from cpns.engine.runs.train import require_same_settings, run
from cpns.engine.runtime.ranks import join_ranks
from cpns.engine.runtime.stopping import StopSignals
from cpns.engine.storage.checkpoint import Checkpoint, after_the_stages, finished_tasks
from cpns.engine.storage.image_archive import unpack_images, write_images
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.engine.training.progress import log_time
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.datasets.names import require_distinct
from cpns.pipelines.index import ImageSet, name_list, nfc
from cpns.pipelines.scan import scan_images
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")


def add(source: Path, data: Path, out: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Learn the images in `data` on top of the run `source`, as a new run in `out`."""
    for untouched in (source, data):
        require_outside(out, untouched, "--out")
    require_changeable("add", split_overrides(overrides))
    checkpoint = finished_checkpoint(source)
    config = _added_config(checkpoint, overrides)
    config.run.dir, config.data.root, config.run.source = (
        str(out),
        str(data.absolute()),
        str(source.absolute()),
    )
    if "run.keep_images" not in split_overrides(overrides):
        config.run.keep_images = _chose_to_keep_images(source, checkpoint) or None
    begun = RunFolder(out).read_config_file()
    if begun and config.data.layout == "auto" and begun["data"].get("layout", "legacy") == "legacy":
        config.data.layout = "legacy"  # an earlier release has listed these images
    return run_added(config, checkpoint)


def _chose_to_keep_images(run: Path, checkpoint: Checkpoint) -> bool:
    """Return whether a run keeps pictures by its preset or on request. Earlier releases always kept them."""
    is_earlier = checkpoint["provenance"]["code_digest"] is None
    is_unasked = is_earlier and checkpoint["config"]["data"]["dataset"] != "folder"
    return RunFolder(run).image_archive.exists() and not is_unasked


def _added_config(source: Checkpoint, overrides: Sequence[str]) -> Config:
    """Return the source's settings for a folder of new classes, without how its machine computed."""
    defaults = ["runtime=fast", "data.loader=auto", "data.workers=null", "data.name=null", "run.name=null"]
    defaults += [f"{key}={value}" for key, value in READING.items()]
    config = restore_config(
        source["config"], [*defaults, "run.start_from=null", *overrides], builds=MODEL_SECTIONS
    )
    given = split_overrides(overrides)
    if not config.data.is_user_data:  # a benchmark has shown the model neither kind of picture
        config.data.transparency = config.data.transparency if "data.transparency" in given else "auto"
        config.data.bit_depth = config.data.bit_depth if "data.bit_depth" in given else None
        config.augment.flip = config.augment.flip and "augment.flip" in given  # arrows have a direction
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
        with collecting_warnings() as logged:
            scenario, state = extend_scenario(config, source, stack, will_learn=True)
        config.warnings += tuple(logged)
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


def extend_scenario(
    config: Config, source: Checkpoint, stack: ExitStack, will_learn: bool = False
) -> tuple[Scenario, Checkpoint]:
    """Return the source's scenario extended by the new classes, and the state to go on from.

    Without `scenario.increment` the new classes form one task. Old images are unpacked until `stack` closes.
    """
    root = Path(os.path.expanduser(str(config.data.root))).absolute()
    source_folder = RunFolder(str(config.run.source))
    source_folder.require_finished()
    resuming = RunFolder(str(config.run.dir)).has_checkpoints()
    dataset = load_folder(root, min_classes=1, resuming=resuming, settings=config.data)
    if not resuming:
        require_listed_files(dataset, root)
    known, classes = set(map(nfc, source["classes"])), dataset.class_names
    if features := source["features"]:
        classes, aliases = classes_to_add(classes, features["aliases"])
        paths = paths_after_add(features["paths"], source["config"]["data"]["root"], root)
        features = features | {"aliases": aliases, "paths": paths}
    new_names = [name for name in classes if name not in known]
    if config.data.layout != "legacy":  # the source's own classes may be alike, as an earlier release allowed
        spellings = {" ".join(name.casefold().split()): name for name in known}
        require_distinct([*spellings.values(), *new_names], f"{root}, with the run,")
    config.scenario.increment = config.scenario.increment or max(1, len(new_names))
    names, tasks = source["classes"] + new_names, _tasks(source, len(new_names), config.scenario.increment)
    label_of = {nfc(name): label for label, name in enumerate(names)}
    labels = np.array([label_of[name] for name in classes])
    train, test = (replace(images, labels=labels[images.labels]) for images in (dataset.train, dataset.test))
    scenario = Scenario(
        names, tasks, train, test, has_test_split=dataset.has_test_split, test_name=dataset.test_name
    )
    if features:
        return _with_features(scenario, source, features)
    if not new_names:
        raise UserError(
            "The folder has no new class. To retrain a known one, use `cpns train` on all the images."
        )
    if will_learn:
        _refuse_more_photos(scenario, source_folder.path, source, config)
    files = _old_images(source_folder, source, stack)
    learnt = learnt_digests(source_folder.path, source)
    return _with_old_images(scenario, files), source | {"memory": _memory_of(files), "learnt_digests": learnt}


def _refuse_more_photos(scenario: Scenario, run: Path, source: Checkpoint, config: Config) -> None:
    """Refuse new images of a trained network's classes. Those that it was given before may stay there."""
    unseen = Counter[str]()
    for images in scenario.splits.values():
        old = images.select(np.flatnonzero(images.labels < len(source["classes"])))
        unseen.update(source["classes"][label] for label in old.labels[~were_given(old, run)])
    listed = name_list([f"{name} ({count:,})" for name, count in unseen.items()])
    if unseen and config.data.layout == "legacy":
        log.warning("The release that began this run left out the new images of known classes: %s.", listed)
    elif unseen:
        raise UserError(
            f"There are new images of classes that the run knows: {listed}. A trained network learns only "
            "new classes. Take those out, or train on all the images. A run of +exp=photos can learn them."
        )


def _old_images(folder: RunFolder, source: Checkpoint, stack: ExitStack) -> dict[str, list[list[str]]]:
    """Unpack the source's exemplars and test images, from its archive or else from its data."""
    scratch, archive = Path(stack.enter_context(TemporaryDirectory())), folder.image_archive
    if not archive.exists():
        try:
            config = restore_config(source["config"], builds=["data"])
            scenario = scenario_of_run(folder.path, source, config, stack)
        except UserError as error:
            error.add_note(
                f"{folder.path} keeps no pictures, so `cpns add` reads the exemplars from its data. "
                "If that has moved, first run `cpns resume RUN data.root=NEW`. "
                "A run with run.keep_images=true needs no old data."
            )
            raise
        if len(scenario.class_names) > len(source["classes"]):
            raise UserError(f"The run in {folder.path} has not finished. `cpns resume` goes on with it.")
        # Through an archive, so that the result is the same as if the run had kept one.
        scenario, archive = convert_for_model(scenario, config), scratch / archive.name
        write_images(archive, scenario, images_for_add(source, scenario, config), config)
    return unpack_images(archive, source["classes"], scratch)


def scenario_of_run(run: Path, checkpoint: Checkpoint, config: Config, stack: ExitStack) -> Scenario:
    """Return the scenario that a run trained on, after checking that its images are unchanged."""
    require_known_origin(run, checkpoint, config)
    config.run.dir = str(run)
    if config.run.source:
        require_source_of(run, checkpoint, source := finished_checkpoint(config.run.source))
        scenario, _ = extend_scenario(config, source, stack)
    elif config.data.dataset == "folder" and not config.data.root:
        raise UserError(f"{run} has no config.yaml, which says where its images are.")
    else:
        scenario = make_scenario(config)
    if scenario.class_names[: len(checkpoint["classes"])] != checkpoint["classes"]:
        raise UserError(f"{config.data.root} now has other classes than the run learnt.")
    scan = scan_images(scenario, config.data.is_user_data)
    return restore_split(scenario, compare_images(run, scenario, scan, checkpoint)[0])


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
    origin = digest(features["labels"].tolist(), features["digests"].tolist())
    inherited = source | {"features": features | {"origin": origin}}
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
