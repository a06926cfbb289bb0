"""A method's passes over the data, its stages on exemplars, and its own choice of them, in whole runs."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cpns.configs.errors import UserError
from cpns.engine.evaluation.features import FeatureReader
from cpns.engine.memory.exemplars import Memory
from cpns.engine.methods.build import make_method
from cpns.engine.methods.distilling import Icarl
from cpns.engine.runs.data import make_loader, make_scenario
from cpns.engine.runtime.choices import resolve_runtime
from cpns.engine.training import gradient, passes
from support import CPU, checkpoint_of, exemplars_of, tiny_config, train


class Thorough(Icarl):
    """Keeps each class's last images, and records what its passes meet."""

    def __init__(self, recipe, *, choice=None):
        super().__init__(recipe)
        self.choice = choice
        self.register_buffer("met", torch.zeros(3, 2))  # by task: batch size and label of the exemplars

    def stages(self, task):
        def conclude(data):
            means = data.batch_means(
                lambda _, labels: [labels.new_tensor([len(labels), labels.max()])], "exemplars"
            )
            self.met[task.index] = means[0] if means else -1

        (stage,) = super().stages(task)
        others = [replace(stage, name=data, data=data) for data in ("exemplars", "balanced")]
        return [replace(stage, conclude=conclude), *others]

    def choose_exemplars(self, label, features, count):
        return self.choice or torch.arange(len(features)).flip(0)


THOROUGH = ("method=custom", "plugin=none", f"method._target_={__name__}.Thorough", "memory.total=12")


def test_stages_get_the_exemplars_or_a_balanced_set_that_the_method_chose(tmp_path, monkeypatch):
    trained, run_stage = [], gradient.run_stage

    def recording(stage, step, sampler, *rest, **options):
        ids = np.concatenate([batch.ids for batch in sampler if batch.epoch == 0])
        trained.append((stage.name, sorted(ids)))
        return run_stage(stage, step, sampler, *rest, **options)

    monkeypatch.setattr(gradient, "run_stage", recording)
    train(tmp_path, *THOROUGH)
    members = make_scenario(tiny_config(*THOROUGH)).train.rows_by_label()

    def last(count, classes):
        return sorted(np.concatenate([members[label][-count:] for label in range(classes)]))

    assert [each for each in trained if each[0] != "train"] == [
        ("balanced", last(6, 2)),
        ("exemplars", last(6, 2)),
        ("balanced", last(6, 4)),
        ("exemplars", last(3, 4)),
        ("balanced", last(3, 6)),
    ]
    assert exemplars_of(tmp_path) == [
        [len(members[label]) - 1, len(members[label]) - 2] for label in range(6)
    ]
    checkpoint = checkpoint_of(tmp_path)
    assert checkpoint["model"]["met"].tolist() == [[-1, -1], [12, 1], [12, 3]]
    assert "balanced" not in checkpoint["memory"]


def test_a_plan_scales_a_few_batches_up_to_the_whole_pass(monkeypatch):
    """On a clock that only a batch of the pass moves, by a second."""
    config = tiny_config("method=ewc", "plugin=none")
    scenario, method, batches = make_scenario(config), make_method(config), []
    method.grow(task := scenario.tasks[0])
    method.head.register_forward_hook(lambda *_: batches.append(1))
    monkeypatch.setattr(passes, "time", SimpleNamespace(perf_counter=lambda: len(batches)))
    loader, memory = make_loader("resident", config, CPU), Memory(config.memory, 0, scenario, 1)
    read = FeatureReader(loader, resolve_runtime(config, CPU, lambda: 0), 8)
    timed = passes.TimedPasses(config, method, scenario.train, loader, read)
    seconds = timed.seconds(method.stages(task), task, memory)
    assert (len(batches), seconds) == (3, pytest.approx(len(memory.new_ids(task)) / 16, abs=1))


@pytest.mark.parametrize("choice", ["[0,1]", "[0,1,2,3,4,4]", "[0,1,2,3,4,-1]", "[0.0,1,2,3,4,5]"])
@pytest.mark.sampled(4)
def test_a_wrong_choice_of_exemplars_is_refused(tmp_path, choice):
    with pytest.raises(UserError, match="must return 6 or more different integers from 0 to"):
        train(tmp_path, *THOROUGH, f"+method.options.choice={choice}")
