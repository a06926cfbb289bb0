"""Names that look like markup, formulas or interpolations stay text, from the command to every output."""

import csv
import html
import json
import logging
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import matplotlib
import pytest

from folders import command, learn, write_classes
from support import results_of

CLASSES = sorted(["<b>x<b>", "=1+1", "${x}", '6"', "a_b%", "$a$", "חתול"])  # a folder's name has no slash
FIRST = ["!a", "!b"]  # the first task needs two classes, and each of the others gets a task
NAME = '=1+1 <b>x</b> ${x} 6" a_b% $a$'


def test_names_stay_text_in_the_log_the_report_and_the_export(tmp_path, caplog):
    onnx = pytest.importorskip("onnx")
    run, out = tmp_path / "${x} $a$", tmp_path / "report"
    with caplog.at_level(logging.INFO, "cpns"):
        data = write_classes(tmp_path / "<i>${y}", [*FIRST, *CLASSES], count=5)
        tasks = ("scenario.base=2", "scenario.increment=1", "train.max_steps=1")
        assert learn(data, run, f"run.name={NAME}", *tasks) == 0
    assert all(name in caplog.text for name in [*CLASSES, run.name])
    assert command("resume", run) == 0
    assert (results_of(run)["name"], results_of(run)["classes"]) == (NAME, FIRST + CLASSES)

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert command("report", run, "--out", out, "--vector", "svg") == 0
    page = (out / "index.html").read_text(encoding="utf-8")
    assert not re.search("</?[bi]>", page)
    assert {NAME, run.name, *CLASSES} <= set(map(html.unescape, re.findall(r"<td[^>]*>([^<]*)<", page)))
    drawn = [text.strip() for text in ElementTree.parse(out / "figures/tasks-row1.svg").getroot().itertext()]
    assert {f"1. {NAME}", *(f"{name}  {task}" for task, name in enumerate(CLASSES, 2))} <= set(drawn)

    def table(name):
        return (out / "tables" / name).read_text(encoding="utf-8")

    written = [line["Classes"] for line in csv.DictReader(table("classes.csv").splitlines())]
    assert written[1:] == ["'=1+1" if name == "=1+1" else name for name in CLASSES]
    assert list(csv.reader(table("paper.csv").splitlines()))[1][0] == f"'{NAME}"
    assert r'=1+1 &lt;b&gt;x&lt;/b&gt; \${x} 6" a\_b% \$a\$' in table("paper.md")
    tags = r"\textless{}b\textgreater{}x\textless{}/b\textgreater{}"
    assert "=1+1 " + tags + r" \$\{x\} 6{\ttfamily\char34} a\_b\% \$a\$ & " in table("paper.tex")
    assert r"\textless{}i\textgreater{}\$\{y\}" in table("paper.tex")  # the dataset's name, as a heading

    assert command("export", run, "--out", tmp_path / "model.onnx") == 0
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(metadata["classes"]) == FIRST + CLASSES


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    program = "from cpns.engine.commands.status import exit_status; exit(exit_status(lambda: print('é ח')))"
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"\xe9 \\u05d7"
