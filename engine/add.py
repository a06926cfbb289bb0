"""`cpns add`: a new run that starts from a finished one, and needs none of its data."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import torch
from PIL import Image

from cpns.configs.schema import Config
from cpns.engine.assembly import make_policy
from cpns.engine.checkpoint import Checkpoint, finished_tasks
from cpns.engine.cli import exit_status
from cpns.engine.exemplars import StoredMemory
from cpns.engine.kept_images import unpack_images
from cpns.engine.progress import log_time
from cpns.engine.ranks import join_ranks
from cpns.engine.run import run
from cpns.engine.run_folder import RunFolder
from cpns.engine.settings import require_outside, restore_config
from cpns.engine.trained import finished_checkpoint
from cpns.pipelines.decode import load_picture
from cpns.pipelines.errors import UserError
from cpns.pipelines.folders import name_some
from cpns.pipelines.index import Dataset, ImageSet, composed
from cpns.pipelines.own_images import load_folder
from cpns.pipelines.pillow_views import central_crop
from cpns.pipelines.scenario import Scenario, Task

log = logging.getLogger("cpns")
# The rest describes the model that exists, or a dataset that is no longer read.
_CHANGEABLE = (
    *("seed", "train.", "memory.", "bank.", "eval.", "runtime", "scenario.increment", "data.loader"),
    *("data.workers", "run.log_every", "run.save_every", "run.profile_steps", "run.held_out_per_class"),
    *("run.keep_images", "augment.flip", "augment.brightness", "augment.strong"),
)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="cpns add", description="Learn more classes from a finished run.")
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument(
        "--data", required=True, type=Path, metavar="FOLDER", help="a subfolder for each class"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="NEW_RUN")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for `cpns train`")
    options = parser.parse_intermixed_args(arguments)
    source, out = RunFolder(options.run), RunFolder(options.out)
    for untouched in (source.path, options.data):
        require_outside(out.path, untouched, "--out")
    for setting in options.settings:
        if not setting.startswith(_CHANGEABLE):
            raise UserError(f"cpns add cannot set {setting!r}. It can set {', '.join(_CHANGEABLE)}")
    checkpoint = finished_checkpoint(source.path)
    config = restore_config(checkpoint["config"], options.settings)
    folder = options.data.expanduser().absolute()
    config.data.dataset, config.data.root, config.run.dir = "folder", str(folder), str(out.path)
    config.data.validation, config.scenario.base, config.scenario.max_tasks = 0, None, None
    dataset = load_folder(folder, min_classes=1)
    new_names = _new_classes(dataset, checkpoint["classes"])
    if not any(setting.startswith("scenario.increment=") for setting in options.settings):
        config.scenario.increment = len(new_names)

    with TemporaryDirectory() as scratch, join_ranks(config.runtime.device) as ranks:
        kept = unpack_images(source.kept_images, checkpoint["classes"], Path(scratch))
        if config.augment.crop == "pad":
            train, test = (_fitted(split, config, scratch) for split in (dataset.train, dataset.test))
            dataset = Dataset(dataset.class_names, train, test)
        scenario = _extended_scenario(checkpoint, kept, dataset, new_names, config)
        checkpoint["memory"] = _memory_of(kept)
        results = run(config, ranks, scenario, checkpoint)
    log_time(results)
    if ranks.is_main:
        _print_accuracy(results, scenario)
        print(f"The new run is in {out.path}")


def _new_classes(dataset: Dataset, known: list[str]) -> list[str]:
    if repeated := sorted(set(dataset.class_names) & set(map(composed, known))):
        log.warning("Leaving out the folders of classes that the run knows already: %s", name_some(repeated))
    if len(repeated) == len(dataset.class_names):
        raise UserError(
            "The folder has no new class. To retrain a known one, use `cpns train` on all the images."
        )
    return [name for name in dataset.class_names if name not in repeated]


def _fitted(images: ImageSet, config: Config, scratch: str) -> ImageSet:
    """For a model of small images of one size: copies that are cut down to it, as `predict` cuts them."""
    folder, policy = mkdtemp(dir=scratch), make_policy(config)
    paths = [os.path.join(folder, f"{row}.png") for row in range(len(images))]
    for row, path in enumerate(paths):
        Image.fromarray(np.asarray(central_crop(load_picture(images, row), policy))).save(path)
    return ImageSet(images.labels, paths)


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
        return ImageSet(labels, [*(path for paths in old for path in paths), *new.paths], honour_exif=True)

    old_train = [first + second for first, second in zip(kept["exemplars"], kept["reserved"], strict=True)]
    scenario = Scenario(
        names, tasks, joined(old_train, dataset.train), joined(kept["held_out"], dataset.test)
    )
    for task in tasks:
        if not ((scenario.test.labels >= task.num_old) & (scenario.test.labels < task.num_seen)).any():
            lacking = name_some(names[task.num_old : task.num_seen])
            raise UserError(f"No image is left to test {lacking} on. A class needs 2 images or more.")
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


def _print_accuracy(results: dict[str, Any], scenario: Scenario) -> None:
    inherited, per_class = results["inherited_tasks"], np.bincount(scenario.test.labels)
    images = np.array([per_class[task.num_old : task.num_seen].sum() for task in scenario.tasks])
    accuracy, classes = np.array(results["matrix"][-1]), np.array(results["task_sizes"])
    for name, part in (("Old", slice(inherited)), ("New", slice(inherited, None))):
        percent = np.average(accuracy[part], weights=images[part])
        print(
            f"{name} classes ({classes[part].sum()}): {percent:.1f} % of {images[part].sum()} held-out images"
        )


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
