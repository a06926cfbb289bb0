"""A stored model's scores, computed as its run computed them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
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
from cpns.engine.evaluation.evaluator import Evaluator, read_in_parts
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.evaluation.metrics import top_percent
from cpns.engine.inference.trained import rebuild_method
from cpns.engine.runs.add import extended_scenario
from cpns.engine.runs.data import as_the_model_reads, make_scenario, open_checked_loader
from cpns.engine.runs.images import compare, restore_split
from cpns.engine.runs.record import edited_run_error
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.runtime.ranks import Ranks, choose_device
from cpns.engine.storage.checkpoint import Checkpoint, finished_tasks
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.pipelines.augment.policy import make_policy
from cpns.pipelines.datasets.image_folder import load_folder
from cpns.pipelines.decode import UnreadableImages
from cpns.pipelines.index import name_list, nfc
from cpns.pipelines.loaders.choice import choose_loader
from cpns.pipelines.scan import scan_images, unreadable_files
from cpns.pipelines.scenario import Scenario

_CHANGEABLE = ("runtime", "eval.batch_size", "data.root", "data.loader", "data.workers", "run.source")
# They suit the machine that trained, and change nothing but rounding.
_AFRESH = {"runtime.device": "auto", "runtime.compile": "false", "runtime.cuda_graph": "false"}
_AFRESH |= {"runtime.kernels": "auto", "runtime.optimizer": "fused", "runtime.sync_batchnorm": "false"}


def evaluate(
    run: Path, data: Path | None, task: int | None, rule: str | None, settings: Sequence[str]
) -> dict[str, Any]:
    for key in (key for key in split_overrides(settings) if not key.startswith(_CHANGEABLE)):
        raise UserError(f"cpns eval cannot set {key}. It can set {', '.join(_CHANGEABLE)}.")
    checkpoint = finished_checkpoint(run, task)
    afresh = [f"{key}={value}" for key, value in _AFRESH.items()]
    config = restore_config(RunFolder(run).read_config(), [*afresh, *settings])
    method, last = rebuild_method(checkpoint, config), finished_tasks(checkpoint)[-1]
    if (rule := rule or method.rule) not in (rules := checkpoint["history"][-1]["scores"]):
        raise UserError(f"This run has no rule {rule}. It has {', '.join(rules)}.")
    if checkpoint["features"] and not data:
        features, labels = FeatureStore(checkpoint["features"]).split(held_out=True)
        figures = _figures(read_in_parts(method.classifier(), features), labels, checkpoint["classes"])
        return {"task": last.index + 1, "rule": rule, **figures, "unknown": {}}
    ranks = Ranks(choose_device(config.runtime.device))
    runtime = resolve_runtime(config, ranks, lambda: 0)
    runtime.keep_precision(checkpoint["runtime"]["precision"])
    runtime.place(method)
    with ExitStack() as stack:
        scenario, unknown = (
            _given_images(data, checkpoint) if data else (_own_images(run, checkpoint, config, stack), {})
        )
        scenario = as_the_model_reads(scenario, config, any_size=bool(data))
        name, _ = choose_loader(config.data.loader, make_policy(config), scenario.test, ranks.device)
        try:
            _, loader = open_checked_loader(name, config, runtime, scenario.test)
            read = FeatureReader(stack.enter_context(closing(loader)), runtime, config.eval.batch_size)
            evaluator = Evaluator(method, scenario, read)
            logits, labels = evaluator.logits(last, checkpoint["prototypes"])
        except UnreadableImages as met:
            raise UnreadableImages(
                met.causes | unreadable_files(replace(scenario, train=scenario.test.select([])))
            ) from None
    figures = _figures(logits[rule].cpu(), labels.cpu(), checkpoint["classes"])
    return {"task": last.index + 1, "rule": rule, **figures, "unknown": unknown}


def _own_images(run: Path, checkpoint: Checkpoint, config: Config, stack: ExitStack) -> Scenario:
    if checkpoint["edited"]:
        error = edited_run_error(run)
        error.add_note("Name a folder to score it on.")
        raise error
    try:
        if config.run.source:
            scenario, _ = stack.enter_context(
                extended_scenario(config, finished_checkpoint(config.run.source))
            )
        elif checkpoint["inherited_tasks"] and not config.run.start_from:
            raise UserError(f"`cpns add` began {run} from another run. Name that one with run.source=RUN.")
        else:
            scenario = make_scenario(config)
        if scenario.class_names[: len(checkpoint["classes"])] != checkpoint["classes"]:
            raise UserError(f"{config.data.root} now has other classes than the run learnt.")
        scan = scan_images(scenario, config.data.is_user_data)
        return restore_split(scenario, compare(run, scenario, scan, checkpoint)[0])
    except UserError as error:
        error.add_note("Those are the run's own images. If they have moved, set data.root. Or name others.")
        raise


def _given_images(data: Path, checkpoint: Checkpoint) -> tuple[Scenario, dict[str, int]]:
    """Also the number of images of each class that the model does not know."""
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
