"""Which settings differ between two runs, and which ones a command may change in a stored run."""

from collections.abc import Iterable
from typing import Any

from cpns.configs.errors import UserError
from cpns.configs.schema import keys_where, learning_settings

Changes = dict[str, tuple[Any, Any]]  # by dotted name: the earlier and the present value

_NOT_LEARNT = keys_where(mutable=True) - {"run.dir"}
# By command, as prefixes of the settings' names.
_CHANGEABLE = {
    "resume": (
        "runtime",
        *sorted(key for key in _NOT_LEARNT if "." in key and not key.startswith("runtime")),
    ),
    "eval": ("runtime", "eval.batch_size", "data.root", "data.loader", "data.workers", "run.source"),
    # The others describe the model that exists, or a dataset that is no longer read.
    "add": (
        *("seed", "train.", "memory.", "bank.", "eval.", "runtime", "scenario.increment", "data.loader"),
        *("data.workers", "data.transparency", "data.bit_depth", "data.name", "run.log_every"),
        *(
            "run.save_every",
            "run.profile_steps",
            "run.held_out_per_class",
            "run.keep_images",
            "run.keep_tasks",
        ),
        *("run.name", "augment.flip", "augment.brightness", "augment.strong", "method.lam"),
    ),
}


def require_changeable(command: str, keys: Iterable[str]) -> None:
    """Refuse a setting that this command cannot change in a stored run."""
    for key in keys:
        if not key.startswith(allowed := _CHANGEABLE[command]):
            raise UserError(f"{key} cannot change in `cpns {command}`. These can: {', '.join(allowed)}.")


def changed_settings(then: dict[str, Any], now: dict[str, Any]) -> Changes:
    """Compare two `Config`s, given as dicts, in the settings that decide what is learnt."""
    then, now = learning_settings(then), learning_settings(now)
    values = {key: (then.get(key), now.get(key)) for key in sorted(then.keys() | now.keys())}
    return {key: (old, new) for key, (old, new) in values.items() if old != new}


def describe_changes(changes: Changes) -> str:
    """List the changes for a message. Where a method is another, its settings say nothing more."""
    return "; ".join(
        f"{key.removesuffix('.name')} was {old!r} and is {new!r}"
        for key, (old, new) in changes.items()
        if key.endswith(".name") or f"{key.partition('.')[0]}.name" not in changes
    )
