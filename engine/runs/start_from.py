"""`run.start_from`: takes the first tasks of another run, if this run would have trained them the same."""

from dataclasses import asdict
from typing import cast

from cpns.configs.errors import UserError
from cpns.configs.schema import Config
from cpns.configs.stored import restore_config
from cpns.configs.targets import MODEL_SECTIONS, named_targets
from cpns.configs.user_code import code_digests, source_digests
from cpns.engine.memory.exemplars import Memory, quota
from cpns.engine.runs.changes import Changes, changed_settings, describe_changes
from cpns.engine.runs.first_task import FirstTask, has_same_classes, learnt_weights, trains_the_same
from cpns.engine.runs.setup import Setup
from cpns.engine.runs.start import changed_code
from cpns.engine.storage.checkpoint import Checkpoint, TrainState, after_the_stages, finished_tasks

# Only the methods know whether these change the first task.
_PRIOR = ("train.rebalance", "train.prior_weight")
_UP_TO_THE_METHOD = ("method.", "plugin.", "train.later.", *_PRIOR)


def require_shareable(source: Checkpoint, setup: Setup) -> None:
    """Refuse a source whose tasks this run would have trained otherwise, and name the settings."""
    config, scenario, tasks = setup.config, setup.scenario, finished_tasks(source)
    if len(scenario.tasks) < len(tasks):
        raise UserError(
            f"run.start_after is {len(tasks)}, and this run has only {len(scenario.tasks)} tasks."
        )
    earlier = _settings_of(source, config)
    changes = changed_settings(asdict(earlier), asdict(config))
    classes = scenario.class_names[: tasks[-1].num_seen]
    if scenario.tasks[: len(tasks)] != tasks or classes != source["classes"]:
        reason = describe_changes(_among(changes, "scenario.", "data.")) or "they had other classes"
    else:
        changes = _without(changes, "scenario.")  # these now concern later tasks only
        if len(tasks) == 1:
            changes = _changes_to_first_task(changes, source, earlier, setup)
        reason = describe_changes(changes)
    # A class that only the source has is built too, to carry its weights over.
    digests = code_digests(asdict(earlier), MODEL_SECTIONS) | source_digests(asdict(config))
    reason = reason or changed_code(source, digests)
    if reason:
        which = "first task" if len(tasks) == 1 else f"first {len(tasks)} tasks"
        raise UserError(
            f"The {which} of {config.run.start_from} would have been trained otherwise: {reason}."
        )


def _settings_of(source: Checkpoint, config: Config) -> Config:
    """Return the source's settings. Its method may be built, so it must be ours, named or trusted."""
    return restore_config(source["config"], builds=MODEL_SECTIONS, named=named_targets(asdict(config)))


def _changes_to_first_task(changes: Changes, source: Checkpoint, earlier: Config, setup: Setup) -> Changes:
    config, method, task = setup.config, setup.method, setup.scenario.tasks[0]
    certain = _without(changes, "bank.", "memory.", *_UP_TO_THE_METHOD)
    is_herded = method.keeps_exemplars and source["prototypes"] is not None
    if is_herded and quota(earlier.memory, task.num_seen) != quota(config.memory, task.num_seen):
        certain |= _among(changes, "memory.")
    is_balanced = len(set(source["image_counts"])) == 1  # the prior then adds nothing
    if "prior" in (earlier.train.rebalance, config.train.rebalance) and not is_balanced:
        certain |= _among(changes, *_PRIOR)
    if method.keeps_features or source["features"]:  # the first task solves the head, with all its settings
        return certain | _among(changes, "method.", "plugin.")
    uncertain = _among(changes, *_UP_TO_THE_METHOD)
    if certain or not uncertain or trains_the_same(earlier, config, task, source["model"]):
        return certain
    return _among(changes, "method.", "plugin.") or uncertain


def _among(changes: Changes, *prefixes: str) -> Changes:
    return {key: values for key, values in changes.items() if key.startswith(prefixes)}


def _without(changes: Changes, *prefixes: str) -> Changes:
    return {key: values for key, values in changes.items() if not key.startswith(prefixes)}


def shared_state(source: Checkpoint, setup: Setup) -> TrainState:
    """Return the source's state for this run.

    Another method gets the weights as the last step left them, and then herds and scores in its own way.
    """
    config, earlier, task = setup.config, _settings_of(source, setup.config), setup.scenario.tasks[0]
    if has_same_classes(earlier, config):
        return cast(
            TrainState, {key: value for key, value in source.items() if key in TrainState.__annotations__}
        )
    first = FirstTask(config, task)
    first.load(learnt_weights(earlier, task, source["model"]))
    memory = Memory(config.memory, setup.method.reserved_share, setup.scenario, config.seed)
    memory.begin(task)
    return TrainState(
        model=dict(first.method.state_dict()),
        memory=memory.state() if memory.reserved else None,
        features=None,
        prototypes=None,
        history=[],
        progress=after_the_stages(source["history"][0]),
    )
