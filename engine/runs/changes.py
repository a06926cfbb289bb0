"""Which settings differ between two runs, and which ones a command may change in a stored run."""

from collections.abc import Iterable
from typing import Any

from cpns.configs.errors import UserError
from cpns.configs.fields import flatten
from cpns.configs.identity import with_real_paths
from cpns.configs.machine_paths import without_paths
from cpns.configs.schema import keys_where, learning_settings

Changes = dict[str, tuple[Any, Any]]  # by dotted name: the earlier and the present value

_MUTABLE = sorted(key for key in keys_where(mutable=True) if "." in key and key != "run.dir")
_MACHINE = ("runtime", "data.loader", "data.workers")
_OUTPUT = (
    "name",
    "log_every",
    "loggers",
    "save_every",
    "profile_steps",
    "held_out_per_class",
    "keep_images",
    "keep_tasks",
)
_LEARNING = ("seed", "train.", "memory.", "bank.", "eval.", "scenario.increment", "method.lam")
_IMAGES = ("data.transparency", "data.bit_depth", "data.name", "augment.flip", "augment.brightness")
# How a folder or a table is read. A run's values are for its own data, so other data starts from these.
READING = {"data.layout": "auto", "data.file_column": "null", "data.label_column": "null"}
READING |= {"data.image_folder": "null"}
# By command, as prefixes of the settings' names.
_CHANGEABLE = {
    "resume": ("runtime", *(key for key in _MUTABLE if not key.startswith("runtime"))),
    "eval": (*_MACHINE, "eval.batch_size", "data.root", "run.source", *READING),
    "sync": ("method.lam", "eval.batch_size", "data.name", *READING, *_MACHINE),
    # The others describe the model that exists, or a dataset that is no longer read.
    "add": (
        *_LEARNING,
        *_IMAGES,
        *READING,
        "augment.strong",
        *_MACHINE,
        *(f"run.{name}" for name in _OUTPUT),
    ),
}


def require_changeable(command: str, keys: Iterable[str]) -> None:
    """Refuse a setting that this command cannot change in a stored run."""
    for key in keys:
        if key.endswith("._target_"):  # naming a class trusts it, and `restore_config` takes no other
            continue
        if not key.startswith(allowed := _CHANGEABLE[command]):
            raise UserError(f"{key} cannot change in `cpns {command}`. These can: {', '.join(allowed)}.")


def changed_settings(then: dict[str, Any], now: dict[str, Any]) -> Changes:
    """Compare two `Config`s, given as dicts, in the settings that decide what is learnt."""
    flat_then, flat_now = flatten(then), flatten(now)  # with the neutral values, for messages
    then, now = learning_settings(then), learning_settings(now)
    values = {key: (flat_then.get(key), flat_now.get(key)) for key in sorted(then.keys() | now.keys())}
    real_then, real_now = with_real_paths(then), with_real_paths(now)
    return {
        key: (old, new)
        for key, (old, new) in values.items()
        # Without its `config.yaml`, a checkpoint has only the last name of a path.
        if real_then.get(key) != real_now.get(key) and old != without_paths(new, key)
    }


def describe_changes(changes: Changes) -> str:
    """List the changes for a message. Where a method is another, its settings say nothing more."""
    return "; ".join(
        f"{key.removesuffix('.name')} was {old!r} and is {new!r}"
        for key, (old, new) in changes.items()
        if key.endswith(".name") or f"{key.partition('.')[0]}.name" not in changes
    )
