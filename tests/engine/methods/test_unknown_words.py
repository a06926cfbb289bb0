"""A word that the method interface does not know is refused with the choices, and never read as another."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cpns.configs.errors import UserError
from cpns.configs.schema import Schedule
from cpns.engine import api
from cpns.engine.methods.base import Group, Stage
from cpns.engine.methods.build import make_method
from cpns.engine.methods.single import Finetune
from cpns.engine.plugins.base import ExtraTerms
from cpns.engine.plugins.geodl import GeoDl
from support import TINY, tiny_config


class Nearest(Finetune):
    rule = "ncm"


class NoMeans(Finetune):
    rule = "nme"


class Misspelt(ExtraTerms):
    def amend(self, task, batch, losses):
        losses.weights |= {"size": 0.1, "clasification": 2}
        if task.index:  # a weight may wait for its term, as in the manual's example
            losses.terms["size"] = batch.mean(losses.features.square().mean(1))


@pytest.fixture(autouse=True)
def lab(monkeypatch):
    classes = {kind.__name__: kind for kind in (Nearest, NoMeans, Misspelt, GeoDl)}
    monkeypatch.setitem(sys.modules, "lab", SimpleNamespace(**classes))


def test_a_stage_refuses_unknown_data():
    stage = Stage("train", 1, [], print, data="new")
    with pytest.raises(UserError, match=r"Stage\.data is 'memory', and must be one of all, new, "):
        replace(stage, data="memory")


@pytest.mark.parametrize(
    ("word", "choices"), [({"optimizer": "adamw"}, "sgd, adam, muon"), ({"decay": "linear"}, "step, cosine")]
)
def test_a_group_refuses_an_unknown_optimizer_or_decay(word, choices):
    with pytest.raises(UserError, match=f"must be one of {choices}"):
        Group([], Schedule(epochs=1, lr=0.1, weight_decay=0, **word))


@pytest.mark.parametrize(
    ("name", "message"), [("Nearest", "Nearest.rule is 'ncm'.*head, nme"), ("NoMeans", "needs exemplars")]
)
def test_a_rule_that_cannot_be_scored_is_refused_before_training(name, message):
    with pytest.raises(UserError, match=message):
        make_method(tiny_config("plugin=none", "method=custom", f"method._target_=lab.{name}"))


def test_a_word_among_a_users_options_meets_the_rule_of_its_setting():
    plugin = ("plugin=custom", "plugin._target_=lab.GeoDl", "+plugin.options.form=cosin")
    with pytest.raises(UserError, match="form is 'cosin', and must be one of cosine, quadratic"):
        make_method(tiny_config("method=lucir", *plugin))


def test_check_names_a_weight_that_never_meets_a_term():
    (problem,) = api.check(*TINY, "method=finetune", "plugin=custom", "plugin._target_=lab.Misspelt")
    assert "'clasification'" in problem and "classification, size" in problem
