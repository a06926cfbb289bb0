"""A user's own photos are seen whole, however tall or wide, and published presets keep their centre crop."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from cpns.configs.compose import load_config
from cpns.configs.stored import restore_config
from cpns.engine import api
from cpns.pipelines.augment.draws import draw_boxes
from cpns.pipelines.augment.policy import make_policy
from folders import save
from frozen import train_on
from loading import (
    EXACT,
    MEAN_RESIZED_LEVELS,
    RESIZED,
    file_set,
    load,
    picture,
    predicted_view,
    request,
    resizing_loaders,
)

WHOLE = replace(RESIZED, whole_picture=True, min_area=0.8, flip=False, brightness=0)
SHAPES = [(90, 320), (320, 90), (56, 56), (30, 400), (201, 150)]


@resizing_loaders
def test_loaders_and_predict_stretch_the_picture_as_torchvision_does(name, tmp_path):
    paths = [save(picture(seed, *shape), tmp_path / f"{seed}.jpg") for seed, shape in enumerate(SHAPES)]
    pictures, limit = list(map(Image.open, paths)), MEAN_RESIZED_LEVELS if name == "dali" else EXACT
    expected = np.stack(list(map(transforms.Resize((56, 56)), pictures)))
    assert np.abs(load(name, WHOLE, file_set(paths)) - expected).mean(axis=(1, 2, 3)).max() < limit
    np.testing.assert_allclose([predicted_view(path, WHOLE) for path in paths], expected, atol=EXACT)

    training = request(range(len(paths)), views=1)
    boxes = draw_boxes(WHOLE, np.array(SHAPES), training.view_seeds[0])
    crop = transforms.functional.resized_crop
    expected = np.stack([crop(each, *box, [56, 56]) for each, box in zip(pictures, boxes, strict=True)])
    found = load(name, WHOLE, file_set(paths), [training])
    assert np.abs(found - expected).mean(axis=(1, 2, 3)).max() < limit


@pytest.mark.parametrize("shape", [(180, 320), (1000, 100), (1, 50)])
def test_fine_tuning_trims_at_most_a_ninth_of_a_side(shape):
    policy = make_policy(load_config(["+exp=folder", "data.root=photos"]))
    boxes = draw_boxes(policy, np.tile(shape, (2000, 1)), np.arange(2000, dtype=np.uint64))
    corners, extents = np.split(boxes, 2, axis=1)
    assert (extents >= np.array(shape) * 8 / 9).all()
    assert corners.min() == 0 and ((corners + extents).max(0) == shape).all()
    assert len(np.unique(boxes, axis=0)) > 10


@pytest.mark.parametrize("crop", ["resized", "pad"])
def test_a_subject_at_the_end_of_a_wide_photo_is_seen(tmp_path, crop):
    random = np.random.default_rng(0)
    for split, count in (("train", 8), ("test", 4)):
        for channel, name in enumerate(("red", "green", "blue")):
            for index in range(count):
                pixels = random.integers(100, 156, (20, 80, 3), dtype=np.uint8)
                pixels[:, :20] = 255 * np.eye(3)[channel]
                save(Image.fromarray(pixels), tmp_path / "data" / split / name / f"{index}.png")
    assert train_on(tmp_path / "data", tmp_path / "run", f"augment.crop={crop}")["last"] == 100
    answers = api.predict(tmp_path / "run", tmp_path / "data/test/green")
    assert [answer["label"] for answer in answers] == ["green"] * 4


def test_published_presets_and_runs_stored_without_the_setting_keep_the_centre():
    assert make_policy(load_config(["+exp=cub200_ranpac"])).evaluation.shorter_side == 256
    stored = asdict(load_config(["+exp=photos", "data.root=photos"]))
    assert make_policy(restore_config(stored)).evaluation.shorter_side is None
    del stored["augment"]["whole_picture"]
    assert make_policy(restore_config(stored)).evaluation.shorter_side == 256
