"""A run knows what it is of: its images, the user's own code, the package's version and its warnings."""

import importlib
import json
import logging
import shutil
import sys
from pathlib import Path

import pytest

from cpns.configs.errors import UserError
from cpns.configs.provenance import differences, read_provenance
from cpns.configs.user_code import _tokens, code_digests, source_digests
from cpns.configs.warning_log import collecting_warnings
from cpns.engine import __version__, api
from folders import SMALL, noise, save, write_classes
from support import ON_CPU, ROOT, SMALLEST, TINY, finish, results_of, start_python, train

FILES = {
    "idea.py": "import numpy\nfrom lab.base import Base\n\nclass Idea(Base):\n    def weight(self):\n"
    "        import lazy\n        return lazy.WEIGHT\n",
    "lab/__init__.py": "",
    "lab/base.py": "from cpns.engine.plugins.base import ExtraTerms\nfrom . import maths\n\n"
    "class Base(ExtraTerms):\n    def amend(self, task, batch, losses):\n"
    "        losses.terms['size'] = self.weight() * batch.mean(maths.size(losses.features))\n",
    "lab/maths.py": "def size(x):\n    return x.square().mean(1)\n",
    "lazy.py": "WEIGHT = 1\n",
    "unrelated.py": "",
}
OWN = (*TINY, *SMALLEST, *ON_CPU, "method=der", "plugin=custom", "plugin._target_=idea.Idea")
SETTINGS = {"method": {}, "plugin": {"_target_": "idea.Idea"}, "model": {}, "data": {}}


def forget_modules():
    for name in ("idea", "lab", "lab.base", "lab.maths", "lazy"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def edit(file, old, new):
    """As between two commands, each of which is a new process."""
    Path(file).write_text(Path(file).read_text().replace(old, new))
    forget_modules()


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("lab").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    yield
    forget_modules()


def test_the_digest_covers_the_users_modules_and_neither_libraries_nor_comments(lab):
    before = code_digests(SETTINGS)
    assert list(before) == ["idea", "lab", "lab.base", "lab.maths", "lazy"]
    edit("lazy.py", "WEIGHT = 1", "\n# a note\nWEIGHT  =  1  # another")
    assert code_digests(SETTINGS) == before
    edit("lab/maths.py", "square", "abs")
    assert [name for name, found in code_digests(SETTINGS).items() if found != before[name]] == ["lab.maths"]


def test_the_digest_is_the_same_in_every_version_of_python():
    source = 'if a:\n\tb = f"{c!r:>{d}} {{é}}" + 1  # e\n'
    assert _tokens(source) == [
        *["if", "a", ":", ";", "<indent>", "b", "="],
        'f"{c!r:>{d}} {{é}}"',
        "+",
        "1",
        ";",
        "<dedent>",
        "",
    ]


def test_an_edit_that_python_has_not_loaded_is_not_recorded(lab, caplog):
    before = code_digests(SETTINGS)
    Path("lab/maths.py").write_text("def size(x):\n    return x.abs().mean(1)\n")
    assert code_digests(SETTINGS) == before and "lab.maths was edited after" in caplog.text
    importlib.reload(sys.modules["lab.maths"])
    assert code_digests(SETTINGS)["lab.maths"] != before["lab.maths"]


def test_a_class_in_a_script_is_known_by_what_it_uses_and_not_by_the_rest(tmp_path):
    script = (
        "from cpns.configs.user_code import code_digests\nSCALE, SEED = 2, 1\n"
        "def helper(x):\n    return SCALE * x\nclass Mine:\n    def loss(self):\n        return helper(3)\n"
        "print(code_digests({'method': {'_target_': '__main__.Mine'}}, ['method']))\n"
    )

    def digest(old, new):
        (tmp_path / "script.py").write_text(script.replace(old, new))
        return finish(start_python(tmp_path / "script.py"))

    first = digest("", "")
    assert digest("2, 1", "2, 7\n") == first
    assert len({first, digest("2, 1", "5, 1"), digest("* x", "+ x")}) == 3


def test_local_weights_count_by_their_content_while_they_are_at_hand(tmp_path):
    settings = SETTINGS | {"plugin": {}, "model": {"backbone": f"timm/local-dir:{tmp_path}"}}
    found = []
    for content in ("a", "b", "a"):
        (tmp_path / "model.safetensors").write_text(content)
        found.append(source_digests(settings))
    assert found[0] == found[2] != found[1]
    (tmp_path / "model.safetensors").unlink()
    assert source_digests(settings) == {}


def test_other_code_is_another_run(lab):
    first = api.train(*OWN, "run.keep_tasks=true")
    (folder,) = Path("runs").iterdir()
    edit("lazy.py", "1", "50")
    second = api.train(*OWN)
    assert len(list(Path("runs").iterdir())) == 2 and results_of(folder) == first
    assert differences(read_provenance(first), read_provenance(second)) == ["code"]
    for refused in (
        lambda: api.train(*OWN, f"run.dir={folder}"),
        lambda: api.resume(folder, trust_code=True),
        lambda: api.evaluate(folder, trust_code=True),
        lambda: api.train(*OWN, f"run.start_from={folder}", "run.dir=shared"),
    ):
        with pytest.raises(UserError, match="the source of lazy has changed"):
            refused()
    edit("lazy.py", "50", "1")
    assert api.train(*OWN)["seconds"] == first["seconds"] and len(list(Path("runs").iterdir())) == 2


def test_the_images_digest_follows_content_and_labels_and_not_paths_or_order(tmp_path):
    def digest(data, *settings):
        quick = ("scenario.increment=4", "train.max_steps=1", f"run.dir={tmp_path}/runs/_*")
        return api.train(*SMALL, *quick, f"data.root={data}", *settings)["images_digest"]

    for split, count in (("train", 3), ("test", 1)):
        write_classes(tmp_path / "a" / split, count=count, suffix="bmp")
    renamed, relabelled, other = (shutil.copytree(tmp_path / "a", tmp_path / name) for name in "bcd")
    (renamed / "train/ant/0.bmp").rename(renamed / "train/ant/z.bmp")
    (relabelled / "train/ant/0.bmp").rename(relabelled / "train/bee/z.bmp")
    save(noise("other"), other / "test/cat/0.bmp")
    first = digest(tmp_path / "a")
    assert digest(renamed, "scenario.order=shuffled") == first
    assert len({first, digest(relabelled), digest(other)}) == 3


def test_another_version_goes_on_and_warnings_last_across_starts(tmp_path, monkeypatch):
    def warn(*messages):
        log = logging.getLogger("cpns")
        monkeypatch.setattr("cpns.engine.runs.train.log_classes", lambda *_: [*map(log.warning, messages)])

    run = tmp_path / "my runs" / "run"
    warn("First.", f"{run}/a.pt and /data/set/b.png are odd.", "First.")
    assert train(run, "scenario.max_tasks=1")["cpns_version"] == __version__
    monkeypatch.setattr("cpns.engine.runs.record.__version__", "99")
    warn("Second, and/or last.", "First.")
    train(run, "scenario.max_tasks=2")
    assert results_of(run)["warnings"] == ["First.", "run/a.pt and b.png are odd.", "Second, and/or last."]
    assert (results_of(run)["cpns_version"], results_of(run)["code_digest"]) == ("99", "")


def test_warnings_that_a_program_has_silenced_are_stored_and_stay_silent(caplog):
    caplog.set_level(logging.ERROR, "cpns")
    caplog.handler.setLevel(logging.NOTSET)
    with collecting_warnings() as outer, collecting_warnings() as inner:
        logging.getLogger("cpns").warning("%d odd", 3)
    assert outer == inner == ["3 odd"] and not caplog.text


def test_a_released_run_has_no_record_and_differs_from_none():
    released = read_provenance(json.loads((ROOT / "tests/fixtures/v4/tagfex-cpns/results.json").read_text()))
    assert (released["images_digest"], released["warnings"]) == (None, [])
    assert differences(released, released | {"images_digest": "a", "code": {"idea": "b"}}) == []
