"""`cpns eval`: scores a stored model, on its run's test images or on others."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.overrides import split_overrides
from cpns.configs.schema import Config
from cpns.configs.stored import restore_config
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.evaluator import Evaluator
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.evaluation.metrics import top_percent
from cpns.engine.inference.trained import rebuild_method
from cpns.engine.methods.build import regrow
from cpns.engine.runs.add import extend_scenario
from cpns.engine.runs.changes import require_changeable
from cpns.engine.runs.data import make_scenario
from cpns.engine.runs.images import compare_images, restore_split
from cpns.engine.runs.setup import Setup, set_up
from cpns.engine.runs.start import Start, require_known_origin
from cpns.engine.runtime.ranks import Ranks, choose_device
from cpns.engine.storage.checkpoint import Checkpoint, finished_tasks
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.decode import UnreadableImages
from cpns.pipelines.index import name_list, nfc
from cpns.pipelines.scan import scan_images, unreadable_files
from cpns.pipelines.scenario import Scenario

# The run's values for these suit the machine that trained, and change nothing but rounding.
_RUNTIME = {"runtime.device": "auto", "runtime.compile": "false", "runtime.cuda_graph": "false"}
_RUNTIME |= {"runtime.kernels": "auto", "runtime.optimizer": "fused", "runtime.sync_batchnorm": "false"}


def evaluate(
    run: Path, data: Path | None, task: int | None, rule: str | None, settings: Sequence[str]
) -> dict[str, Any]:
    """Return the figures of the model after `task` on the images in `data`, or on the run's test images."""
    require_changeable("eval", split_overrides(settings))
    checkpoint = finished_checkpoint(run, task)
    defaults = [f"{key}={value}" for key, value in _RUNTIME.items()]
    config = restore_config(RunFolder(run).read_config(), [*defaults, *settings])
    if rule and rule not in (rules := checkpoint["history"][-1]["scores"]):
        raise UserError(f"This run has no rule {rule}. It has {', '.join(rules)}.")
    unknown: dict[str, int] = {}
    if checkpoint["features"] and not data:
        method = rebuild_method(checkpoint, config)
        head, labels = FeatureStore(checkpoint["features"]).held_out_logits(method)
        logits = {"head": head}
    else:
        with ExitStack() as stack:
            if data:
                scenario, unknown = _given_images(data, checkpoint)
            else:
                scenario = _images_of_run(run, checkpoint, config, stack)
            ranks = Ranks(choose_device(config.runtime.device))
            start = Start("resumed", checkpoint, scenario=scenario)
            setup = set_up(config, ranks, start, any_size=bool(data))
            method, (logits, labels) = setup.method, _logits(setup, checkpoint, stack)
    figures = _figures(logits[rule := rule or method.rule].cpu(), labels.cpu(), checkpoint["classes"])
    return {"task": len(checkpoint["history"]), "rule": rule, **figures, "unknown": unknown}


def _logits(setup: Setup, checkpoint: Checkpoint, stack: ExitStack) -> tuple[dict[str, Tensor], Tensor]:
    """Load the checkpoint's weights, and return each rule's logits for the test images, and their labels."""
    config, scenario, tasks = setup.config, setup.scenario, finished_tasks(checkpoint)
    regrow(setup.method, tasks, config.seed)
    setup.method.load_state_dict(checkpoint["model"])
    setup.runtime.place(setup.method.eval())
    try:
        read = FeatureReader(setup.open_loader(scenario.test, stack), setup.runtime, config.eval.batch_size)
        return Evaluator(setup.method, scenario, read).logits(tasks[-1], checkpoint["prototypes"])
    except UnreadableImages as met:
        others = unreadable_files(replace(scenario, train=scenario.test.select([])))
        raise UnreadableImages(met.causes | others) from None


def _images_of_run(run: Path, checkpoint: Checkpoint, config: Config, stack: ExitStack) -> Scenario:
    """Return the scenario that the run trained on, after checking that its images are unchanged."""
    try:
        require_known_origin(run, checkpoint, config)
    except UserError as error:
        error.add_note("Name a folder to score it on.")
        raise
    try:
        if config.run.source:
            scenario, _ = extend_scenario(config, finished_checkpoint(config.run.source), stack)
        else:
            scenario = make_scenario(config)
        if scenario.class_names[: len(checkpoint["classes"])] != checkpoint["classes"]:
            raise UserError(f"{config.data.root} now has other classes than the run learnt.")
        scan = scan_images(scenario, config.data.is_user_data)
        return restore_split(scenario, compare_images(run, scenario, scan, checkpoint)[0])
    except UserError as error:
        error.add_note("Those are the run's own images. If they have moved, set data.root. Or name others.")
        raise


def _given_images(data: Path, checkpoint: Checkpoint) -> tuple[Scenario, dict[str, int]]:
    """Return a scenario of the images in `data`, and the image counts of classes that the model lacks."""
    dataset, known = load_folder(data.absolute(), min_classes=1, hold_out=False), checkpoint["classes"]
    label_of = {nfc(name): label for label, name in enumerate(known)}
    labels = np.array([label_of.get(name, -1) for name in dataset.class_names])[dataset.test.labels]
    unknown = Counter(dataset.class_names[label] for label in dataset.test.labels[labels < 0])
    if unknown.total() == len(labels):
        raise UserError(
            f"The model knows none of the classes in {data} ({name_list(list(unknown))}). "
            f"It has {name_list(known)}."
        )
    images = replace(dataset.test, labels=labels).select(np.flatnonzero(labels >= 0))
    return Scenario(known, finished_tasks(checkpoint), images, images), dict(unknown)


def _figures(logits: Tensor, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    cells = labels * len(classes) + logits.argmax(1)
    confusion = torch.bincount(cells, minlength=len(classes) ** 2).view(len(classes), -1).tolist()
    return {
        "images": len(labels),
        "accuracy": top_percent(logits, labels, 1),
        "top5": top_percent(logits, labels, 5),
        "per_class": {
            name: 100 * row[label] / sum(row)
            for label, (name, row) in enumerate(zip(classes, confusion, strict=True))
            if any(row)
        },
        "classes": classes,
        "confusion": confusion,
    }
