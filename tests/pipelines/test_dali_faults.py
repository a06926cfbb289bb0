"""DALI on a machine where its decoder fails, or where files are slow to open."""

import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

from cpns.configs.errors import UserError
from cpns.pipelines import scan
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.index import ImageSet
from cpns.pipelines.loaders import dali_samples
from cpns.pipelines.loaders.choice import open_loader
from cpns.pipelines.sampler import Request
from cpns.pipelines.scan import unreadable_files
from cpns.pipelines.scenario import Scenario

pytest.importorskip("nvidia.dali")
POLICY = Policy(16, "resized", 0, True, 0, "none", 0, (0.5,) * 3, (0.25,) * 3)


def files(folder, suffix, count=4):
    paths = [str(folder / f"{index}.{suffix}") for index in range(count)]
    for index, path in enumerate(paths):
        Image.new("RGB", (24, 20), (5 * index, 100, 200)).save(path)
    return ImageSet(np.zeros(count, np.int64), paths)


def one_by_one(rows):
    return [Request(np.array([row]), None) for row in rows]


@pytest.fixture
def loader():
    with closing(open_loader("dali", POLICY, torch.device("cpu"), max_batch=16, workers=1)) as opened:
        yield opened


def refuse_jpegs(loader, only=None):
    run = loader._run

    def failing(inputs, views):
        contents = [encoded.tobytes() for encoded in inputs["encoded"]]
        if any(content.startswith(b"\xff\xd8") and only in (None, content) for content in contents):
            raise RuntimeError("nvJPEG is missing")
        return run(inputs, views)

    loader._run = failing


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_decoder_that_cannot_work_fails_the_start_up_check(loader, tmp_path, suffix):
    loader.check(files(tmp_path, suffix))
    refuse_jpegs(loader)
    with pytest.raises(UserError, match=r"nvJPEG is missing\nSet data.loader=torchvision"):
        loader.check(files(tmp_path, suffix))


def test_pillow_stands_in_for_a_few_batches_in_a_row_and_no_more(loader, tmp_path, caplog):
    images = files(tmp_path, "jpg")
    expected = torch.cat(list(loader.batches(images, one_by_one([0, 0, 0, 1] * 2))))
    refuse_jpegs(loader, only=(tmp_path / "0.jpg").read_bytes())
    found = torch.cat(list(loader.batches(images, one_by_one([0, 0, 0, 1] * 2))))
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    assert [record.levelname for record in caplog.records] == ["ERROR"] * 6  # which every rank prints
    with pytest.raises(UserError, match="DALI fails on this machine"):
        list(loader.batches(images, one_by_one([0] * 4)))


def test_the_files_of_several_batches_are_opened_at_once(loader, tmp_path, monkeypatch):
    images, together, read = files(tmp_path, "jpg", 48), threading.Barrier(48), dali_samples.read_file
    monkeypatch.setattr(dali_samples, "read_file", lambda path: (together.wait(60), read(path))[1])
    requests = [Request(ids, None) for ids in np.arange(48).reshape(3, 16)]
    reds = torch.cat(list(loader.batches(images, requests)))[:, 0].mean((1, 2))
    assert ((reds * 0.25 + 0.5) * 255).tolist() == pytest.approx(range(0, 240, 5), abs=2)


def test_the_start_up_screening_opens_files_at_once(tmp_path, monkeypatch):
    images, together, seen = files(tmp_path, "jpg", 48), threading.Barrier(48), []
    monkeypatch.setattr(scan, "require_supported", lambda _: seen.append(together.wait(60)))
    unreadable_files(Scenario(["a"], [], images, images.select([])))
    assert sorted(seen) == list(range(48))
