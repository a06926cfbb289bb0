"""Near copies are found, other photos are not joined, and a folder of bursts gets an honest score."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from cpns.engine import api
from cpns.engine.closed_form.near_copies import find_groups, perceptual_hash
from folders import save
from frozen import HERE, train_on, write_photos
from support import checkpoint_of


def scene(seed, side=72):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)


def recompressed(picture):
    picture.save(content := io.BytesIO(), "JPEG", quality=30)
    return Image.open(content)


def groups_of(pictures, labels):
    """The features are a small copy of the picture."""
    hashes = torch.from_numpy(np.stack(list(map(perceptual_hash, pictures))))
    features = torch.tensor(np.stack([picture.resize((6, 6)) for picture in pictures])).flatten(1).float()
    return find_groups(hashes, features, torch.tensor(labels), torch.arange(len(labels))).tolist()


def partition(groups):
    return {frozenset(np.flatnonzero(np.array(groups) == group)) for group in set(groups)}


@pytest.mark.parametrize(
    "copy",
    [
        lambda picture: picture.resize((36, 36)),
        recompressed,
        lambda picture: picture.crop((3, 1, 71, 69)),
        lambda picture: ImageEnhance.Brightness(picture).enhance(1.2),
    ],
    ids=["resized", "recompressed", "cropped", "brightened"],
)
def test_each_copy_joins_its_original_and_nothing_else(copy):
    originals = list(map(scene, range(150)))
    groups = groups_of([*originals, *map(copy, originals)], [0, 1, 2] * 100)
    assert partition(groups) == partition([*range(150)] * 2)


def test_a_copy_is_found_under_another_label():
    assert partition(groups_of([*map(scene, range(20)), scene(0, 50)], [0, 1] * 10 + [1])) == partition(
        [*range(20), 0]
    )


def test_a_background_that_all_photos_share_does_not_join_them():
    random, pictures = np.random.default_rng(0), [scene(0) for _ in range(200)]
    for seed, picture in enumerate(pictures, 1):
        picture.paste(scene(seed, 20), tuple(random.integers(52, size=2)))
    assert np.bincount(groups_of(pictures, [0, 1] * 100)).max() < 20


def chain(count, steps, seed=0):
    """Hashes and features of which each has a cosine in the range `steps` with the one before."""
    random, rows = np.random.default_rng(seed), [np.ones(144)]
    for _ in range(count):
        rows.append(rows[-1] * np.where(random.permutation(144) < 72 * (1 - random.uniform(*steps)), -1, 1))
    rows = np.concatenate([rows[1:], random.choice([-1, 1], (count, 144))])
    labels = torch.arange(2 * count).clamp(min=count - 1) % 10
    return torch.from_numpy(np.packbits(rows > 0, axis=1)), torch.tensor(rows).float(), labels


def test_a_long_video_is_one_group_and_a_chain_of_weak_likenesses_is_not():
    video, weak = (find_groups(*chain(600, steps), torch.arange(1200)) for steps in ((0.9, 0.94), (0.6, 0.7)))
    assert len(video[:600].unique()) == 1 and len(video.unique()) == 601
    assert weak.bincount().max() <= 12


def test_the_groups_do_not_depend_on_the_order_of_photos_or_classes():
    (hashes, features, labels), digests = chain(400, (0.4, 0.9)), torch.arange(800)
    order = torch.randperm(800, generator=torch.Generator().manual_seed(0))
    groups = find_groups(hashes, features, labels, digests)
    shuffled = find_groups(hashes[order], features[order], 9 - labels[order], digests[order])
    assert partition(groups[order].tolist()) == partition(shuffled.tolist()) and len(groups.unique()) < 800


def write_clips(root, seeds, frames):
    """The labels mean nothing, so chance is the honest score."""
    for seed in seeds:
        for frame in range(frames):
            view = scene(seed).crop((frame % 3, frame // 3, 68 + frame % 3, 68 + frame // 3))
            save(view, root / "abc"[seed % 3] / f"{seed}-{frame}.jpg")
    return root


@pytest.mark.parametrize("head", ["method=ncm", "method=ridge", "method.columns=500"])
def test_bursts_are_scored_and_calibrated_as_new_photos_are(tmp_path, head):
    results = train_on(write_clips(tmp_path / "data", range(60), 4), tmp_path / "run", head)
    evidence = results["evidence"]
    assert (results["evaluated_on"], evidence["images"]) == ("cross-validation", 240)
    assert 55 <= evidence["groups"] <= 62
    assert evidence["interval"][0] < 100 / 3 < evidence["interval"][1]
    answers = api.predict(tmp_path / "run", write_clips(tmp_path / "new", range(100, 200), 1), reject=True)
    assert sum(answer["label"] is not None for answer in answers) >= 87
    assert np.mean([answer["top"][0]["probability"] for answer in answers]) < 0.5


def test_test_images_that_copy_training_photos_do_not_calibrate(tmp_path, caplog):
    write_clips(tmp_path / "data/train", range(30), 1)
    write_clips(tmp_path / "data/test", range(100, 130), 1)
    train_on(tmp_path / "data", tmp_path / "clean", "method.columns=200")
    for seed in range(30):
        save(scene(seed).crop((1, 1, 69, 69)), tmp_path / "data/test" / "abc"[seed % 3] / f"copy{seed}.jpg")
    results = train_on(tmp_path / "data", tmp_path / "leaky", "method.columns=200")
    torch.testing.assert_close(*(checkpoint_of(tmp_path / run)["model"] for run in ("clean", "leaky")))
    assert (results["evaluated_on"], results["evidence"]["copies_of_learnt"]) == ("test", 30)
    assert results["last"] == api.evaluate(tmp_path / "leaky", tmp_path / "data/test", *HERE)["accuracy"]


def test_a_folder_of_one_burst_a_class_is_refused_until_a_class_has_another_photo(tmp_path):
    data = write_clips(tmp_path / "data", range(3), 6)
    with pytest.raises(api.UserError, match="cannot be scored"):
        train_on(data, tmp_path / "refused", "method=ridge")
    results = train_on(
        write_photos(data, "ant", range(12)), tmp_path / "run", "method=ridge", "scenario.increment=2"
    )
    assert results["evidence"]["too_few"] == ["a", "b", "c"] and results["matrix"][-1][1] == 0
