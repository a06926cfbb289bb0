"""Keeps the settings that count epochs in proportion when a user changes the length of a schedule."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from cpns.configs.errors import UserError
from cpns.configs.schema import Config, Schedule


def follow_epochs(config: Config, before: Mapping[str, Any], chosen: Collection[str]) -> None:
    """Scale the milestones and stage lengths that the user has not `chosen`, and check those that they have.

    `before` holds the settings without the user's values, by dotted name.
    """
    now = {key: value for key, value, _ in config.walk()}
    for key, value, traits in config.walk():
        if isinstance(value, Schedule):
            if f"{key}.epochs" in chosen and f"{key}.milestones" not in chosen:
                earlier = replace(value, epochs=before[f"{key}.epochs"])
                value.milestones = earlier.resized(value.epochs).milestones
            _require_a_falling_rate(key, value, chosen)
        elif traits.follows in chosen and key not in chosen and before.get(key):
            section, _, name = key.rpartition(".")
            epochs = round(before[key] * now[traits.follows] / before[traits.follows])
            setattr(reduce(getattr, section.split("."), config), name, max(1, epochs))


def _require_a_falling_rate(key: str, schedule: Schedule, chosen: Collection[str]) -> None:
    if schedule.decay != "step":
        return
    if f"{key}.milestones" in chosen:
        if any(milestone >= schedule.epochs for milestone in schedule.milestones):
            raise UserError(
                f"{key}.milestones is {schedule.milestones}, and each must be below {key}.epochs, which is "
                f"{schedule.epochs}. Milestones that you do not set scale with the epochs."
            )
    elif f"{key}.decay" in chosen and not schedule.milestones:
        raise UserError(f"{key}.decay=step needs {key}.milestones, the epochs at which the rate falls.")
