"""`cpns check` passes our methods, and names each fault of a faulty one."""

import re

import pytest

from cpns.engine import api
from support import PAIRS, TINY


@pytest.mark.parametrize(("method", "plugin"), PAIRS)
@pytest.mark.sampled(20)
def test_our_own_methods_pass(method, plugin):
    assert api.check(*TINY, f"method={method}", f"plugin={plugin}") == []


@pytest.mark.parametrize(
    ("name", "problems"),
    [
        ("OwnMean", ["'size' is another on 2 ranks"]),
        ("OwnRows", ["'likeness' is another on 2 ranks"]),
        ("Selects", [r"faulty_methods.py, line \d+, reads a value"]),
        ("Reads", [r"faulty_methods.py, line \d+, reads a value"]),
        ("Declares", []),
        ("Counts", ["Resumed inside task 1, the run ends with another"]),
        ("Idle", ["spare.weight is in a Group"]),
    ],
)
@pytest.mark.sampled(3)
def test_each_fault_is_named_and_no_other(name, problems):
    found = api.check(*TINY, "method=finetune", "plugin=custom", f"plugin._target_=faulty_methods.{name}")
    assert len(found) == len(problems) and all(map(re.search, problems, found)), found


@pytest.mark.parametrize(
    ("method", "name", "problem"),
    [
        ("finetune", "KeepsBatches", "after conclude, brightness depends on which batches a rank has had"),
        ("icarl", "ChoosesAndWrites", "choose_exemplars changes brightness"),
        ("finetune", "ReplaysNothing", "stage again: its data is 'exemplars', and the method keeps no"),
        ("memo", "BanksATrainedTrunk", "Task 2, stage train: it trains the trunk of frozen branches"),
    ],
)
def test_faults_of_passes_exemplars_and_branches_are_named(monkeypatch, method, name, problem):
    monkeypatch.setattr("cpns.engine.runs.check._problems_of_resuming", lambda config: [])
    (found,) = api.check(*TINY, f"method={method}", "plugin=custom", f"plugin._target_=faulty_methods.{name}")
    assert problem in found
