import gc
import importlib.util
import io
import itertools
import multiprocessing
import os
import shutil
import sys
import threading
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from torchvision import transforms

from cpns.configs.errors import UserError
from cpns.pipelines.augment.draws import draw_crop_boxes
from cpns.pipelines.augment.pillow_views import evaluation_tensor
from cpns.pipelines.augment.policy import Policy
from cpns.pipelines.datasets.base import load_dataset
from cpns.pipelines.decode import decode, our_pillow_limits
from cpns.pipelines.index import Conversion, ImageSet
from cpns.pipelines.loaders.check import check_loader
from cpns.pipelines.loaders.choice import choose_loader, open_loader
from cpns.pipelines.loaders.dali_samples import plain_jpeg_shape, read_sample
from cpns.pipelines.plan import Request
from cpns.pipelines.reading import READERS
from cpns.pipelines.screening import Look, screen
from photos import photos as full_size_photos

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HAS_DALI = bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))
needs_dali = pytest.mark.skipif(not HAS_DALI, reason="needs DALI")
DALI = pytest.param("dali", marks=needs_dali)
every_loader = pytest.mark.parametrize("name", ["resident", "torchvision", DALI])
resizing_loaders = pytest.mark.parametrize("name", ["torchvision", DALI])

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PAD = Policy(16, "pad", 4, True, 63 / 255, "cifar10", 8, MEAN, STD, fill=121)
RESIZED = Policy(56, "resized", 0, True, 63 / 255, "none", 0, MEAN, STD)
# Tolerances in 8-bit levels. nvJPEG does not round as libjpeg does.
EXACT = 1e-3
JPEG_LEVELS = 4 if DEVICE.type == "cuda" else EXACT
MEAN_RESIZED_LEVELS = 1.5 if DEVICE.type == "cuda" else 0.5


def picture(seed, height=16, width=16):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_set(paths, **options):
    return ImageSet(np.zeros(len(paths), np.int64), [str(path) for path in paths], **options)


def own_images(root, files):
    """A `folder` dataset whose class `a` trains on copies of `files`, and that class's images."""
    for folder, members in (("train/a", files), ("train/b", files[:1]), ("val/a", files[:1])):
        (root / folder).mkdir(parents=True)
        for file in members:
            shutil.copy(file, root / folder)
    images = load_dataset("folder", root).train.select(range(len(files)))
    return replace(images, conversion=Conversion(honour_exif=True))


def predicted_view(path, policy, honour_exif=True):
    with Image.open(path) as opened_picture:
        return levels(evaluation_tensor(opened_picture, policy, Conversion(honour_exif))[None])[0]


def request(ids, views=0, seed=0):
    seeds = np.random.default_rng(seed).integers(0, 2**64, (views, len(ids)), dtype=np.uint64)
    return Request(np.array(ids, np.int64), seeds if views else None)


def opened(name, policy, workers=0, max_batch=32):
    return closing(open_loader(name, policy, DEVICE, max_batch=max_batch, workers=workers))


def levels(batch):
    """A batch back on the scale of 8-bit pixels, [n, size, size, 3]."""
    return (batch.cpu().permute(0, 2, 3, 1).numpy() * STD + MEAN) * 255


def load(name, policy, images, requests=None, workers=0):
    with opened(name, policy, workers) as loader:
        return levels(torch.cat(list(loader.batches(images, requests or [request(range(len(images)))]))))


@pytest.fixture(scope="module")
def small():
    return ImageSet(np.zeros(20, np.int64), pixels=np.stack([picture(seed) for seed in range(20)]))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    shapes = [(150, 200), (333, 121), (64, 64), (20, 31), (65, 400), (1, 1)]
    for seed, shape in enumerate(shapes):
        # The noise makes a resize without antialiasing fail.
        noise = np.random.default_rng(seed).integers(-40, 40, (*shape, 1))
        noisy = Image.fromarray((np.asarray(picture(seed, *shape)) + noise).clip(0, 255).astype(np.uint8))
        noisy.save(folder / f"{seed}.jpg", quality=95, progressive=seed == 1)
    return file_set(sorted(folder.iterdir()))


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


@pytest.fixture(scope="module")
def odd_files(tmp_path_factory):
    """Files of unusual kinds, and the RGB picture that each stands for."""
    folder = tmp_path_factory.mktemp("odd")
    rgb = picture(0)
    grey, palette = rgb.convert("L"), rgb.quantize(32)
    translucent = Image.merge("RGBA", [*rgb.split(), grey])
    lossless = {
        "grey.png": (grey, grey, {}),
        "grey alpha.png": (translucent.convert("LA"), grey, {}),
        "palette.png": (palette, palette, {"transparency": bytes(range(32))}),
        "café.PNG": (translucent, rgb, {}),
        "16 bits.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "png.JPEG": (rgb, rgb, {"format": "PNG"}),
        "bitmap.bmp": (rgb, rgb, {}),
    }
    expected = {}
    for name, (stored, meant, options) in lossless.items():
        stored.save(folder / name, **options)
        expected[folder / name] = meant.convert("RGB")
    lossy = {
        "cmyk.JPEG": (rgb.convert("CMYK"), {}),
        "grey.jpg": (grey, {}),
        "rgb.jpg": (rgb, {"keep_rgb": True}),
    }
    for name, (stored, options) in lossy.items():
        stored.save(folder / name, quality=100, **options)
        expected[folder / name] = Image.open(folder / name).convert("RGB")
    return expected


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
        Image.new("L", (16, 16), greys[Path(place).name]).save(tmp_path / place / "a b.PNG")
    for place, file in itertools.product(("", "train", "train/2", "val"), junk):
        (tmp_path / place / file).parent.mkdir(exist_ok=True)
        (tmp_path / place / file).write_text("junk")
    dataset = load_dataset("folder", tmp_path)
    for images, names in ((dataset.train, list(greys)), (dataset.test, ["2", "zebra"])):
        assert [dataset.class_names[label] for label in images.labels] == names
        assert load(name, PAD, images).mean(axis=(1, 2, 3)).round().tolist() == [greys[n] for n in names]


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


def test_floating_point_pixels_are_refused_and_not_turned_black():
    with pytest.raises(UserError, match="floating-point"):
        evaluation_tensor(Image.new("F", (16, 16), 0.5), PAD, Conversion())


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


def save_sideways(path, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100, subsampling=0)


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


def without_tables(jpeg):
    """Still a whole JPEG by its first and last bytes and its header, so only a decoder sees the damage."""
    return jpeg.replace(b"\xff\xdb", b"\xff\xfe")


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
    with our_pillow_limits():
        assert "210,000,000" in screen(str(path), Look.HEADER).fault


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_within_the_limit(tmp_path):
    with our_pillow_limits():
        assert not screen(str(claiming(tmp_path / "phone.jpg", 12_288, 16_384)), Look.HEADER).fault


@needs_dali
def test_dali_is_fed_only_the_crops_of_a_large_or_sideways_photo(tmp_path):
    Image.new("L", (4000, 3300)).save(tmp_path / "large.jpg")
    save_sideways(tmp_path / "sideways.jpg", picture(0, 300, 200))
    images = file_set(sorted(tmp_path.iterdir()), conversion=Conversion(honour_exif=True))
    for column in (0, 1):
        encoded = read_sample(images, request([0, 1], views=2), column, RESIZED, trust_jpegs=True).encoded
        assert Image.open(io.BytesIO(encoded)).size == (56, 112)


@every_loader
def test_pad_and_crop_names_an_image_of_another_size(name, photos):
    with pytest.raises(UserError, match=r"0\.jpg is 200×150"):
        load(name, PAD, photos)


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
    in_turn, in_threads = (load("torchvision", policy, photos, requests, workers) for workers in (0, 3))
    np.testing.assert_array_equal(in_threads, in_turn)


def resources():
    """Threads, open files, child processes and resident megabytes."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    # The readers start as they are needed, up to their number.
    counts[0] -= min(READERS, sum(thread.name.startswith("cpns-read") for thread in threading.enumerate()))
    return np.array(
        [*counts, len(multiprocessing.active_children()), pages * os.sysconf("SC_PAGESIZE") >> 20]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@every_loader
@pytest.mark.parametrize("calls", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_threads_files_and_memory_do_not_grow_with_finished_or_abandoned_iterators(
    name, calls, small, photos
):
    policy, images = (PAD, small) if name == "resident" else (RESIZED, photos)

    def use(loader, times):
        for call in range(times):
            with closing(loader.batches(images, [request(range(6), call % 3)] * 6)) as batches:
                next(batches) if call % 2 else list(batches)

    with opened(name, policy, workers=1) as loader:
        use(loader, 6)
        before = resources()
        use(loader, calls)
        assert (resources() - before <= [2, 2, 0, 40]).all()


def test_auto_picks_by_policy_device_and_what_is_installed(small, photos, monkeypatch, caplog):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert choose_loader("auto", PAD, small, gpu)[0] == "resident"
    assert choose_loader("auto", RESIZED, photos, cpu)[0] == "torchvision"
    assert choose_loader("auto", RESIZED, photos, gpu)[0] == ("dali" if HAS_DALI else "torchvision")
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert choose_loader("auto", RESIZED, photos, gpu) == ("torchvision", "DALI is not installed")
    assert caplog.records[-1].levelname == "WARNING" and "Pillow will decode" in caplog.text
    for name, remedy in (
        ("dali", "nvidia-dali-cuda"),
        ("resident", "resized crops"),
        ("ffcv", "Choose auto"),
    ):
        with pytest.raises(UserError, match=remedy):
            choose_loader(name, RESIZED, photos, gpu)


@resizing_loaders
@pytest.mark.parametrize("max_batch", [1, 32])
def test_the_start_up_check_accepts_a_sound_loader(name, max_batch, photos):
    policy = replace(RESIZED, autoaugment="imagenet")
    with opened(name, policy, max_batch=max_batch) as loader:
        check_loader(loader, policy, photos)


@pytest.mark.parametrize(
    ("fault", "kind"), [({"mean": MEAN[::-1]}, "evaluation"), ({"flip": False}, "training")]
)
def test_the_start_up_check_refuses_a_loader_that_makes_other_views(fault, kind, small):
    message = f"{kind} views .*\nSet data.loader=torchvision"
    with opened("resident", replace(PAD, **fault)) as loader, pytest.raises(UserError, match=message):
        check_loader(loader, PAD, small)


@needs_dali
def test_no_dali_pipeline_is_left_for_a_forked_workers_garbage_collector(photos, tmp_path):
    from nvidia.dali import Pipeline

    def running():
        return sum(type(item) is Pipeline and item._pipe is not None for item in gc.get_objects())

    (tmp_path / "bad.jpg").write_bytes(without_tables(Path(photos.paths[0]).read_bytes()))
    gc.collect()
    gc.disable()
    try:
        load("dali", RESIZED, photos)
        assert running() == 0
        with pytest.raises(UserError):
            load("dali", RESIZED, file_set([tmp_path / "bad.jpg"]))
        assert running() == 0
    finally:
        gc.enable()
