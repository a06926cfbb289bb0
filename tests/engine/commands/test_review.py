"""`cpns review`: wrong labels, copies with two labels, confused classes, and the page."""

import json
import re
import shutil
from html.parser import HTMLParser

import pytest

from cpns.engine import api
from folders import command, save
from frozen import HERE, photo, train_on, write_photos
from support import ROOT

ODD = '<script>&"é'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    data = write_photos(folder / "data", "ant bee cat", spread=10)
    for index in range(100, 103):
        save(photo("bee", index, spread=10), data / f"ant/<b>wrong{index}.png")
    save(photo("cat", 0, spread=10).resize((40, 40)), data / "bee/copy.png")
    write_photos(data, "dog", [0])
    (data / "cat").rename(data / ODD)
    train_on(data, folder / "run", "method=ridge")
    return folder


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.text += text


def test_the_wrong_labels_are_listed_with_the_most_doubtful_first(folder, capsys):
    assert command("review", folder / "run", "--json") == 0
    photos = list(map(json.loads, capsys.readouterr().out.splitlines()))
    wrong = {(str(path), "ant", "bee") for path in folder.glob("data/ant/*wrong*")}
    wrong.add((str(folder / "data/bee/copy.png"), "bee", ODD))
    assert {(each["path"], each["label"], each["suggested"]) for each in photos} == wrong
    odds = [each["probability"] / each["label_probability"] for each in photos]
    assert odds == sorted(odds, reverse=True)
    copies = [copy for each in photos for copy in each["copies"]]
    assert copies == [{"path": str(folder / "data" / ODD / "0.png"), "label": ODD}]
    assert command("review", folder / "run") == 0
    printed = capsys.readouterr().out
    assert "4 of 95" in printed and re.search(r"ant is taken for bee in [23] of \d+ photos", printed)


def test_the_page_shows_text_as_text_and_only_the_pictures_that_were_learnt(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    api.review(run, tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.tags.count("img") == 5 and "script" not in page.tags
    assert ODD in page.text and "<b>wrong100.png" in page.text
    (run / "config.yaml").unlink()
    assert api.review(run, tmp_path / "page.html")["photos"][0]["path"].count("/") == 1
    assert Page(tmp_path / "page.html").text.count("Not found") == 5
    moved = shutil.copytree(folder / "data", tmp_path / "moved")
    save(photo("ant", 999), moved / "bee/copy.png")
    assert command("review", run, "--data", moved, "--out", tmp_path / "page.html") == 0
    page = Page(tmp_path / "page.html")
    assert page.tags.count("img") == 4 and "The file has changed" in page.text


def test_what_cannot_be_reviewed_or_written_is_refused(folder):
    with pytest.raises(api.UserError, match="needs a run on a frozen backbone"):
        api.review(ROOT / "tests/fixtures/v4/icarl-none")
    with pytest.raises(api.UserError, match=r"such as review\.html"):
        api.review(folder / "run", folder / "run/results.json")


def test_a_photo_of_a_later_folder_is_not_taken_for_the_doubtful_one_of_its_name(folder, tmp_path):
    save(photo("bee", 500, spread=10), tmp_path / "more/bee/copy.png")
    api.add(folder / "run", tmp_path / "more", tmp_path / "out", *HERE)

    def doubtful_bees(*data):
        photos = api.review(tmp_path / "out", data=data)["photos"]
        return [each["path"] for each in photos if each["label"] == "bee"]

    assert doubtful_bees() == [".../bee/copy.png"]
    assert doubtful_bees(tmp_path / "more", folder / "data") == [str(folder / "data/bee/copy.png")]


def test_copies_that_are_both_doubtful_are_printed_as_one_pair(tmp_path, capsys):
    data = write_photos(tmp_path / "data", "ant bee cat", range(12), spread=10)
    for name in ("ant", "bee"):
        save(photo("cat", 50, spread=0), data / name / "twice.png")
    train_on(data, tmp_path / "run", "method=ridge")
    assert command("review", tmp_path / "run") == 0
    assert capsys.readouterr().out.count("Two labels") == 1
