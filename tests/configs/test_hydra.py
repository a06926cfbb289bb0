"""Sweeps, launchers and one's own presets."""

import os
import shutil
import subprocess
import sys
from dataclasses import asdict

import hydra
import pytest
import yaml

from cpns.configs.compose import load_config
from cpns.configs.errors import UserError
from cpns.configs.stored import restore_config
from cpns.engine import __version__, cli
from support import ON_CPU, ROOT, SMALLEST, TINY, results_of

SHORT = (*TINY, *SMALLEST, *ON_CPU, "method=der", "train.max_steps=1")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cpns"])  # a sweep sets these two
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")


def own_preset(tmp_path, text, name="mine"):
    (folder := tmp_path / "my presets, été").joinpath("exp").mkdir(parents=True, exist_ok=True)
    (folder / f"exp/{name}.yaml").write_text(text)
    return folder


def sweep(*arguments):
    command = [sys.executable, "-m", "cpns.engine.train", "--multirun", *SHORT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_a_sweep_gives_each_run_the_folder_of_its_own_command_and_goes_on(tmp_path):
    cells = [(f"plugin={plugin}", f"seed={seed}") for plugin in ("none", "cpns") for seed in (1, 2)]
    folders = [
        tmp_path / f"runs/demo_der{plugin}_seed{seed}_1" for plugin in ("", "_cpns") for seed in (1, 2)
    ]
    assert cli.main(["train", *SHORT, *cells[0]]) == 0
    assert cli.main(["train", *SHORT, *cells[1], "scenario.max_tasks=1"]) == 0
    before = [results_of(folder)["task_seconds"] for folder in folders[:2]]
    assert (process := sweep("plugin=none,cpns", "seed=1,2")).returncode == 0, process.stderr
    assert set((tmp_path / "runs").iterdir()) == set(folders)
    results = list(map(results_of, folders))
    assert [(f"plugin={each['plugin']}", f"seed={each['recipe']['seed']}") for each in results] == cells
    assert [len(each["accuracy"]) for each in results] == [2] * 4
    assert [results[0]["task_seconds"], results[1]["task_seconds"][:1]] == before


@pytest.mark.slow
def test_a_launcher_runs_ones_own_preset_in_other_processes(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    folder = own_preset(tmp_path, "defaults: [demo]\ntrain: {first: {lr: 0.07}}")
    arguments = [setting for setting in SHORT if setting != "+exp=demo"]
    command = [
        sys.executable,
        "-m",
        "cpns.engine.train",
        "-m",
        "--config-dir",
        folder,
        "+exp=mine",
        *arguments,
    ]
    subprocess.run([*command, "seed=1,2", "hydra/launcher=submitit_local"], check=True, timeout=600)
    recipes = [results_of(run)["recipe"] for run in (tmp_path / "runs").iterdir()]
    assert sorted((recipe["seed"], recipe["train.first.lr"]) for recipe in recipes) == [(1, 0.07), (2, 0.07)]
    assert len(list(tmp_path.glob("multirun/*/*/.submitit/*/*_result.pkl"))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.batch_size=16,0"], "above 0"),
        (["seed=range(2)", "method=der,icarl"], "does not go with method=icarl"),
        (["plugin=none,cnps"], "Did you mean cpns"),
        (["sede=1,2"], "Did you mean seed"),
        (["runtime=fast,plain"], "would share a folder"),
        (["seed=[1"], "Cannot read"),
        (["seed=1,2", "run.dir=one"], "would share a folder"),
        (["seed=1,2", "hydra/launcher=slurn"], "Choose from basic"),
    ],
)
def test_a_mistake_anywhere_in_a_sweep_shows_before_anything_trains(tmp_path, capsys, arguments, message):
    assert cli.main(["train", "--multirun", "+exp=demo", *arguments]) == 1
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("header", ["", "# @package _global_\n"])
@pytest.mark.parametrize("ours", ["demo", "cifar100_small", "imagenet1k_foster_cpns"])
def test_ones_own_preset_changes_only_what_it_names(tmp_path, ours, header):
    text = f"{header}defaults: [{ours}]\ntrain: {{later: {{weight_decay: 0.25}}}}\nplugin: {{lam: 7}}"
    found = load_config(["+exp=mine", "plugin=cpns", "run.dir=x"], own_preset(tmp_path, text))
    changes = ("plugin=cpns", "run.dir=x", "train.later.weight_decay=0.25", "plugin.lam=7")
    assert found == load_config([f"+exp={ours}", *changes])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mien", "defaults: [demo]", "Did you mean mien"),
        ("demo", "seed: 2", "name of one of our presets"),
        ("mine", "defaults: [dmeo]", "Did you mean demo"),
        ("mine", "trian: {batch_size: 2}", "'trian' in the preset.*Did you mean train"),
        ("mine", "train: {batch_size: 0}", "above 0"),
        ("mine", "train: {batch_size: 2", "not valid YAML"),
    ],
)
def test_a_mistake_in_ones_own_preset_is_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        load_config(["+exp=mine"], own_preset(tmp_path, text, name))


@pytest.mark.slow
def test_the_settings_and_their_sources_are_printed(capsys):
    command = ["train", "+exp=cifar100_foster", "split=50-10"]
    assert cli.main([*command, "--cfg", "job"]) == 0
    sources = subprocess.check_output(
        [sys.executable, "-m", "cpns.engine.cli", *command, "--info", "defaults"], text=True
    )
    assert yaml.safe_load(capsys.readouterr().out)["memory"]["per_class"] == 20
    assert "changes/published/foster_memory/foster_50-10" in sources


NEW_METHOD = """
from cpns.configs.method_settings import WiderSettings
from cpns.engine.methods.der import Der


class Wider(Der):
    Settings = WiderSettings
"""
NEW_SETTINGS = """
@dataclass
class WiderSettings(MethodSettings):
    factor: int = setting(2, POSITIVE)
"""
NEW_ENTRY = """
from cpns.configs.method_settings import WiderSettings

METHODS["wider"] = Entry("wider.Wider", WiderSettings, plugins=("cpns",))
"""


@pytest.mark.slow
def test_a_new_method_is_one_file_and_one_entry(tmp_path):
    for part in ("configs", "engine", "kernels", "pipelines"):
        shutil.copytree(ROOT / part, tmp_path / "copy/cpns" / part)
    (tmp_path / "copy/cpns/engine/methods/wider.py").write_text(NEW_METHOD)
    for name, addition in (("method_settings.py", NEW_SETTINGS), ("methods.py", NEW_ENTRY)):
        with (tmp_path / "copy/cpns/configs" / name).open("a") as file:
            file.write(addition)

    def train(*arguments):
        command = [sys.executable, "-m", "cpns.engine.train", *arguments]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": "copy"}, capture_output=True, text=True
        )

    assert "method.factor is 0" in train("+exp=cifar100_wider_cpns", "method.factor=0").stderr
    assert train(*SHORT, "method=wider", "method.factor=3", "run.dir=run").returncode == 0
    assert results_of("run")["recipe"].items() >= {"method.factor": 3, "plugin.name": "cpns"}.items()


def test_a_program_keeps_the_hydra_that_it_has_initialised(tmp_path):
    (tmp_path / "app.yaml").write_text("colour: red")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = load_config(["+exp=demo"])
        assert restore_config(asdict(config), ["eval.batch_size=7"]).eval.batch_size == 7
        assert hydra.compose("app") == {"colour": "red"}


WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = None  # importing it now fails
from cpns.engine.cli import COMMANDS, main

def status(*arguments):
    try:
        return main(arguments)
    except SystemExit as exit:
        return exit.code

assert status("--version") == 0
assert not any(status(command, "--help") for command in COMMANDS)
assert status("train", "+exp=imagenet1k_tagfex_cpns", "--cfg", "job") == 0
assert status("train", "+exp=demo", "train.batchsize=8") == 1
assert status("train", "+exp=demo", "--plan", "method=lucir") == 1
"""


def test_help_and_the_settings_need_no_pytorch():
    done = subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"cpns {__version__}\n") and "Did you mean train.batch_size" in done.stderr
