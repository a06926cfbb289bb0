"""Every loader reads unusual formats, EXIF orientations and very large photos alike."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.decode import decode
from cpns.pipelines.index import Conversion, ImageSet
from cpns.pipelines.loaders.dali_samples import plain_jpeg_shape, read_sample
from loading import (
    EXACT,
    JPEG_LEVELS,
    MEAN_RESIZED_LEVELS,
    PAD,
    RESIZED,
    every_loader,
    file_set,
    load,
    needs_dali,
    own_images,
    picture,
    predicted_view,
    request,
    resizing_loaders,
    save_sideways,
)


@every_loader
def test_grey_palette_alpha_16_bit_cmyk_and_misnamed_files_give_the_same_picture(name, odd_files, tmp_path):
    files = sorted(odd_files)
    found = load(name, PAD, own_images(tmp_path, files))
    np.testing.assert_allclose(found, np.stack([odd_files[file] for file in files]), atol=JPEG_LEVELS)


@resizing_loaders
@pytest.mark.parametrize("views", [0, 2])
def test_odd_files_and_photos_of_mixed_sizes_share_a_batch(name, views, odd_files, photos, tmp_path):
    meant = {Path(path): Image.open(path) for path in photos.paths} | odd_files
    files = sorted(meant, key=lambda file: file.name)
    plain = [tmp_path / f"{row}.png" for row in range(len(files))]
    for file, path in zip(files, plain, strict=True):
        meant[file].save(path)
    requests = [request(range(len(files)), views)]
    found = load(name, RESIZED, own_images(tmp_path, files), requests)
    errors = np.abs(found - load("torchvision", RESIZED, file_set(plain), requests))
    assert errors.mean(axis=(1, 2, 3)).max() < MEAN_RESIZED_LEVELS


@every_loader
def test_a_folders_images_come_with_their_class_names_and_without_junk(name, tmp_path):
    greys = {"10": 10, "2": 2, "aardvark": 100, "zebra": 200}
    junk = [".DS_Store", "Thumbs.db", "._x.jpg", "notes.txt", "__MACOSX/x.jpg", ".ipynb_checkpoints/x.jpg"]
    for place in ("train/10", "train/2", "train/aardvark", "train/zebra", "val/2", "val/zebra"):
        (tmp_path / place).mkdir(parents=True)
        mode = "L" if place.startswith("train") else "RGB"  # a copy of a training file would be left out
        Image.new("L", (16, 16), greys[Path(place).name]).convert(mode).save(tmp_path / place / "a b.PNG")
    for place, file in itertools.product(("", "train", "train/2", "val"), junk):
        (tmp_path / place / file).parent.mkdir(exist_ok=True)
        (tmp_path / place / file).write_text("junk")
    dataset = load_dataset("folder", tmp_path)
    for images, names in ((dataset.train, list(greys)), (dataset.test, ["2", "zebra"])):
        assert [dataset.class_names[label] for label in images.labels] == names
        assert load(name, PAD, images).mean(axis=(1, 2, 3)).round().tolist() == [greys[n] for n in names]


def test_only_whole_grey_and_ycbcr_jpegs_are_left_to_dalis_decoder(odd_files, photos):
    assert [path.name for path in odd_files if plain_jpeg_shape(path.read_bytes())] == ["grey.jpg"]
    progressive = Path(photos.paths[1]).read_bytes()
    assert plain_jpeg_shape(progressive) == (333, 121) and plain_jpeg_shape(progressive[:-9]) is None


def test_many_small_pngs_decode_exactly_among_other_files(tmp_path):
    pictures = [picture(seed) for seed in range(300)]
    paths = [tmp_path / f"{row}.{'png' if row % 7 else 'bmp'}" for row in range(300)]
    for image, path in zip(pictures, paths, strict=True):
        image.save(path)
    np.testing.assert_allclose(load("resident", PAD, file_set(paths)), np.stack(pictures), atol=EXACT)


@every_loader
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_orientation_applies_only_where_it_is_honoured(name, suffix, tmp_path):
    path = tmp_path / f"photo.{suffix}"
    save_sideways(path, picture(0))
    stored = np.asarray(Image.open(path))
    np.testing.assert_allclose(load(name, PAD, file_set([path]))[0], stored, atol=JPEG_LEVELS)
    np.testing.assert_allclose(predicted_view(path, PAD, honour_exif=False), stored, atol=EXACT)
    upright, images = np.rot90(stored, -1), own_images(tmp_path, [path])
    np.testing.assert_allclose(load(name, PAD, images)[0], upright, atol=EXACT)
    np.testing.assert_allclose(predicted_view(path, PAD), upright, atol=EXACT)
    training, pixels = [request([0], views=2)], ImageSet(images.labels, pixels=upright[None].copy())
    np.testing.assert_allclose(
        load(name, PAD, images, training), load(name, PAD, pixels, training), atol=EXACT
    )


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    picture(0, 9, 14).save(path := tmp_path / "turned.png", exif=exif)
    found = decode(path.read_bytes(), str(path), Conversion(honour_exif=True))
    assert np.array_equal(found, ImageOps.exif_transpose(Image.open(path)))


@resizing_loaders
def test_a_sideways_photo_is_cropped_as_the_upright_one(name, tmp_path):
    upright = picture(0, 120, 70)
    upright.save(tmp_path / "upright.png")
    save_sideways(tmp_path / "sideways.jpg", upright)
    images = own_images(tmp_path, [tmp_path / "upright.png", tmp_path / "sideways.jpg"])
    for views in (0, 2):
        first, second = (load(name, RESIZED, images, [request([row], views)]) for row in (0, 1))
        assert np.abs(first - second).mean() < 1


@needs_dali
def test_dali_is_fed_only_the_crops_of_a_large_or_sideways_photo(tmp_path):
    Image.new("L", (4000, 3300)).save(tmp_path / "large.jpg")
    save_sideways(tmp_path / "sideways.jpg", picture(0, 300, 200))
    images = file_set(sorted(tmp_path.iterdir()), conversion=Conversion(honour_exif=True))
    for column in (0, 1):
        encoded = read_sample(images, request([0, 1], views=2), column, RESIZED, trust_jpegs=True).encoded
        assert Image.open(io.BytesIO(encoded)).size == (56, 112)
