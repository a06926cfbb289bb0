"""The examples of docs/extending.md, as they stand there."""

import re
import shlex

from cpns.engine import cli, load
from support import ON_CPU, ROOT, logged, results_of

PAGE = (ROOT / "docs/extending.md").read_text()
METHOD, LOOP = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_a_method_from_outside_the_package_trains_and_loads(tmp_path, monkeypatch):
    (tmp_path / "anchored.py").write_text(METHOD)
    monkeypatch.syspath_prepend(tmp_path)
    (command,) = re.findall(r"PYTHONPATH=\. cpns (.*)", PAGE)
    shorter = ("train.epoch_scale=0.2", "scenario.max_tasks=3", f"run.dir={tmp_path / 'run'}")
    assert cli.main([*shlex.split(command), *shorter, *ON_CPU]) == 0
    results = results_of(tmp_path / "run")
    assert (results["recipe"]["method.options.strength"], len(load(tmp_path / "run").classes)) == (0.5, 6)
    assert results["last"] > 80
    assert min(logged(tmp_path / "run")["train/drift"]) > 0


def test_cpns_in_a_loop_of_ones_own():
    names = {}
    exec(LOOP, names)
    assert (names["logits"].argmax(1) == names["labels"]).float().mean() > 0.95
    assert names["terms"].projection < 0.5 * names["c"].square().sum(1).mean()
    assert names["terms"].intra_risk < 1
