"""Every loader returns the requested batches, with the views that Pillow and torchvision make."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from cpns.pipelines.augment.draws import draw_crop_boxes
from cpns.pipelines.augment.pillow_views import evaluation_tensor
from cpns.pipelines.index import Conversion
from cpns.pipelines.sampler import Request
from loading import (
    DALI,
    DEVICE,
    EXACT,
    MEAN_RESIZED_LEVELS,
    PAD,
    RESIZED,
    every_loader,
    file_set,
    levels,
    load,
    needs_dali,
    opened,
    picture,
    predicted_view,
    request,
    resizing_loaders,
)
from photos import photos as full_size_photos


@every_loader
def test_batches_come_in_order_channels_last_and_belong_to_the_caller(name, small):
    ids = [[3], [5, 5, 1, 0], [19, 2]] * 3
    with opened(name, PAD, workers=2, max_batch=4) as loader:
        batches = list(loader.batches(small, map(request, ids)))
    for batch, rows in zip(batches, ids, strict=True):
        assert batch.dtype == torch.float32 and batch.device.type == DEVICE.type
        assert batch.is_contiguous(memory_format=torch.channels_last)
        np.testing.assert_allclose(levels(batch), small.pixels[rows], atol=EXACT)


@every_loader
def test_views_are_view_major_and_depend_only_on_image_and_seed(name, small):
    both = request([4, 9, 2], views=2)
    singles = [Request(both.ids[[i]], both.view_seeds[[view]][:, [i]]) for view in (0, 1) for i in range(3)]
    together = load(name, PAD, small, [both])
    np.testing.assert_allclose(together, load(name, PAD, small, singles), atol=EXACT)
    assert np.abs(together[:3] - together[3:]).mean() > 10


@pytest.mark.parametrize("name", ["resident", DALI])
@pytest.mark.parametrize("autoaugment", ["cifar10", "imagenet"])
def test_padded_training_views_equal_pillows(name, autoaugment, small):
    policy = replace(PAD, autoaugment=autoaugment)
    requests = [request(range(20), views=2, seed=seed) for seed in range(10)]
    expected = load("torchvision", policy, small, requests)
    np.testing.assert_allclose(load(name, policy, small, requests), expected, atol=EXACT)


def test_the_reference_crops_as_torchvisions_transforms_do(photos):
    pictures = [Image.open(path).convert("RGB") for path in photos.paths]
    evaluation = transforms.Compose([transforms.Resize(64), transforms.CenterCrop(56)])
    expected = np.stack([evaluation(image) for image in pictures])
    np.testing.assert_allclose(load("torchvision", RESIZED, photos), expected, atol=EXACT)

    training = request(range(len(photos)), views=1)
    boxes = draw_crop_boxes(np.array([image.size[::-1] for image in pictures]), training.view_seeds[0], 0.08)
    crop = transforms.functional.resized_crop
    expected = np.stack([crop(image, *box, [56, 56]) for image, box in zip(pictures, boxes, strict=True)])
    crop_only = replace(RESIZED, flip=False, brightness=0)
    np.testing.assert_allclose(load("torchvision", crop_only, photos, [training]), expected, atol=EXACT)


@resizing_loaders
@pytest.mark.parametrize(("eval_crop", "shorter"), [(0.875, 64), (1, 56)])
def test_bicubic_evaluation_views_are_torchvisions(name, eval_crop, shorter, photos, small):
    policy = replace(RESIZED, interpolation="bicubic", eval_crop=eval_crop)

    def theirs(pictures, mode=transforms.InterpolationMode.BICUBIC):
        view = transforms.Compose([transforms.Resize(shorter, mode), transforms.CenterCrop(56)])
        return np.stack([view(each) for each in pictures])

    expected = theirs(map(Image.fromarray, small.pixels))
    np.testing.assert_allclose(load(name, policy, small), expected, atol=EXACT)
    pictures = [Image.open(path).convert("RGB") for path in photos.paths]
    np.testing.assert_allclose(predicted_view(photos.paths[1], policy), theirs(pictures)[1], atol=EXACT)
    found, limit = load(name, policy, photos), MEAN_RESIZED_LEVELS if name == "dali" else EXACT
    errors = np.abs(found - theirs(pictures))
    assert errors.mean(axis=(1, 2, 3)).max() < limit
    assert errors.mean() < np.abs(found - theirs(pictures, transforms.InterpolationMode.BILINEAR)).mean()


@needs_dali
@pytest.mark.parametrize("views", [0, 1, 2])
def test_dalis_resized_views_are_close_to_pillows(views, photos):
    requests = [request(range(count), views, seed=count) for count in (6, 1, 4, 6)]
    errors = np.abs(load("dali", RESIZED, photos, requests) - load("torchvision", RESIZED, photos, requests))
    assert errors.mean(axis=(1, 2, 3)).max() < MEAN_RESIZED_LEVELS


@needs_dali
@pytest.mark.parametrize("views", [0, 2])
def test_dali_decodes_photos_of_imagenets_size_as_pillow_does(views, tmp_path, caplog):
    images, policy = file_set(full_size_photos(tmp_path)), replace(RESIZED, size=224)
    requests = [request(ids, views) for ids in np.array_split(range(len(images)), 4)]
    errors = np.abs(load("dali", policy, images, requests) - load("torchvision", policy, images, requests))
    assert errors.mean(axis=(1, 2, 3)).max() < MEAN_RESIZED_LEVELS
    assert "DALI failed" not in caplog.text


@needs_dali
def test_dali_reads_a_file_once_for_both_views_and_decodes_plain_jpegs_itself(photos, monkeypatch):
    reads = []

    def read_file(path):
        reads.append(path)
        return Path(path).read_bytes()

    monkeypatch.setattr("cpns.pipelines.loaders.dali_samples.read_file", read_file)
    monkeypatch.setattr(
        "cpns.pipelines.loaders.dali_samples.load_picture", lambda *_: pytest.fail("Pillow decoded")
    )
    load("dali", RESIZED, photos, [request(range(6), views=2)])
    assert sorted(reads) == photos.paths


@pytest.mark.parametrize("policy", [PAD, RESIZED], ids=["pad", "resized"])
def test_a_predicted_view_is_the_loaders_evaluation_view(policy, odd_files, photos):
    files = [*odd_files, *(photos.paths if policy is RESIZED else [])]
    found = np.stack([predicted_view(file, policy) for file in files])
    np.testing.assert_allclose(found, load("torchvision", policy, file_set(files)), atol=EXACT)


def test_a_pad_policy_predicts_on_the_centre_of_a_picture_of_any_size(photos):
    evaluation = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(16)])
    for path in photos.paths:
        np.testing.assert_allclose(predicted_view(path, PAD), evaluation(Image.open(path)), atol=EXACT)


def test_a_long_strip_is_not_resized_whole(monkeypatch):
    strip = picture(0, 3, 900)
    expected = transforms.Compose([transforms.Resize(64), transforms.CenterCrop(56)])(strip)
    resize, sizes = Image.Image.resize, []
    monkeypatch.setattr(Image.Image, "resize", lambda *given: sizes.append(given[1]) or resize(*given))
    np.testing.assert_allclose(
        levels(evaluation_tensor(strip, RESIZED, Conversion())[None])[0], expected, atol=1.01
    )
    assert sizes == [(56, 56)]


@every_loader
def test_an_evaluation_can_interrupt_an_endless_training_stream(name, small):
    def stream():
        return (request([step % 20, 7], views=2, seed=step) for step in itertools.count())

    expected = load(name, PAD, small, list(itertools.islice(stream(), 3)))
    other = small.select([8, 3])
    state = torch.get_rng_state()
    with opened(name, PAD, workers=1) as loader:
        training, found = loader.batches(small, stream()), []
        for _ in range(3):
            found.append(next(training))
            (evaluated,) = loader.batches(other, [request([1])])
            np.testing.assert_allclose(levels(evaluated), small.pixels[[3]], atol=EXACT)
    np.testing.assert_allclose(levels(torch.cat(found)), expected, atol=EXACT)
    assert torch.equal(torch.get_rng_state(), state)
    assert next(training, None) is None


@pytest.mark.parametrize("views", [0, 2])
def test_pillows_threads_change_no_pixel(views, photos):
    policy = replace(RESIZED, autoaugment="imagenet")
    requests = [request(np.arange(count) % 6, views, seed=count) for count in (19, 1, 8, 32, 9)]
    in_turn, thread_map = (load("torchvision", policy, photos, requests, workers) for workers in (0, 3))
    np.testing.assert_array_equal(thread_map, in_turn)
