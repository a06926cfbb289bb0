"""`cpns eval`: scores a stored model, on its run's test images or on others."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.configs.overrides import split_overrides
from cpns.configs.schema import Config
from cpns.configs.stored import restore_config, stored_settings
from cpns.configs.targets import CODE_SECTIONS, MODEL_SECTIONS
from cpns.configs.user_code import code_digests
from cpns.engine.closed_form.store import FeatureStore
from cpns.engine.evaluation.evaluator import Evaluator
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.evaluation.metrics import top_percent
from cpns.engine.inference.trained import rebuild_method
from cpns.engine.methods.build import regrow
from cpns.engine.runs.add import scenario_of_run
from cpns.engine.runs.changes import READING, changed_settings, describe_changes, require_changeable
from cpns.engine.runs.data import require_listed_files
from cpns.engine.runs.learnt import were_learnt
from cpns.engine.runs.setup import Setup, set_up
from cpns.engine.runs.start import Start, changed_code
from cpns.engine.runtime.ranks import Ranks, choose_device
from cpns.engine.storage.checkpoint import Checkpoint, finished_tasks
from cpns.engine.storage.fingerprint import read_fingerprint
from cpns.engine.storage.names import CONFIG
from cpns.engine.storage.results import evaluated_on
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.decode import UnreadableImages
from cpns.pipelines.index import name_list, nfc
from cpns.pipelines.scan import unreadable_files
from cpns.pipelines.scenario import Scenario

# The run's values for these suit the machine that trained, and change nothing but rounding.
_RUNTIME = {"runtime.device": "auto", "runtime.compile": "false", "runtime.cuda_graph": "false"}
_RUNTIME |= {"runtime.kernels": "auto", "runtime.optimizer": "fused", "runtime.sync_batchnorm": "false"}


def evaluate(
    run: Path, data: Path | None, task: int | None, rule: str | None, settings: Sequence[str]
) -> dict[str, Any]:
    """Return the figures of the model after `task` on the images in `data`, or on the run's test images."""
    checkpoint, given = finished_checkpoint(run, task), split_overrides(settings)
    config = _settings(run, checkpoint, settings, on_other_images=bool(data))
    if rule and rule not in (rules := checkpoint["history"][-1]["scores"]):
        raise UserError(f"This run has no rule {rule}. It has {', '.join(rules)}.")
    about: dict[str, Any] = {"evaluated_on": evaluated_on(checkpoint), "unknown": {}, "learnt": 0}
    with ExitStack() as stack:
        if checkpoint["features"] and not data:
            if given.keys() & {"data.root", "run.source"}:
                _require_images_of_features(run, checkpoint, config, stack)
            method = rebuild_method(checkpoint, config)
            head, labels = FeatureStore(checkpoint["features"]).held_out_logits(method)
            logits = {"head": head}
        else:
            if data:
                scenario, about = _given_images(data, run, checkpoint, config)
            else:
                scenario = _images_of_run(run, checkpoint, config, stack)
            ranks = Ranks(choose_device(config.runtime.device))
            start = Start("resumed", checkpoint, scenario=scenario)
            setup = set_up(config, ranks, start, any_size=bool(data))
            method, (logits, labels) = setup.method, _logits(setup, checkpoint, stack)
    figures = _figures(logits[rule := rule or method.rule].cpu(), labels.cpu(), checkpoint["classes"])
    return {"task": len(checkpoint["history"]), "rule": rule, **figures, **about}


def _settings(run: Path, checkpoint: Checkpoint, settings: Sequence[str], on_other_images: bool) -> Config:
    """Return the checkpoint's settings. Refuse a `config.yaml`, a setting or code that contradicts them."""
    given = split_overrides(settings)
    require_changeable("eval", given)
    if not on_other_images and (keys := given.keys() & READING.keys()):
        raise UserError(f"{min(keys)} cannot change for the run's own images. Name a folder to score it on.")
    local = RunFolder(run).read_config_file() or checkpoint["config"]
    changes = changed_settings(stored_settings(checkpoint["config"]), stored_settings(local))
    if changes := {key: values for key, values in changes.items() if key not in _RUNTIME}:
        raise UserError(
            f"{run / CONFIG} contradicts the run's checkpoint: {describe_changes(changes)}. Undo that edit."
        )
    defaults = [f"{key}={value}" for key, value in (_RUNTIME | (READING if on_other_images else {})).items()]
    lists_data = not on_other_images and (not checkpoint["features"] or "data.root" in given)
    sections = CODE_SECTIONS if lists_data else MODEL_SECTIONS
    config = restore_config(checkpoint["config"], [*defaults, *settings], builds=sections)
    if change := changed_code(checkpoint, code_digests(asdict(config), sections)):
        raise UserError(
            f"The run in {run} was trained with other code: {change}. Undo that edit to score it."
        )
    return config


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
    try:
        return scenario_of_run(run, checkpoint, config, stack)
    except UserError as error:
        if not checkpoint["edited"]:
            error.add_note("Those are the run's own images. If they have moved, set data.root.")
        error.add_note("Name a folder to score it on other images, as in `cpns eval RUN FOLDER`.")
        raise


def _require_images_of_features(run: Path, checkpoint: Checkpoint, config: Config, stack: ExitStack) -> None:
    """Refuse to give the score of stored features as that of any images but theirs."""
    if read_fingerprint(run) is None:
        raise UserError(
            "This run is scored on its stored features, and reads no data.root. "
            "Name a folder to score it on other images, as in `cpns eval RUN FOLDER`."
        )
    _images_of_run(run, checkpoint, config, stack)


def _given_images(
    data: Path, run: Path, checkpoint: Checkpoint, config: Config
) -> tuple[Scenario, dict[str, Any]]:
    """Return a scenario of the images in `data`, and how many were left out as unknown or as learnt."""
    dataset = load_folder(data.absolute(), min_classes=1, hold_out=False, settings=config.data)
    require_listed_files(dataset, data)
    known = checkpoint["classes"]
    label_of = {nfc(name): label for label, name in enumerate(known)}
    labels = np.array([label_of.get(name, -1) for name in dataset.class_names])[dataset.test.labels]
    unknown = Counter(dataset.class_names[label] for label in dataset.test.labels[labels < 0])
    if unknown.total() == len(labels):
        raise UserError(
            f"The model knows none of the classes in {data} ({name_list(list(unknown))}). "
            f"It has {name_list(known)}."
        )
    images = replace(dataset.test, labels=labels).select(np.flatnonzero(labels >= 0))
    images, learnt = images.partition(were_learnt(images, run, checkpoint))
    if not len(images):
        raise UserError(
            f"The run has learnt all {len(learnt):,} of these images, so a score on them would say nothing "
            f"of new ones. Name other images, or see its own score with `cpns eval {run}`."
        )
    about = {"evaluated_on": "given", "unknown": dict(unknown), "learnt": len(learnt)}
    return Scenario(known, finished_tasks(checkpoint), images, images), about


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
