"""`run.keep_tasks` and `run.start_from`."""

import pytest

from cpns.configs.errors import UserError
from cpns.engine.training.trainer import Trainer
from folders import command, files_of, learn, noise, save, write_classes
from support import PAIRS, SMALLEST, assert_same_run, checkpoint_of, logged, results_of, same_weights, train

DER, QUICK = ("method=der", "plugin=none"), (*SMALLEST, "run.keep_images=false")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    made = {}

    def trained(*settings):
        if settings not in made:
            made[settings] = tmp_path_factory.mktemp("source")
            train(made[settings], *QUICK, "run.keep_tasks=true", *settings)
        return made[settings]

    return trained


@pytest.mark.parametrize(("method", "plugin"), PAIRS)
@pytest.mark.sampled(12)
def test_where_nothing_differs_the_result_is_the_unbroken_runs(source, tmp_path, method, plugin):
    settings = (f"method={method}", f"plugin={plugin}", "scenario.max_tasks=3", "memory.total=18")
    whole = source(*settings)
    for after in (1, 2, 3):
        results = train(
            tmp_path / str(after), *QUICK, *settings, f"run.start_from={whole}", f"run.start_after={after}"
        )
        assert_same_run(tmp_path / str(after), whole)
        assert results["inherited_tasks"] == after


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (DER, (*DER, "train.later.lr=0.01", "scenario.increment=[2,1]", "bank.views=2")),
        (("method=tagfex", "plugin=none"), ("method=tagfex", "plugin=none", "method.aux_weight=9")),
        (DER, ("method=der", "plugin=cpns", "plugin.intra=false")),
        (DER, ("method=foster", "plugin=none")),
        (("method=finetune", "plugin=none"), ("method=icarl", "plugin=none")),
        (("method=icarl", "plugin=none"), ("method=joint", "plugin=none")),
        (("method=lucir", "plugin=none"), ("method=lucir", "plugin=geodl")),
        (("method=tagfex_p", "plugin=none"), ("method=tagfex_p", "plugin=cpns", "plugin.intra=false")),
    ],
)
@pytest.mark.sampled(4)
def test_a_shared_first_task_gives_what_the_new_settings_give_alone(source, tmp_path, then, now):
    before = files_of(first := source(*then))
    train(tmp_path / "shared", *QUICK, *now, f"run.start_from={first}")
    train(tmp_path / "alone", *QUICK, *now)
    assert_same_run(tmp_path / "shared", tmp_path / "alone")
    assert files_of(first) == before
    assert not any(
        tag.startswith("train/") and len(values) > 1 for tag, values in logged(tmp_path / "shared").items()
    )


def test_another_family_takes_the_very_weights(source, tmp_path):
    first = source(*DER, "scenario.max_tasks=1")
    results = train(
        tmp_path, *QUICK, "method=lwf", "plugin=none", "scenario.max_tasks=1", f"run.start_from={first}"
    )
    theirs = {
        key.replace("extractors.0", "extractor"): value
        for key, value in checkpoint_of(first)["model"].items()
    }
    assert same_weights(checkpoint_of(tmp_path)["model"], theirs) and "nme" not in results
    assert results["accuracy"] == results_of(first)["accuracy"]


@pytest.mark.parametrize(
    ("then", "now", "named"),
    [
        (DER, (*DER, "seed=2", "train.first.lr=0.5"), "seed was 1 and is 2; train.first.lr"),
        (DER, (*DER, "memory.total=20"), "memory.total"),
        (DER, (*DER, "scenario.increment=3"), "scenario.increment"),
        (DER, (*DER, "scenario.order_seed=5"), "scenario.order_seed"),
        (DER, (*DER, "train.rebalance=prior"), "train.rebalance"),
        (DER, (*DER, "train.later.lr=0.5", "run.start_after=2"), "first 2 tasks .* train.later.lr"),
        (DER, ("method=der", "plugin=cpns"), "plugin was 'none' and is 'cpns'"),
        (DER, ("method=lucir", "plugin=none"), "method was 'der' and is 'lucir'"),
        (DER, ("method=bic", "plugin=none"), "method was"),
        (("method=lucir", "plugin=none"), ("method=lucir", "plugin=cwd"), "plugin was"),
        ((), ("method.contrastive_temperature=0.21",), "method.contrastive_temperature"),
        ((), ("plugin.gamma=1.1",), "plugin.gamma"),
        (("method=tagfex_p",), ("method=tagfex_p", "method.prune_rate=0.3"), "method.prune_rate"),
        ((*DER, "run.keep_tasks=false"), DER, "run.keep_tasks=true"),
        (DER, (*DER, "run.start_after=7"), "no task 7"),
    ],
)
@pytest.mark.sampled(4)
def test_settings_that_would_have_changed_those_tasks_are_named(source, tmp_path, then, now, named):
    with pytest.raises(UserError, match=named):
        train(tmp_path / "run", *QUICK, *now, f"run.start_from={source(*then)}")
    assert not (tmp_path / "run").exists()


def test_other_images_are_refused_and_a_begun_run_needs_its_source_no_more(tmp_path, monkeypatch, capsys):
    data, first, run = write_classes(tmp_path / "data"), tmp_path / "first", tmp_path / "run"
    assert learn(data, first, "scenario.max_tasks=1") == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "learn", lambda *_: (_ for _ in ()).throw(UserError("cut")))
        assert learn(data, run, f"run.start_from={first}", "method=icarl") == 1
    other = write_classes(tmp_path / "copy/data")
    save(noise("other"), other / "bee/3.png")
    assert learn(other, tmp_path / "other", f"run.start_from={first}") == 1
    assert "bee: 1 changed" in capsys.readouterr().err
    first.rename(tmp_path / "gone")
    assert command("resume", run) == 0 and results_of(run)["inherited_tasks"] == 1


def test_the_bound_trains_on_every_image_so_far_and_sizes_are_counted(source):
    """Digits has 143 + 146 + 142 + 147 training images in these classes, of 8 × 8 pixels."""
    settings = ("plugin=none", "scenario.order=native", "train.max_steps=null", "train.first.epochs=2")
    joint, der = (source(f"method={name}", *settings, "train.later.epochs=1") for name in ("joint", "der"))
    assert checkpoint_of(joint)["history"][1]["steps"] == 2 * -(-578 // 16)
    extractor = 3 * 4 * 9 + 2 * 4 + 4 * 8 * 9 + 2 * 8
    assert [results_of(run)["parameters"] for run in (joint, der)] == [extractor + 36, 2 * extractor + 68]
    assert [results_of(run)["exemplar_mb"] for run in (joint, der)] == pytest.approx(
        [578 * 192e-6, 8 * 192e-6]
    )
