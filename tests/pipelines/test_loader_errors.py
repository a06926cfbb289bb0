"""Every loader refuses an image that it cannot use, and names the file."""

import warnings

import pytest
from PIL import Image, ImageFile

from cpns.configs.errors import UserError
from cpns.pipelines.augment.pillow_views import evaluation_tensor
from cpns.pipelines.decode import decode, pillow_limits
from cpns.pipelines.index import Conversion
from cpns.pipelines.loaders.check import check_loader
from cpns.pipelines.scan import CheckLevel, check_file
from loading import (
    PAD,
    RESIZED,
    every_loader,
    file_set,
    load,
    opened,
    own_images,
    picture,
    request,
    without_tables,
)


def test_floating_point_pixels_are_refused_and_not_turned_black():
    with pytest.raises(UserError, match="floating-point"):
        evaluation_tensor(Image.new("F", (16, 16), 0.5), PAD, Conversion())


@every_loader
@pytest.mark.parametrize(
    ("suffix", "spoil"),
    [
        ("jpg", lambda whole: b""),
        ("jpg", lambda whole: b"<html>Not found</html>"),
        ("jpg", lambda whole: whole[:-40]),
        ("jpg", without_tables),
        ("png", lambda whole: whole[: len(whole) // 2]),
        ("png", lambda whole: whole[:60] + bytes(100) + whole[160:]),
    ],
    ids=["empty", "text", "truncated jpeg", "damaged jpeg", "truncated png", "damaged png"],
)
def test_an_unreadable_image_is_named_without_a_traceback(name, suffix, spoil, tmp_path, small):
    good, bad = tmp_path / f"good.{suffix}", tmp_path / f"bad.{suffix}"
    picture(0).save(good)
    picture(0).save(bad)
    images = own_images(tmp_path, [good, bad])
    bad = tmp_path / "train/a" / bad.name
    bad.write_bytes(spoil(good.read_bytes()))  # after the checks at start, which would see most of these
    with opened(name, PAD, workers=1) as loader:
        with pytest.raises(UserError) as caught:
            list(loader.batches(images, [request([0, 1])]))
        check_loader(loader, PAD, small)  # the loader outlives the error
    assert str(bad) in str(caught.value) and "\n" not in str(caught.value)


def claiming(path, height, width):
    """A small JPEG whose header gives another size."""
    picture(0).save(path)
    frame = b"\xff\xc0\x00\x11\x08"
    path.write_bytes(
        path.read_bytes().replace(frame + b"\0\x10\0\x10", frame + height.to_bytes(2) + width.to_bytes(2))
    )
    return path


@every_loader
@pytest.mark.parametrize("width", [14_001, 65_000])
@pytest.mark.parametrize("pillows_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_an_image_past_the_pixel_limit_is_refused_undecoded(
    name, width, pillows_limit, tmp_path, monkeypatch
):
    path = claiming(tmp_path / "vast.jpg", 15_000, width)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    for attempt in (
        lambda: load(name, PAD if name == "resident" else RESIZED, file_set([path])),
        lambda: decode(path.read_bytes(), str(path), Conversion()),
    ):
        with warnings.catch_warnings(), pytest.raises(UserError, match=r"vast\.jpg: .* 210,000,000 pixels"):
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            attempt()
    with pillow_limits():
        assert "210,000,000" in check_file(str(path), CheckLevel.HEADER).fault


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_within_the_limit(tmp_path):
    with pillow_limits():
        assert not check_file(str(claiming(tmp_path / "phone.jpg", 12_288, 16_384)), CheckLevel.HEADER).fault


@every_loader
def test_pad_and_crop_names_an_image_of_another_size(name, photos):
    with pytest.raises(UserError, match=r"0\.jpg is 200×150"):
        load(name, PAD, photos)
