"""The manual's examples run as they stand there, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from cpns.engine import api, cli, load
from support import ON_CPU, ROOT, logged, results_of

PAGE = (ROOT / "docs/extending.md").read_text()
METHOD, CAREFUL, LAB = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
COMMANDS = re.findall(r"PYTHONPATH=\. cpns (.*)", PAGE.replace("\\\n", ""))


def test_a_method_from_outside_the_package_trains_and_loads(tmp_path, monkeypatch):
    (tmp_path / "anchored.py").write_text(METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    command, check, *_ = COMMANDS
    assert cli.main(shlex.split(check)) == 0
    shorter = ("train.epoch_scale=0.2", "scenario.max_tasks=3", f"run.dir={tmp_path / 'run'}")
    assert cli.main([*shlex.split(command), *shorter, *ON_CPU]) == 0
    results = results_of(tmp_path / "run")
    assert (
        results["recipe"]["method.options.strength"],
        len(load(tmp_path / "run", trust_code=True).classes),
    ) == (0.5, 6)
    assert results["last"] > 80
    assert min(logged(tmp_path / "run")["train/drift"]) > 0


@pytest.mark.parametrize("command", COMMANDS[2:5], ids=["careful", "forked", "adapted"])
@pytest.mark.sampled(3)
def test_the_methods_with_passes_and_branches_keep_the_rules(tmp_path, monkeypatch, command):
    (tmp_path / "anchored.py").write_text(METHOD)
    (tmp_path / "careful.py").write_text(CAREFUL)
    monkeypatch.syspath_prepend(tmp_path)
    smaller = () if "timm/" in command else ("model.widths=[4,8]", "model.strides=[2,2]")
    assert cli.main([*shlex.split(command), *smaller]) == 0


def test_a_plug_in_a_dataset_and_a_backbone_from_outside(tmp_path, monkeypatch):
    (tmp_path / "lab.py").write_text(LAB)
    monkeypatch.syspath_prepend(tmp_path)
    assert cli.main([*shlex.split(COMMANDS[-1]), f"run.dir={tmp_path / 'run'}", *ON_CPU]) == 0
    results = results_of(tmp_path / "run")
    assert (results["dataset"], sorted(results["classes"])) == ("Greys", [f"grey {n}" for n in range(4)])
    assert results["last"] > 70 and min(logged(tmp_path / "run")["train/size"]) > 0
    assert load(tmp_path / "run", trust_code=True).extractors[1].width == 16
    assert api.evaluate(tmp_path / "run", trust_code=True)["accuracy"] == results["last"]


@pytest.mark.parametrize("group", ["data", "model"])
def test_a_setting_can_name_no_other_class(tmp_path, capsys, group):
    arguments = ["train", "+exp=demo", f"{group}._target_=collections.Counter", f"run.dir={tmp_path}"]
    assert cli.main(arguments) == 1 and "no subclass of" in capsys.readouterr().err


@pytest.mark.slow
def test_the_walk_through_ends_in_a_table_and_trains_each_seeds_first_task_once(tmp_path):
    page = (ROOT / "docs/study.md").read_text().partition("## Sharing")[0]
    data, plugin = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "digits.py").write_text(data)
    (tmp_path / "idea.py").write_text(plugin)
    script = "\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(re.findall(r"task 1, stage train: \d+ steps", done.stdout + done.stderr)) == 3
    body = (
        (tmp_path / "report/tables/results.tex")
        .read_text()
        .partition(r"\midrule")[2]
        .partition(r"\bottomrule")[0]
    )
    rows = [line.split(" & ") for line in body.strip().splitlines()]
    assert sorted(row[1] for row in rows) == ["DER", "Finetune", "Joint", "Ours", "iCaRL"]
    assert all(row[2] == "3" and r"$\pm$" in row[3] for row in rows)
    last = {row[1]: float(row[3].split()[0]) for row in rows}
    assert last["Finetune"] < last["DER"] < last["Joint"]


def test_cpns_in_a_loop_of_ones_own():
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[-1], names)
    assert (names["logits"].argmax(1) == names["labels"]).float().mean() > 0.95
    assert names["terms"].projection < 0.5 * names["c"].square().sum(1).mean()
    assert names["terms"].intra_risk < 1


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
