"""Random settings and folder trees. Each trains, or is refused in a few lines that name the cause."""

import math
import random
from dataclasses import asdict

import pytest
from PIL import Image

from cpns.configs.fields import flatten
from folders import command, learn, noise, save
from support import ON_CPU, PAIRS, SMALLEST, TINY, results_of, tiny_config

VALUES = {
    bool: ["true", "false"],
    int: ["1", "2", "3", "7", "40"],
    float: ["1e-30", "0.01", "0.5", "0.999", "1", "30", "1e30"],
    list: ["[1]", "[2,1]", "[0.5,0.5,0.5]", "[3,3,3]", "[0]"],
    str: [
        "auto",
        "none",
        "pad",
        "resized",
        "adam",
        "step",
        "prior",
        "native",
        "fp16",
        "torchvision",
        "small",
    ],
}
ODD = [
    "",
    "null",
    "0",
    "-1",
    "nan",
    "inf",
    "[]",
    "[[1]]",
    "[null]",
    "{a:1}",
    "text",
    "${nothing}",
    "10" * 12,
    "???",
]
# With these a valid value only makes the run long, or needs the network.
LEFT_ALONE = ("train.max_steps", "runtime.compile", "data.dataset", "run.dir")


def assert_trained_or_refused(status, run, message, causes):
    if status == 0:
        assert results_of(run)["finished"] and math.isfinite(results_of(run)["avg"])
    else:
        lines = message[message.index("error: ") :].splitlines()
        assert status == 1 and len(lines) <= 8 and any(cause in message for cause in causes), message


@pytest.mark.sampled(50)
@pytest.mark.parametrize("seed", range(250))
def test_random_settings(tmp_path, monkeypatch, capsys, seed):
    monkeypatch.chdir(tmp_path)
    draw = random.Random(seed)
    pair = [f"{group}={name}" for group, name in zip(("method", "plugin"), draw.choice(PAIRS), strict=True)]
    known = flatten(asdict(tiny_config(*pair)))
    keys = draw.sample(sorted(known.keys() - set(LEFT_ALONE)), draw.randint(1, 4))
    usual = {key: VALUES.get(type(known[key]), VALUES[int]) for key in keys}
    settings = [f"{key}={draw.choice(ODD if draw.random() < 0.25 else usual[key])}" for key in keys]
    print(*pair, *settings)
    status = command("train", *TINY, *ON_CPU, *SMALLEST, *pair, "run.dir=run", *settings)
    causes = [*(key.partition(".")[0] for key in keys), "not finite", "data.image_size", "memory.total"]
    assert_trained_or_refused(status, tmp_path / "run", capsys.readouterr().err, causes)


FOLDERS = [
    "train",
    "Training Set",
    "val",
    "test",
    "images",
    "cat",
    "dog",
    "é 1",
    "a,b=[c]",
    "${x}",
    "new\nline",
]
FORMATS = {
    "jpg": ["RGB", "L", "CMYK"],
    "png": ["RGBA", "P", "1", "LA", "I;16"],
    "gif": ["P"],
    "tif": ["RGB", "I"],
}


def grow_tree(draw, folder, depth):
    folder.mkdir()
    if depth:
        names = draw.sample(FOLDERS, draw.choice([1, 2, 2, 3, 4]))
        for name in names:
            grow_tree(draw, folder / name, depth - 1 if draw.random() < 0.9 else 0)
    for index in range(draw.choice([0, 1, 3, 3, 4, 4, 5, 6]) if depth == 0 or draw.random() < 0.03 else 0):
        suffix, size = draw.choice(list(FORMATS)), (draw.randint(1, 40), draw.randint(1, 40))
        mode = draw.choice(FORMATS[suffix])
        picture = (
            Image.new(mode, size, 900) if "I" in mode else noise(draw.random()).resize(size).convert(mode)
        )
        save(picture, folder / f"{index}.{suffix}")
    if draw.random() < 0.2:
        (folder / draw.choice([".DS_Store", "notes.txt", "README", "empty.png", ".a.jpg.icloud"])).touch()
    if draw.random() < 0.1:
        (folder / "link").symlink_to(draw.choice([".", "..", "nowhere"]))


@pytest.mark.sampled(25)
@pytest.mark.parametrize("seed", range(100))
def test_random_folder_trees(tmp_path, capsys, seed):
    draw = random.Random(seed)
    grow_tree(draw, tmp_path / "data", draw.choice([1, 1, 1, 2, 2, 3]))
    status = learn(tmp_path / "data", tmp_path / "run", "train.max_steps=1", "eval.batch_size=8")
    assert_trained_or_refused(
        status, tmp_path / "run", capsys.readouterr().err, [str(tmp_path), "test image"]
    )
