"""A command that names no folder finds its run by the settings that the runs have stored."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict
from functools import cache
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from cpns.configs.compose import load_config
from cpns.configs.identity import run_identity
from cpns.configs.schema import learning_settings
from cpns.engine import api
from cpns.engine.runs import lookup
from cpns.engine.runs.preprocessing import settle_preprocessing
from cpns.engine.storage.run_folder import RunFolder
from folders import SMALL, command, write_classes
from support import ON_CPU, ROOT, SMALLEST, TINY, finish, results_of, start_torchrun

OWN = ("+exp=folder", "data.root=photos", "model.backbone=convnet")
FIXTURES = (*TINY, *SMALLEST, *ON_CPU)  # the command of the stored runs
composed = cache(load_config)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder_of(*settings):
    """The folder that the command would train in. A new one is kept, as if the run had begun."""
    return lookup.choose_folder(deepcopy(composed(settings)), ExitStack())


def store(name, *settings):
    """A run in a folder that an earlier release or its user named."""
    settle_preprocessing(config := deepcopy(composed(settings)))
    Path("runs", name, "checkpoints").mkdir(parents=True)
    RunFolder(f"runs/{name}").write_config(config)
    return f"runs/{name}"


def test_a_repeated_command_goes_on_under_another_runtime_loader_and_spelling(tmp_path):
    write_classes(tmp_path / "photos")
    (tmp_path / "link").symlink_to("photos")
    assert command("train", *SMALL, "data.root=photos", "scenario.max_tasks=1") == 0
    (folder,) = Path("runs").iterdir()
    first = results_of(folder)["task_seconds"]
    again = ("runtime=plain", "data.loader=torchvision", f"data.root={tmp_path}/link/")
    assert command("train", *SMALL, *again) == 0
    assert list(Path("runs").iterdir()) == [Path("runs/folder_der_seed1_1")]
    assert len(seconds := results_of(folder)["task_seconds"]) == 2 and seconds[:1] == first


@pytest.mark.parametrize(
    "change",
    [
        *("seed=2", "train.later.lr=0.5", "data.root=elsewhere/photos", "run.start_from=other"),
        *("data.transparency=drop", "data.bit_depth=12", "data.bit_depth=16"),
    ],
)
def test_another_run_gets_another_folder_and_both_are_found_again(change):
    changed, plain = folder_of(*OWN, change), folder_of(*OWN)
    assert changed != plain
    assert (folder_of(*OWN, change), folder_of(*OWN)) == (changed, plain)


def test_a_file_of_the_class_order_is_found_under_another_spelling(tmp_path):
    found = folder_of(*OWN, "scenario.order=order.yaml")
    assert folder_of(*OWN, f"scenario.order={tmp_path}/./order.yaml") == found
    assert folder_of(*OWN, "scenario.order=other/order.yaml") != found


def test_a_benchmark_is_found_where_it_is_looked_for_by_default(monkeypatch):
    monkeypatch.setenv("CPNS_DATA", "sets")
    assert folder_of("+exp=cifar100_der") == folder_of("+exp=cifar100_der", "data.root=sets/cifar100")


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_a_folder_that_a_release_named_is_found(version):
    for name in ("icarl-none", "interrupted"):
        shutil.copytree(ROOT / "tests/fixtures" / version / name, f"runs/demo_{name}_75788b38")
    assert folder_of(*FIXTURES) == "runs/demo_interrupted_75788b38"


def test_each_command_keeps_its_folder_where_a_release_gave_each_runtime_one():
    fast, plain = store("folder_der_seed1_aa", *OWN), store("folder_der_seed1_bb", *OWN, "runtime=plain")
    assert (folder_of(*OWN), folder_of(*OWN, "runtime=plain")) == (fast, plain)


def test_a_normalisation_that_was_named_is_not_taken_for_the_backbones():
    pytest.importorskip("timm")
    photos = ("+exp=folder", "data.root=photos", "model.backbone=timm/vit_tiny_patch16_224")
    named = store("named", *photos, "augment.mean=[0,0,0]")
    assert folder_of(*photos) != named
    shutil.rmtree("runs")
    of_the_dataset = (*photos, "augment.mean=[0.485,0.456,0.406]")
    named = store("named", *of_the_dataset)
    assert folder_of(*photos) != named
    shutil.rmtree("runs")
    first_release = store("first", *of_the_dataset, "data.transparency=drop", "data.bit_depth=16")
    assert folder_of(*photos) != first_release  # a later release has these two only if they were named
    shutil.rmtree("runs/folder_der_seed1_1")
    file = Path(first_release, "config.yaml")
    file.write_text((whole := file.read_text()).replace("  transparency: drop\n  bit_depth: 16\n", ""))
    assert folder_of(*photos) == first_release
    file.write_text(whole)  # as going on with it does
    assert folder_of(*photos) == first_release


@pytest.mark.parametrize("given", ["data.transparency=drop", "data.bit_depth=14", "data.bit_depth=16"])
def test_a_named_way_to_read_images_is_not_taken_for_the_automatic_one(given):
    twelve_bits = iter(np.random.default_rng(0).integers(4096, size=(40, 20, 20), dtype=np.uint16))
    write_classes(Path("photos"), picture=lambda _: Image.fromarray(next(twelve_bits)))
    named = store("a", *OWN, given)
    automatic = store("b", *OWN, "data.bit_depth=12")
    assert (folder_of(*OWN), folder_of(*OWN, given)) == (automatic, named)
    shutil.rmtree(automatic)
    assert folder_of(*OWN) != named


@pytest.mark.parametrize(
    "output", ["run.name=Mine", "run.keep_images=false", "run.held_out_per_class=50", "scenario.max_tasks=1"]
)
def test_a_folder_that_its_user_named_is_not_taken_by_a_command_that_would_change_its_files(output):
    mine = store("mine", *OWN, output)
    assert folder_of(*OWN, output) == mine
    assert (folder_of(*OWN) == mine) == ("held_out" in output)  # that number is kept if it is left out
    shutil.rmtree("runs")
    mine = store("mine", *OWN)
    assert folder_of(*OWN, output) != mine


def test_a_run_that_was_edited_or_added_to_is_not_taken():
    source = ROOT / "tests/fixtures/v4/tagfex-cpns"
    api.edit(source, "runs/edited", rename={results_of(source)["classes"][0]: "a"})
    scenario = RunFolder("runs/edited").read_config()["scenario"]
    same = (f"scenario.classes={scenario['classes']}", f"scenario.increment={scenario['increment']}")
    edited = RunFolder("runs/edited").read_config()
    assert run_identity(edited).items() >= learning_settings(asdict(composed((*FIXTURES, *same)))).items()
    assert folder_of(*FIXTURES, *same) != "runs/edited"

    added = shutil.copytree(ROOT / "tests/fixtures/v1/tagfex-cpns", "runs/added")  # it has no run.source
    (file,) = Path(added, "checkpoints").iterdir()
    assert folder_of(*FIXTURES) == added
    Path(added, "requested.yaml").unlink()  # which only a folder that was matched has
    torch.save(torch.load(file, weights_only=True) | {"inherited_tasks": 1}, file)
    assert folder_of(*FIXTURES) != added


def test_damaged_and_foreign_folders_are_passed_over():
    wanted = store("wanted", *OWN)
    text = Path(wanted, "config.yaml").read_text()
    later_release = text.replace("seed: 1\n", "seed: 1\nnovelty: 2\n", 1)
    for index, content in enumerate(
        ["", "[", "- 1", "\0", "method: 1\nplugin: 2", text[:500], later_release]
    ):
        Path(f"runs/a{index}/checkpoints").mkdir(parents=True)
        Path(f"runs/a{index}/config.yaml").write_text(content)
    Path("runs/a0/checkpoints/task-0001.pt").write_text("damaged")
    Path("runs/a file").touch()
    Path("runs/a link").symlink_to("nowhere")
    shutil.copytree(wanted, "runs/a copy for a report", ignore=shutil.ignore_patterns("checkpoints"))
    assert folder_of(*OWN) == wanted


def test_only_the_likely_one_of_many_folders_is_read_in_full(monkeypatch):
    wanted, settings = store("wanted", *OWN), asdict(composed(OWN))
    for index in range(20):
        settings["data"]["root"] = f"photos{index}"
        Path(f"runs/{index}/checkpoints").mkdir(parents=True)
        Path(f"runs/{index}/config.yaml").write_text(yaml.safe_dump(settings))
    restored, restore = [], lookup.restore_config
    monkeypatch.setattr(lookup, "restore_config", lambda *a, **k: restored.append(1) or restore(*a, **k))
    assert folder_of(*OWN) == wanted and len(restored) == 1


def test_jobs_that_start_at_once_share_a_folder_only_if_they_are_the_same_run(monkeypatch):
    jobs = [(*OWN, f"train.later.lr={lr}") for lr in (0.1, 0.2, 0.3) * 2]
    list(map(composed, jobs))
    all_have_looked, reserve = Barrier(len(jobs)), lookup._reserve
    monkeypatch.setattr(lookup, "_reserve", lambda *given: (all_have_looked.wait(60), reserve(*given))[1])
    with ThreadPoolExecutor(len(jobs)) as threads:
        folders = list(threads.map(lambda job: folder_of(*job), jobs))
    assert folders[:3] == folders[3:]
    assert sorted(folders[:3]) == sorted(map(str, Path("runs").iterdir()))


@pytest.mark.slow
def test_two_ranks_get_one_folder_and_one_process_goes_on_in_it():
    finish(start_torchrun("-m", "cpns.engine.train", *FIXTURES, "scenario.max_tasks=1", processes=2))
    assert command("train", *FIXTURES) == 0
    (folder,) = Path("runs").iterdir()
    assert len(results_of(folder)["accuracy"]) == 2
