"""`cpns list` follows from the registries, and what it calls reproduced from the records of full runs."""

import json
import re
import subprocess
import sys

import full_runs
import pytest

import evidence
from cpns.configs import presets
from cpns.configs.about import About
from cpns.configs.datasets import DATASETS
from cpns.configs.methods import METHODS, PLUGINS, Entry
from cpns.engine import cli
from cpns.engine.analysis import catalogue


def listed(output):
    """The cells of each line, by its first."""
    return {cells[0]: cells[1:] for cells in (re.split(r"  +", line.strip()) for line in output.splitlines())}


def test_everything_is_listed_without_pytorch_and_generated_presets_take_a_line_a_dataset():
    program = "import sys; sys.modules['torch'] = None; from cpns.engine.cli import main; sys.exit(main())"
    lines = listed(subprocess.check_output([sys.executable, "-c", program, "list"], text=True))
    assert {*METHODS, *PLUGINS, *DATASETS, *presets.options("exp")} <= lines.keys()
    assert "cifar100_<method>[_<plugin>]" in lines and "cifar100_der" not in lines
    assert lines["der"][1:] == ["Yan et al., 2021", "a new extractor for each task, beside the frozen ones"]


def test_every_entry_and_preset_says_what_it_is():
    assert all(entry.about.title and entry.about.summary for entry in (METHODS | PLUGINS).values())
    assert all(entry.about.summary for entry in DATASETS.values())
    assert all(summary for _, summary, _, _ in catalogue.own_presets())


def test_a_pairing_of_our_own_is_credited_to_no_paper():
    papers = {name: paper for name, _, paper, _ in catalogue.published_presets()}
    assert papers["cifar100_der_cpns"] == "Zhang et al., 2026"
    assert {papers[f"cifar100_{host}_cpns"] for host in ("memo", "der_kd", "der_adapter")} == {""}


def test_a_new_method_appears_by_its_entry_alone(monkeypatch, capsys):
    monkeypatch.setitem(METHODS, "wider", Entry("wider.Wider", about=About("Wider", "is wider", "Us, 2030")))
    assert cli.main(["list", "methods"]) == 0
    assert listed(capsys.readouterr().out)["wider"] == ["not yet", "Us, 2030", "is wider"]


def test_the_packaged_summary_is_that_of_the_records():
    assert catalogue.full_runs() == full_runs.summarise(evidence.RESULTS), "run `python bench/full_runs.py`"


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "full_runs", lambda: full_runs.summarise(tmp_path))

    def record(arguments, preset, last, avg, seed=1, **fields):
        content = {"command": f"cpns train +exp={arguments} seed={seed}", "preset": preset, "finished": True}
        content |= {"recipe": {"seed": seed}, "last": last, "avg": avg} | fields
        (tmp_path / f"{arguments}-seed{seed}.json").write_text(json.dumps(content))

    return record


def test_reproduced_means_that_whole_runs_came_near_the_paper(record, capsys):
    record("cifar100_der", "cifar100_der split=10-10", 63, 75)  # the paper has 65.22 and 75.36
    record("cifar100_der", "cifar100_der split=10-10", 66, 75, seed=2)
    record("cifar100_der_cpns", "cifar100_der_cpns split=10-10", 64.21, 77)  # 66.21 and 76.93
    in_integers = "cpns train +exp=cifar100_ranpac seed=1 runtime.int16=true"
    record("cifar100_ranpac", "cifar100_ranpac split=10-10", 89.5, 93, command=in_integers)  # 89.0
    record("cifar100_lucir", "cifar100_lucir split=50-10", 50, 60)  # no figure
    record("cifar100_quick", None, 60, 70)
    record("cifar100_tagfex scenario.max_tasks=1", "cifar100_tagfex split=10-10", 95, 95)
    record("cifar100_foster", "cifar100_foster split=10-10", 95, 95, partial_benchmark=True)
    assert cli.main(["list"]) == 0
    status = {name: cells[0] for name, cells in listed(capsys.readouterr().out).items() if cells}
    assert status["der"] == "yes (cifar100_der split=10-10)" and status["ranpac"].startswith("yes")
    assert status["cpns"].startswith("no: 2.0 below") and status["lucir"].startswith("run: Avg 60.0")
    assert status["cifar100_quick"] == "run: Avg 70.0"
    assert status["cifar100_<method>[_<plugin>]"].startswith("2 of ")
    assert status["tagfex"] == status["foster"] == status["cub200"] == "not yet"
