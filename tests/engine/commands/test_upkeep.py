"""`cpns add` and `cpns edit` on a run that keeps features, and renaming on any."""

import os
import shutil

import pytest
import torch

from cpns.engine import api, load
from cpns.engine.storage.run_folder import RunFolder
from folders import command, files_of, learn, save, spoil, write_classes
from frozen import (
    HEADS,
    HERE,
    add_and_discard,
    assert_same_model,
    behaviour,
    kept_rows,
    photo,
    train_on,
    write_photos,
)
from support import ROOT, checkpoint_of, probe, results_of


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    train_on(write_photos(folder / "data", "ant bee cat"), folder / "run", *HEADS["primal"])
    return folder / "run"


@pytest.mark.parametrize("head", HEADS)
def test_steps_in_any_order_give_the_model_of_learning_at_once(tmp_path, head):
    train_on(write_photos(tmp_path / "all", "ant bee cat dog", range(60)), tmp_path / "once", *HEADS[head])
    train_on(write_photos(tmp_path / "data", "dog bee"), tmp_path / "0", *HEADS[head])
    shutil.rmtree(tmp_path / "data")
    steps = [("cat", range(60)), ("dog", range(20, 60)), ("ant bee", range(25, 60)), ("ant", range(30))]
    for step, (names, indices) in enumerate(steps):
        data = write_photos(tmp_path / "data", names, indices)
        results = add_and_discard(tmp_path / str(step), data, tmp_path / str(step + 1))
    assert (results["classes"], results["task_sizes"]) == (["bee", "dog", "cat", "ant"], [2, 1, 1])
    assert_same_model(tmp_path / "4", tmp_path / "once")
    assert (
        results["last"] == results_of(tmp_path / "once")["last"] == api.evaluate(tmp_path / "4")["accuracy"]
    )


def test_known_photos_change_nothing_under_whatever_name_or_split(three, tmp_path):
    for index in range(30):
        save(photo("ant", index), tmp_path / f"data/{'train' if index % 2 else 'test'}/ant/other{index}.png")
    results = api.add(three, tmp_path / "data", tmp_path / "out", *HERE)
    assert_same_model(three, tmp_path / "out")
    assert results["task_sizes"] == [3] and all(row["before"] == row["after"] for row in results["by_class"])


def test_a_class_of_one_photo_joins_the_last_task(three, tmp_path):
    results = api.add(three, write_photos(tmp_path / "data", "dog", [0]), tmp_path / "out", *HERE)
    assert results["task_sizes"] == [4]
    assert results["by_class"][3] == {
        "label": "dog",
        "held_out": 0,
        "before": None,
        "after": None,
        "change": None,
    }
    assert api.predict(tmp_path / "out", tmp_path / "data/dog/0.png")[0]["label"] == "dog"
    more = api.add(tmp_path / "out", write_photos(tmp_path / "more", "elk"), tmp_path / "next", *HERE)
    assert more["task_sizes"] == [4, 1]


def test_lambda_is_chosen_anew_once_the_photos_have_grown_by_a_quarter(tmp_path):
    train_on(write_photos(tmp_path / "data", "ant bee"), tmp_path / "0", "method=ridge")
    for step, count in enumerate((35, 45)):
        api.add(
            tmp_path / str(step),
            write_photos(tmp_path / "data", "ant bee", range(count)),
            tmp_path / str(step + 1),
            *HERE,
        )
    first, second, third = (checkpoint_of(tmp_path / step)["model"]["lam_chosen_on"] for step in "012")
    assert first == second < third == sum(not held for *_, held in kept_rows(tmp_path / "2"))


def test_the_table_names_the_classes_that_got_worse(three, tmp_path, capsys):
    for index in range(100, 130):
        save(photo("ant", index), tmp_path / f"data/red\tant/{index}.png")
    assert command("add", three, "--data", tmp_path / "data", "--out", tmp_path / "out", *HERE) == 0
    _, *rows, verdict, _, _, _ = capsys.readouterr().out.splitlines()
    before, after = (api.evaluate(run)["per_class"] for run in (three, tmp_path / "out"))
    assert rows[0].split() == ["ant", "30", f"{before['ant']:.1f}", f"{after['ant']:.1f}"]
    assert rows[3].split()[::2] == [r"red\tant", "-"] and verdict == "Worse beyond chance: ant"


def test_a_known_class_under_another_name_is_refused(three, tmp_path):
    shutil.copytree(three.parent / "data/ant", tmp_path / "data/emmet")
    save(photo("ant", 77), tmp_path / "data/emmet/new.png")
    with pytest.raises(api.UserError, match="All photos of ant are now in other classes, such as emmet"):
        api.add(three, tmp_path / "data", tmp_path / "out", *HERE)


def test_an_unfinished_run_is_neither_added_to_nor_edited(tmp_path, monkeypatch):
    def stop_after_a_task(folder, results, write=RunFolder.write_results):
        write(folder, results)
        raise KeyboardInterrupt

    data = write_photos(tmp_path / "data", "ant bee cat dog", range(8))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "write_results", stop_after_a_task)
        train_on(data, tmp_path / "run", "method=ncm", "scenario.increment=2")
    with pytest.raises(api.UserError, match="has not finished"):
        api.add(tmp_path / "run", data, tmp_path / "out", *HERE)
    with pytest.raises(api.UserError, match="has not finished"):
        api.edit(tmp_path / "run", tmp_path / "out", rename={"ant": "emmet"})


def test_an_addition_is_not_taken_for_one_to_a_run_with_more_photos(three, tmp_path):
    api.add(three, write_photos(tmp_path / "a", "ant", range(40, 50)), tmp_path / "more", *HERE)
    data = write_photos(tmp_path / "b", "bee", range(40, 50))
    first = api.add(three, data, tmp_path / "out", *HERE)
    assert api.add(three, data, tmp_path / "out", *HERE) == first
    with pytest.raises(api.UserError, match="did not start from the same model"):
        api.add(tmp_path / "more", data, tmp_path / "out", *HERE)


@pytest.mark.parametrize("head", HEADS)
def test_removing_gives_the_model_that_never_saw_the_class(tmp_path, head):
    train_on(
        write_photos(tmp_path / "all", "ant bee cat dog"),
        tmp_path / "four",
        *HEADS[head],
        "scenario.increment=2",
    )
    train_on(write_photos(tmp_path / "some", "ant cat dog"), tmp_path / "never", *HEADS[head])
    results = api.edit(tmp_path / "four", tmp_path / "less", remove="bee")
    assert_same_model(tmp_path / "less", tmp_path / "never")
    torch.testing.assert_close(
        *(checkpoint_of(tmp_path / run)["model"] for run in ("less", "never")), atol=0, rtol=0
    )
    assert results["last"] == results_of(tmp_path / "never")["last"]
    assert not any(
        b"bee" in (tmp_path / "less" / file).read_bytes().replace(os.fsencode(tmp_path), b"")
        for file in ("results.json", "config.yaml")
    )
    api.add(tmp_path / "less", tmp_path / "all", tmp_path / "back", *HERE)
    assert_same_model(tmp_path / "back", tmp_path / "four")


def test_removing_keeps_a_lambda_that_was_chosen(tmp_path):
    data = write_photos(write_photos(tmp_path / "data", "ant bee", spread=1), "cat", spread=300)
    chosen = train_on(data, tmp_path / "run", "method=ridge")["chosen"]
    shutil.rmtree(data / "cat")
    assert train_on(data, tmp_path / "never", "method=ridge")["chosen"] != chosen
    assert api.edit(tmp_path / "run", tmp_path / "less", remove=["cat"])["chosen"] == chosen


def test_names_are_swapped_and_may_hold_any_text(three, tmp_path, capsys):
    pairs = ("--rename", "ant=bee", "--rename", "bee=ant", "--rename", "cat=${a}=b")
    assert command("edit", three, *pairs, "--out", tmp_path / "1") == 0
    assert "No class is better or worse" in capsys.readouterr().out
    assert load(tmp_path / "1").classes == ["bee", "ant", "${a}=b"]
    assert torch.equal(behaviour(tmp_path / "1")["bee"], behaviour(three)["ant"])
    assert command("edit", tmp_path / "1", "--rename", "${a}=b=c=d", "--out", tmp_path / "2") == 0
    assert results_of(tmp_path / "2")["classes"] == ["bee", "ant", "c=d"]
    assert command("resume", tmp_path / "2") == 1 and "`cpns edit` or" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tagfex-cpns", "icarl-none"])
def test_a_run_of_the_first_release_is_renamed(tmp_path, name):
    source = ROOT / "tests/fixtures/v1" / name
    first, *others = load(source).classes
    api.edit(source, tmp_path / "out", rename={first: "é"})
    assert load(tmp_path / "out").classes == ["é", *others] and probe(tmp_path / "out") == probe(source)
    with pytest.raises(api.UserError, match="none can be removed"):
        api.edit(source, tmp_path / "less", remove=first)


def test_a_renamed_network_keeps_its_tasks_and_can_be_added_to(tmp_path):
    learn(write_classes(tmp_path / "data"), tmp_path / "run", "run.keep_tasks=true")
    api.edit(tmp_path / "run", tmp_path / "out", rename={"ant": "emmet"})
    assert load(tmp_path / "out", task=1).classes == ["emmet", "bee"]
    added = api.add(tmp_path / "out", write_classes(tmp_path / "new", ["elk"]), tmp_path / "more", *HERE)
    assert added["classes"] == ["emmet", "bee", "cat", "dog", "elk"]
    with pytest.raises(api.UserError, match="cpns edit"):
        api.evaluate(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Say what to change"),
        ("--remove cta", "no class 'cta'. Did you mean cat"),
        ("--remove ant --remove bee", "at least 2 classes"),
        ("--rename ant", "Write OLD=NEW"),
        ("--rename ant=", "needs a name"),
        ("--rename ant=bee", "Two classes would be named 'bee'"),
        ("--rename ant=a --rename ant=b", "twice"),
        ("--rename ant=a --remove ant", "both removed and renamed"),
        ("--merge ant,bee", "Write A,B=C"),
        ("--merge ant,bea=insect", "no class 'bea'"),
        ("--merge ant=insect", "two classes or more"),
        ("--merge ant,bee,cat=animal", "at least 2 classes"),
        ("--merge ant,bee=a --merge bee,cat=b", "into both"),
        ("--forget {run}/../data/ant/none.png", "has no photo from"),
        ("--forget /elsewhere/ant", "has no photo from"),
        ("--forget {run}/../data", "at least 2 classes"),
        ("--remove ant --out {run}", "must lie outside"),
        ("--remove ant --out {run}/../data", "exists already"),
    ],
)
def test_a_mistaken_edit_names_its_cause_and_writes_nothing(three, tmp_path, capsys, arguments, cause):
    before = files_of(three.parent)
    assert command("edit", three, "--out", tmp_path / "out", *arguments.format(run=three).split()) == 1
    assert cause in capsys.readouterr().err
    assert files_of(three.parent) == before and not list(tmp_path.iterdir())


def test_an_interrupted_or_failed_change_leaves_its_source_whole(three, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before, data = files_of(three), write_photos(tmp_path / "data", "ant", range(40, 70))
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_results", interrupt)
        assert command("edit", three, "--remove", "ant", "--out", tmp_path / "less") == 130
    assert list(tmp_path.iterdir()) == [data]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cpns.engine.methods.closed_form.ClosedForm.fit", interrupt)
        api.add(three, data, tmp_path / "more", "run.save_every=0", *HERE)
    assert checkpoint_of(tmp_path / "more")["progress"]
    api.resume(tmp_path / "more")
    api.add(three, data, tmp_path / "unbroken", *HERE)
    assert_same_model(tmp_path / "more", tmp_path / "unbroken")
    spoil(data / "ant/50.png")
    with pytest.raises(api.UserError, match=r"50\.png"):
        api.add(three, data, tmp_path / "spoilt", *HERE)
    assert files_of(three) == before

    damaged = shutil.copytree(three, tmp_path / "damaged")
    spoil(next((damaged / "checkpoints").iterdir()))
    with pytest.raises(api.UserError, match="can be read"):
        api.edit(damaged, tmp_path / "less", remove="ant")
