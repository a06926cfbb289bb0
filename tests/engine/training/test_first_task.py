"""What our methods declare about their first task agrees with trying them on a synthetic batch."""

import logging
from copy import deepcopy
from dataclasses import fields

import pytest

from cpns.engine.methods.der import Der
from cpns.engine.runs import first_task
from cpns.pipelines.scenario import Task
from support import PAIRS, SMALLEST, grown_method, tiny_config

TASK = Task(0, 0, 3)
OTHER_VALUES = {"surrogate": "log", "distance": "mse", "objective": "literal", "epsilon": 0.01}
# These change weights that the first task stores, and that no loss reads before the second.
HIDDEN_FROM_THE_TRIAL = {("cafeboost", "attention"), ("cafeboost", "uniform_prior")}


def config_of(method, plugin, *settings):
    return tiny_config(*SMALLEST, f"method={method}", f"plugin={plugin}", *settings)


def trains_the_same(then, now):
    (method := grown_method(then, [TASK])).finish(TASK)
    return first_task.trains_the_same(then, now, TASK, method.state_dict())


def declared_and_tried(then, now, caplog):
    caplog.clear()
    with caplog.at_level(logging.INFO, "cpns"):
        declared = trains_the_same(then, now)
    assert "trial" not in caplog.text
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(first_task, "_declared_signature", lambda method: None)
        return declared, trains_the_same(then, now)


@pytest.mark.parametrize(("method", "plugin"), PAIRS)
@pytest.mark.sampled(4)
def test_between_methods(method, plugin, caplog):
    for other in PAIRS[PAIRS.index((method, plugin)) :]:
        declared, tried = declared_and_tried(config_of(method, plugin), config_of(*other), caplog)
        assert declared == tried, other


@pytest.mark.parametrize(("method", "plugin"), PAIRS)
@pytest.mark.sampled(4)
def test_between_values_of_each_setting(method, plugin, caplog):
    then, group = config_of(method, plugin), "method" if plugin == "none" else "plugin"
    for name in (each.name for each in fields(getattr(then, group))):
        settings = getattr(now := deepcopy(then), group)
        if name in OTHER_VALUES:
            setattr(settings, name, OTHER_VALUES[name])
        elif isinstance(value := getattr(settings, name), bool | float):
            setattr(settings, name, not value if isinstance(value, bool) else value / 2)
        else:
            continue
        declared, tried = declared_and_tried(then, now, caplog)
        assert declared == (tried and (plugin, name) not in HIDDEN_FROM_THE_TRIAL), name


class Doubled(Der):
    """It inherits DER's signature, which is not true of it."""

    def supervised_losses(self, task, batch, features):
        losses = super().supervised_losses(task, batch, features)
        losses.weights["classification"] = 2
        return losses


class Declaring(Der):
    def first_task_signature(self):
        return {}


@pytest.mark.parametrize(
    ("name", "is_same", "is_tried"), [("Doubled", False, True), ("Declaring", True, False)]
)
def test_a_users_class_is_tried_unless_it_declares_for_itself(name, is_same, is_tried, caplog):
    custom = config_of("custom", "none", f"method._target_={__name__}.{name}")
    with caplog.at_level(logging.INFO, "cpns"):
        assert trains_the_same(config_of("der", "none"), custom) == is_same
    assert ("trial on a synthetic batch" in caplog.text) == is_tried
