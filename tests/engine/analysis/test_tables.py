import csv
import io
import re
import shutil
import subprocess

import pytest

from cpns.engine.analysis.table import Measured, Table, format_table

NAMES = ["<b>=1+1 & 50%_x", "=1+1", "$x$", "a|b", "[1]*\\^~{#}--", " @x", "two\nlines", "caf\udce9"]
TABLE = Table("t", "T", [{"Class": name, "Avg": Measured(-1.5, 0.25)} for name in NAMES], ["a_b & <c>"])


def test_csv_holds_no_formula_and_keeps_numbers_as_numbers():
    header, *lines = csv.reader(io.StringIO(TABLE.as_csv()), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["Class", "Avg", "Avg deviation"]
    texts = ["<b>=1+1 & 50%_x", "'=1+1", "$x$", "a|b", "[1]*\\^~{#}--", "' @x", "two?lines", "caf?"]
    assert lines == [[text, -1.5, 0.25] for text in texts]


def test_markdown_holds_no_markup():
    lines = re.sub(" +", " ", TABLE.as_markdown()).splitlines()
    assert re.fullmatch(r"\|:-+\|-+:\|", lines[1])
    assert lines[2:7] == [
        r"| &lt;b&gt;=1+1 &amp; 50%\_x | -1.50 ± 0.25 |",
        r"| =1+1 | -1.50 ± 0.25 |",
        r"| \$x\$ | -1.50 ± 0.25 |",
        r"| a\|b | -1.50 ± 0.25 |",
        r"| \[1\]\*\\^\~{#}-- | -1.50 ± 0.25 |",
    ]
    assert lines[-1] == r"a\_b &amp; &lt;c&gt;"


@pytest.mark.parametrize("style", ["plain", "pipe"])
def test_names_that_look_like_numbers_stay_as_they_are(style):
    names = ["007", "1e5", "1.50", "1,000", "nan"]
    lines = format_table(["Class"], [[name] for name in names], "l", style).splitlines()
    assert [line.strip("| ") for line in lines[-5:]] == names


def test_columns_line_up_with_wide_characters():
    table = format_table(["Class", "N"], [["猫猫", "1"], ["ant", "20"]], "lr")
    assert table.splitlines() == ["Class      N", "猫猫       1", "ant       20"]


def test_latex_holds_no_markup():
    cells = [line.removesuffix(r" & -1.50 $\pm$ 0.25 \\") for line in TABLE.as_latex().splitlines()[6:11]]
    assert cells == [
        r"\textless{}b\textgreater{}=1+1 \& 50\%\_x",
        "=1+1",
        r"\$x\$",
        r"a\textbar{}b",
        r"{[}1]{*}\textbackslash{}\textasciicircum{}\textasciitilde{}\{\#\}-{}-",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{start}\n{TABLE.as_latex()}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "t.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout


def test_an_empty_column_is_dropped_and_an_empty_cell_keeps_its_place():
    records = [{"A": None, "B": None, "C": 1}, {"A": Measured(2.0, None), "B": None, "C": 3}]
    assert Table("t", "T", records).as_csv() == '"A","A deviation","C"\n"","",1\n2.0,"",3\n'
