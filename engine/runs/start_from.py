"""`run.start_from`: the first tasks of another run, wherever this one would have trained the same."""

from dataclasses import asdict

from cpns.configs.errors import UserError
from cpns.configs.schema import Config, learning_settings
from cpns.configs.stored import restore_config
from cpns.engine.memory.exemplars import Memory, quota
from cpns.engine.methods.base import Method
from cpns.engine.runs.first_task import FirstTask, is_the_same, learnt_weights
from cpns.engine.storage.checkpoint import Checkpoint, TrainState, finished_tasks, past_the_stages
from cpns.pipelines.scenario import Scenario

# The first task reads none of these, or is tried for whether it does.
_AFTER_THE_FIRST = ("train.later.", "bank.", "method.", "plugin.", "memory.", "train.rebalance")


def require_shareable(source: Checkpoint, config: Config, scenario: Scenario, method: Method) -> None:
    earlier, tasks = restore_config(source["config"]), finished_tasks(source)
    then, now = (learning_settings(asdict(each)) for each in (earlier, config))
    differing = [key for key in sorted(then.keys() | now.keys()) if then.get(key) != now.get(key)]

    def among(*prefixes: str) -> list[str]:
        return [key for key in differing if key.startswith(prefixes)]

    def refuse(keys: list[str], otherwise: str = "") -> None:
        # Where the method is another, its own settings say nothing more.
        named = [key for key in keys if key.endswith(".name") or f"{key.partition('.')[0]}.name" not in keys]
        changes = [
            f"{key.removesuffix('.name')} was {then.get(key)!r} and is {now.get(key)!r}" for key in named
        ]
        which = "first task" if len(tasks) == 1 else f"first {len(tasks)} tasks"
        raise UserError(
            f"The {which} of {config.run.start_from} would have been trained otherwise: "
            f"{'; '.join(changes) or otherwise}."
        )

    if len(scenario.tasks) < len(tasks):
        raise UserError(
            f"run.start_after is {len(tasks)}, and this run has only {len(scenario.tasks)} tasks."
        )
    if (
        scenario.tasks[: len(tasks)] != tasks
        or scenario.class_names[: tasks[-1].num_seen] != source["classes"]
    ):
        refuse(among("scenario.", "data."), "they had other classes")
    free = among("scenario.", *(_AFTER_THE_FIRST if len(tasks) == 1 else ()))
    changing = [key for key in differing if key not in free]
    if method.keeps_exemplars and source["prototypes"] is not None:
        sizes = {quota(each.memory, tasks[0].num_seen) for each in (earlier, config)}
        changing += among("memory.") if len(sizes) > 1 and len(tasks) == 1 else []
    is_balanced = len(set(source["image_counts"])) == 1  # the prior then adds nothing
    if "prior" in (earlier.train.rebalance, config.train.rebalance) and not is_balanced and len(tasks) == 1:
        changing += among("train.rebalance")
    if method.keeps_features or source["features"]:  # a solved head has no step to try
        changing += [key for key in among("method.", "plugin.") if key not in changing]
    if changing:
        refuse(changing)
    if not method.keeps_features and (
        tried := among("method.", "plugin.", "train.later.", "train.rebalance")
    ):
        learnt = learnt_weights(earlier, tasks[0], source["model"])
        if not is_the_same(earlier, config, tasks[0], learnt, _same_classes(earlier, config)):
            refuse(among("method.", "plugin.") or tried)


def shared_state(source: Checkpoint, config: Config, scenario: Scenario, method: Method) -> TrainState:
    """Another method gets the weights as the last step left them, and herds and scores in its own way."""
    earlier, (record, *_), task = restore_config(source["config"]), source["history"], scenario.tasks[0]
    if _same_classes(earlier, config):
        return TrainState(
            model=source["model"],
            memory=source["memory"],
            features=source["features"],
            prototypes=source["prototypes"],
            history=source["history"],
            progress=None,
        )
    first = FirstTask(config, task)
    first.take(learnt_weights(earlier, task, source["model"]))
    memory = Memory(config.memory, method.reserved_share, scenario, config.seed)
    memory.begin(task)
    return TrainState(
        model=dict(first.method.state_dict()),
        memory=memory.state(),
        features=None,
        prototypes=None,
        history=[],
        progress=past_the_stages(len(first.stages), record),
    )


def _same_classes(first: Config, second: Config) -> bool:
    return (first.method._target_, first.plugin._target_) == (second.method._target_, second.plugin._target_)
